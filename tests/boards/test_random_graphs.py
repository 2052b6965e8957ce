"""A random graph is published and right, or refused with a cause."""

import random
import re

import numpy as np
import pytest

from npu_assets.base.onnx_graph import Builder
from support.board_rig import cpu_result, nearness, normal, run_example

SHAPE = (1, 4, 8, 8)
SAMPLES = normal(24, *SHAPE[1:])
LEAST_DB = {"w8a8": 12, "w8a16": 17, "auto": 17, "fp16": 27}  # on one sample: the gates less 3
SAME = {"kernel_shape": [3, 3], "pads": [1] * 4}
PLAIN = ("Relu", "Sigmoid", "Tanh", "HardSwish", "HardSigmoid", "LeakyRelu", "Gelu", "Abs", "Neg")


def grow(net, draw, x, other):
    """One more operator, or a few that belong together, with the same shape."""

    def weights(*shape):
        return normal(*shape, scale=np.prod(shape[1:]) ** -0.5, seed=draw.randrange(999))

    def halved():
        pool = net.op("AveragePool", x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)
        return net.op("Resize", pool, "", np.float32([1, 1, 2, 2]))

    def joined():
        both = net.op("Concat", x, other, axis=1)
        return net.op("Slice", both, *np.array([[2], [6], [1]]))

    low = np.float32(draw.choice([-1, -0.5, 0, 0.125]))
    return draw.choice([
        lambda: net.op(draw.choice(PLAIN), x),
        lambda: net.op(draw.choice(PLAIN), net.op("Conv", x, weights(4, 4, 3, 3), **SAME)),
        lambda: net.op("Conv", x, weights(4, 1, 3, 3), weights(4), group=4, **SAME),
        lambda: net.op("Clip", net.op("MatMul", x, weights(8, 8)), low, low + np.float32(1.5)),
        lambda: net.op(draw.choice(["Add", "Sub", "Mul", "Max"]), x, net.op("Tanh", other)),
        lambda: net.op(draw.choice(["MaxPool", "AveragePool"]), x, **SAME),
        lambda: net.op("Softmax", x, axis=draw.choice([1, 3])),
        lambda: net.op("LayerNormalization", x, 1 + weights(8) / 4, weights(8)),
        lambda: net.op("Mul", x, net.op("Sigmoid", net.op("GlobalAveragePool", other))),
        lambda: net.op("PRelu", x, weights(4, 1, 1) / 2),
        lambda: net.op("Transpose", x, perm=[0, 1, 3, 2]),
        halved,
        joined,
    ])()  # fmt: skip


def write_graph(path, seed):
    net, draw = Builder("net"), random.Random(seed)
    values = [net.op("Conv", net.input("x", "float32", SHAPE), normal(4, 4, 1, 1, scale=0.5))]
    for _ in range(draw.randint(3, 7)):
        values.append(grow(net, draw, values[-1], draw.choice(values)))
    net.op("Identity", values[-1], out=net.output("y", "float32", SHAPE))
    net.save(path)


@pytest.mark.parametrize(
    "seeds", [range(4), pytest.param(range(4, 44), marks=pytest.mark.opt_in("graphs"))]
)
def test_random_graphs_are_right_or_refused(project, seeds):
    np.savez(project / "samples.npz", x=SAMPLES)
    common = {"source": "onnx", "calibration": "samples.npz", "chip": "iq-9075"}
    entries = {
        f"g{seed}": common | {"path": f"g{seed}.onnx", "precision": list(LEAST_DB)[seed % 4]}
        for seed in seeds
    }
    for seed in seeds:
        write_graph(project / f"g{seed}.onnx", seed)
    project.configure(entries)
    command = project.command(*(f"assets/{name}" for name in entries), "--keep-going")
    assert "Traceback" not in project.run(command, timeout=3600).stdout
    published = [name for name in entries if (project / f"assets/{name}").exists()]
    for name, entry in entries.items():
        if name in published:
            right = cpu_result(project / entry["path"], SAMPLES[:1])
            [found] = run_example(project / f"assets/{name}", SAMPLES[:1])
            assert nearness(right, found) > LEAST_DB[entry["precision"]], name
        else:
            [failed] = (c for c in project.report(name)["checks"] if c["status"] == "failed")
            print(name, entry["precision"], failed["detail"])
            assert re.search(r"\w+ '/\w+_\d+", failed["detail"])
            assert not re.search("::|QuantizeLinear|npu-assets/", failed["detail"])
    assert len(published) >= 0.7 * len(entries)
