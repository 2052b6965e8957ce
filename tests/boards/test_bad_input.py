import shutil

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import external_data_helper, numpy_helper

from npu_assets.config.model_files import external_names
from support.board_rig import CNN, IMAGE, LITE, normal, write_cnn
from support.projects import Project

NAN = normal(8, *IMAGE)
NAN[3, 0, 0, 0] = np.nan


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"shapes": {}}, "Add `shapes: {batch: N}`"),
        ({"shapes": {"bach": 1}}, "Did you mean 'batch'?"),
        ({"shapes": {"image": [1, 3, 9, 9]}}, "does not fit its axes ['batch', 3, 8, 8]"),
        ({"precision": "fp16"}, "The NPU of rb3-gen2 has no fp16"),
        ({"calibration": None}, "runs as fp16, which the NPU of rb3-gen2 does not have"),
        ({**LITE, "shapes": None, "calibration": None, "chip": "rb3-gen2"}, "runs as fp16"),
        ({"calibration": None, "precision": "w8a8"}, "needs samples to be quantised to w8a8"),
        ({"calibration": "net.onnx"}, "net.onnx is not a .npz file"),
        ({"calibration": "gone"}, "calibration names gone, which does not exist"),
        ({"path": "samples.npz"}, "samples.npz is not an ONNX model"),
        ({"path": "net.tflite"}, "Use `source: litert`"),
        ({"path": "build"}, "path names the folder build"),
        ({"path": "gone.onnx"}, "path names gone.onnx, which does not exist"),
        ({"io": "quantized", "calibration": None}, "`io: quantized` needs a quantised model"),
        ({"runtime": {"low_memory": True}}, "`low_memory` is for language models"),
        ({"compiler": "qairt"}, "Set `qnn_sdk_root`"),
        ({"hub_options": "--x"}, "`hub_options` needs `compiler: hub`"),
        ({"compiler": "hub", "allow_cpu_fallback": True}, "compiles whole models only"),
    ],
)
def test_a_wrong_setting_is_named(bench, change, fault):
    entry = {key: value for key, value in (CNN | change).items() if value is not None}
    assert fault in bench.fault(entry)


@pytest.mark.parametrize(
    ("arrays", "fault"),
    [
        ({"pixels": normal(8, *IMAGE)}, "has no array 'image'; it holds pixels"),
        ({"image": normal(8, 8, 8, 3)}, "takes [1, 3, 8, 8]. Are its axes in another order?"),
        ({"image": np.ones((8, *IMAGE), np.uint8)}, "holds uint8, but the input 'image' takes"),
        ({"image": np.array([{}], object)}, "holds object"),
        ({"image": NAN}, "Sample 3 of 'image' in samples.npz holds NaN or infinity"),
        ({"image": np.full((8, *IMAGE), 3e38, np.float32)}, "computes NaN or infinity in"),
    ],
)
def test_wrong_calibration_data_is_named(bench, arrays, fault):
    np.savez(bench / "samples.npz", **arrays)
    assert fault in bench.fault(CNN)


def test_a_model_that_is_not_whole_or_not_a_source_is_refused(bench, boards):
    whole = (bench / "net.onnx").read_bytes()
    for content in (b"", whole[: len(whole) // 2]):
        (bench / "net.onnx").write_bytes(content)
        assert "net.onnx is not an ONNX model, or not a whole one" in bench.fault(CNN)
    shutil.copy(boards / "assets/cnn/model_ctx.onnx", bench / "net.onnx")
    assert "already compiled" in bench.fault(CNN)
    write_cnn(bench / "net.onnx", external=True)
    (bench / "weights.bin").write_bytes(b"short")
    assert "weights.bin is cut short" in bench.fault(CNN)
    (bench / "weights.bin").unlink()
    assert "keeps weights in 'weights.bin', which is no file" in bench.fault(CNN)


def test_nan_in_the_weights_is_refused_at_any_precision(bench):
    model = onnx.load(bench / "net.onnx")
    bias = model.graph.initializer[-1]
    bias.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(bias) * np.nan, bias.name))
    onnx.save(model, bench / "net.onnx")
    assert "NaN or infinity in 'logits'" in bench.fault(CNN)
    assert "NaN or infinity in 'logits'" in bench.fault(
        {**CNN, "precision": "fp16", "chip": "iq-9"}
    )


def test_a_fault_is_told_once_and_reaches_the_report(bench):
    project = Project(bench.folder)
    project.configure({"net": {**CNN, "shapes": {}}})
    output = project.fail("assets/net")
    errors = {line for line in output.splitlines() if line.startswith("error:")}
    assert len(errors) == 1
    assert "dynamic shapes" in project.report("net")["checks"][0]["detail"]
    assert not (project / "assets/net").exists()


@given(st.text("abé /.", min_size=1, max_size=200))
def test_external_data_is_found_only_within_the_models_folder(tmp_path_factory, name):
    tensor = numpy_helper.from_array(np.ones(4), "w")
    external_data_helper.set_external_data(tensor, name)
    path = tmp_path_factory.getbasetemp() / "external.onnx"
    path.write_bytes(onnx.ModelProto(graph={"initializer": [tensor]}).SerializeToString())
    parts = set(name.split("/")) - {"", "."}
    is_within = parts and ".." not in parts and not name.startswith("/")
    assert external_names(path) == ([name] if is_within else [])
