"""Class ids and other whole numbers that leave a model as floats."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper

from npu_assets.base.onnx_graph import Builder
from npu_assets.boards.interface import to_real, to_stored
from npu_assets.boards.litert import prepare as litert_prepare
from npu_assets.boards.litert.interpreter import Runner
from npu_assets.boards.litert.tflite import read_tflite
from npu_assets.boards.onnx.cpu import open_cpu_session
from npu_assets.boards.onnx.emulator import Emulator
from npu_assets.boards.onnx.model_file import read_model
from npu_assets.boards.onnx.prepare import prepare
from npu_assets.boards.onnx.source import Source
from npu_assets.boards.sample_split import CalibrationSettings
from npu_assets.boards.whole_numbers import Whole, align_range_to_integers
from npu_assets.config.chips import find_chip
from support.board_rig import normal, write_tflite

SHAPE = (1, 12, 16)


def write_heads(path):
    """Outputs with two columns of boxes and one of whole numbers of some origin, and a count."""
    net = Builder("net")
    x = net.input("x", "float32", SHAPE)
    scores = net.op("MatMul", x, normal(16, 80))
    boxes = net.op("Mul", net.op("Sigmoid", net.op("MatMul", x, normal(16, 2))), np.float32(41.7))

    def to_float(values):
        return net.op("Cast", values, to=TensorProto.FLOAT)

    best = net.op("ArgMax", scores, axis=2)
    net.graph.node.append(helper.make_node("TopK", [scores, net.constant([1])], ["top", "places"]))
    size = net.op("Slice", boxes, [0], [1], [2])
    columns = {
        "argmax": to_float(best),
        "topk": to_float("places"),
        "offset": net.op("Add", to_float(best), np.float32(1)),
        "table": net.op("Gather", np.arange(80, dtype="f") * 7 % 331, best),
        "floor": net.op("Floor", size),
        "round": net.op("Round", size),
        "row": net.op("Floor", net.op("Div", to_float(best), np.float32(7))),
        "threshold": to_float(net.op("Greater", size, np.float32(20))),
    }
    for name, column in columns.items():
        rows = net.op("Transpose", net.op("Concat", boxes, column, axis=2), perm=[0, 2, 1])
        net.op("Reshape", rows, [3, 12], out=net.output(name, "float32", None))
    flags = net.op("Reshape", to_float(net.op("Greater", scores, np.float32(4))), [3, 16, 20])
    net.op("ReduceSum", flags, [2], keepdims=0, out=net.output("count", "float32", None))
    net.save(path)
    return [*columns, "count"]


@pytest.mark.parametrize("precision", ["w8a8", "w8a16"])
def test_whole_numbers_come_out_whole_by_any_way(tmp_path, precision):
    names = write_heads(tmp_path / "net.onnx")
    np.savez(tmp_path / "x.npz", x=normal(8, *SHAPE))
    given = {
        "source": Source("net.onnx", {}),
        "calibrating": CalibrationSettings(tmp_path / "x.npz"),
    }
    prepare(folder=tmp_path, **given, precision=precision, output=tmp_path / "prepared")
    model, x = read_model(tmp_path / "prepared/model.qdq.onnx")[0], normal(*SHAPE, seed=1)
    [emulated] = Emulator(find_chip("iq-9075"), None, tmp_path).run(model, [[x]])[1]
    on_cpu = open_cpu_session(tmp_path / "prepared/model.qdq.onnx").run(None, {"x": x})
    right = open_cpu_session(tmp_path / "net.onnx").run(None, {"x": x})
    for outputs in (on_cpu, emulated):
        for name, wanted, found in zip(names, right, outputs, strict=True):
            assert np.allclose(found[2], found[2].astype(int), rtol=1e-6), name
            assert np.mean(found[2].astype(int) == wanted[2]) > 0.6, name


@pytest.mark.parametrize("precision", ["w8a8", "w8a16"])
def test_a_litert_models_class_id_comes_out_whole(tmp_path, litert, precision):
    write_tflite(litert, tmp_path / "net.tflite", with_label=True)
    np.savez(tmp_path / "x.npz", x=normal(16, 24))
    given = {"file": "net.tflite", "calibrating": CalibrationSettings(tmp_path / "x.npz")}
    output = tmp_path / "prepared"
    litert_prepare.prepare(
        environment=litert, folder=tmp_path, **given, precision=precision, output=output
    )
    model, run = (
        read_tflite(output / "model.tflite").interface,
        Runner(litert, output / "model.tflite"),
    )
    for x in normal(8, 1, 24, seed=1):
        [row] = to_real(run([to_stored(x, model.inputs[0])])[0], model.outputs[0])
        assert row[-1].is_integer()
        assert row[int(row[-1])] == row[:-1].max()


@given(st.floats(-100, 0), st.floats(0, 100), st.sampled_from([255, 65534, 65535]))
def test_an_exact_range_covers_what_was_seen_and_has_a_step_on_each_whole_number(low, high, steps):
    ends = align_range_to_integers(
        (low, high), Whole(True, largest=80), steps, symmetric=steps == 65534
    )
    scale = (ends[1] - ends[0]) / steps
    assert ends[0] <= low
    assert ends[1] >= max(high, 80)
    assert (1 / scale).is_integer()
    assert (ends[0] / scale).is_integer()
