"""Calibration chooses better 8-bit weights than the nearest, and ranges.json repeats them."""

import json

import numpy as np
import pytest

from npu_assets.base.errors import BuildError
from npu_assets.base.onnx_graph import Builder
from npu_assets.boards.interface import to_real, to_stored
from npu_assets.boards.litert import prepare as litert_prepare
from npu_assets.boards.litert import tflite
from npu_assets.boards.litert.interpreter import Runner
from npu_assets.boards.onnx.cpu import open_cpu_session, run_session
from npu_assets.boards.onnx.prepare import prepare
from npu_assets.boards.onnx.source import Source
from npu_assets.boards.sample_split import CalibrationSettings
from support.board_rig import nearness, normal, write_tflite


def correlated(count, shape, seed):
    """Samples near a plane that misses the origin, as real activations lie."""
    size = int(np.prod(shape))
    values = normal(count, 3, seed=seed) @ normal(3, size) + normal(size)
    return (values + normal(count, size, scale=0.05, seed=seed)).reshape(count, *shape)


def add_layer(net, kind, x):
    if kind == "Conv":
        shape = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 2]}
        return net.op("Conv", x, normal(6, 8, 3, 2), normal(6), **shape)
    rows = net.op("Flatten", x)
    if kind == "Gemm":
        return net.op("Gemm", rows, normal(6, 96), normal(6), transB=1)
    return net.op("MatMul", rows, normal(96, 6))


def strip_rounding(prepared, path):
    stored = json.loads((prepared / "ranges.json").read_text())
    assert stored.pop("rounding")
    path.write_text(json.dumps(stored))
    return CalibrationSettings(ranges=path)


def quantize(folder, name, calibrating):
    (folder / name).mkdir()
    settings = {"source": Source("net.onnx", {}), "precision": "w8a16", "calibrating": calibrating}
    prepare(folder=folder, **settings, output=folder / name / "out")
    return folder / name / "out"


@pytest.fixture(params=["Conv", "Gemm", "MatMul"])
def calibrated(request, tmp_path):
    net = Builder("net")
    y = add_layer(net, request.param, net.input("x", "float32", [1, 8, 3, 4]))
    net.op("Flatten", y, out=net.output("y", "float32", [1, "n"]))
    net.save(tmp_path / "net.onnx")
    np.savez(tmp_path / "samples.npz", x=correlated(200, (8, 3, 4), seed=1))
    return quantize(tmp_path, "calibrated", CalibrationSettings(tmp_path / "samples.npz"))


def test_fresh_samples_gain_and_pinned_ranges_give_the_same_bytes(calibrated, tmp_path):
    def run(path):
        session = open_cpu_session(path)
        return [run_session(session, [x]) for x in correlated(50, (1, 8, 3, 4), seed=2)]

    nearest = quantize(tmp_path, "nearest", strip_rounding(calibrated, tmp_path / "plain.json"))
    wanted = run(tmp_path / "net.onnx")
    ours, plain = (nearness(wanted, run(each / "model.qdq.onnx")) for each in (calibrated, nearest))
    assert ours > plain + 3
    pinned = quantize(tmp_path, "pinned", CalibrationSettings(ranges=calibrated / "ranges.json"))
    assert (pinned / "model.qdq.onnx").read_bytes() == (calibrated / "model.qdq.onnx").read_bytes()


def test_a_damaged_rounding_is_refused(calibrated, tmp_path):
    stored = json.loads((calibrated / "ranges.json").read_text())
    next(iter(stored["rounding"].values()))["steps"] = "AAAA"
    (tmp_path / "cut.json").write_text(json.dumps(stored))
    with pytest.raises(BuildError, match=r"`rounding` of ranges\.json is damaged"):
        quantize(tmp_path, "cut", CalibrationSettings(ranges=tmp_path / "cut.json"))


def test_a_litert_model_gains_too(litert, tmp_path):
    def measure(name, calibrating):
        settings = {"file": "net.tflite", "precision": "w8a16", "calibrating": calibrating}
        litert_prepare.prepare(
            environment=litert, folder=tmp_path, **settings, output=tmp_path / name
        )
        model = tflite.read_tflite(tmp_path / name / "model.tflite").interface
        run = Runner(litert, tmp_path / name / "model.tflite")
        found = [run([to_stored(x, model.inputs[0])])[0] for x in fresh]
        return nearness(wanted, to_real(np.array(found), model.outputs[0]))

    write_tflite(litert, tmp_path / "net.tflite")
    np.savez(tmp_path / "samples.npz", x=correlated(200, (24,), seed=1) / 4)
    fresh, floats = correlated(50, (1, 24), seed=2) / 4, Runner(litert, tmp_path / "net.tflite")
    wanted = [floats([x])[0] for x in fresh]
    ours = measure("ours", CalibrationSettings(tmp_path / "samples.npz"))
    assert ours > measure("nearest", strip_rounding(tmp_path / "ours", tmp_path / "plain.json")) + 3
