import shutil
import subprocess
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_assets.base.errors import BuildError
from npu_assets.boards.litert import packages
from npu_assets.boards.litert.interpreter import Runner
from npu_assets.boards.litert.prepare import prepare
from npu_assets.boards.litert.tflite import DENSIFY, read_tflite
from npu_assets.boards.sample_split import CalibrationSettings
from npu_assets.bundle.manifest import read_manifest, write_manifest
from npu_assets.validate.structure_level import run_structure_checks
from support.board_rig import (
    LITE,
    assert_metadata_is_kept,
    download_wheel,
    list_partitions,
    manifest_of,
    normal,
    write_tflite,
)
from support.projects import hashes

FLOAT = {**LITE, "calibration": None}


def test_the_bundle_holds_the_plain_and_the_compiled_model(boards, litert):
    packages.attach(litert)
    bundle = boards / "assets/lite"
    assert set(hashes(bundle)) == {
        *("model.tflite", "model_npu.tflite", "model.bin", "model.json", "ranges.json"),
        *("example.py", "gstreamer.sh", "README.md", "manifest.json"),
    }
    assert_metadata_is_kept(bundle)
    assert list_partitions(bundle) == [(1, 1)]
    assert read_tflite(bundle / "model_npu.tflite").signature_inputs[0].name == "x"
    manifest = manifest_of(bundle)
    assert manifest["model"]["portable"]["inputs"][0]["dtype"] == "int16"
    assert manifest["model"]["offload"]["cpu_operators"] == {}
    assert manifest["tools"]["ai-edge-quantizer"] == "0.9.0"
    assert "NOT RUN" in (bundle / "gstreamer.sh").read_text()
    subprocess.run(["sh", "-n", bundle / "gstreamer.sh"], check=True)
    report = boards.report("lite")
    checks = {check["name"]: check for check in report["checks"]}
    assert (report["verdict"], checks["example"]["status"]) == ("emulated", "passed")
    assert 35 < checks["agreement"]["metrics"]["sqnr_db"]["logits"] < 70


@pytest.fixture(scope="session")
def mediapipe(once):
    """Reads a face detector from MediaPipe's wheel."""
    folder = once("mediapipe", lambda folder: download_wheel("mediapipe==0.10.21", folder))
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        yield lambda name: wheel.read(f"mediapipe/modules/face_detection/face_detection_{name}")


def test_sparse_weights_are_stored_whole_with_the_same_results(bench, litert, mediapipe):
    (bench / "net.tflite").write_bytes(mediapipe("full_range_sparse.tflite"))
    paths = bench / "net.tflite", bench.step(FLOAT, "prepare_litert") / "model.tflite"
    assert [DENSIFY in read_tflite(path).operators for path in paths] == [True, False]
    sparse, dense = (Runner(litert, path)([normal(1, 192, 192, 3)]) for path in paths)
    assert all(np.allclose(*pair, atol=0.01) for pair in zip(sparse, dense, strict=True))


def write_ssd(litert, path):
    """As the converter does, it gives the results of the last operator no shapes."""
    packages.attach(litert)
    from ai_edge_litert import schema_py_generated as s
    from ai_edge_litert.tools import flatbuffer_utils
    from flatbuffers import flexbuffers

    shapes = {"moves": [1, 6, 4], "shares": [1, 6, 3], "anchors": [6, 4]}
    shapes |= {name: [] for name in ("boxes", "classes", "scores", "count")}
    tensors = [s.TensorT(shape=shape, name=name) for name, shape in shapes.items()]
    tensors[2].buffer = 1
    options = {"max_detections": 2, "max_classes_per_detection": 1, "num_classes": 2}
    options |= {"nms_score_threshold": 0.1, "nms_iou_threshold": 0.5}
    options |= {f"{axis}_scale": 8.0 for axis in "xywh"}
    last = s.OperatorT(0, [0, 1, 2], [3, 4, 5, 6], customOptions=list(flexbuffers.Dumps(options)))
    custom = s.BuiltinOperator.CUSTOM
    model = s.ModelT(
        version=3,
        operatorCodes=[s.OperatorCodeT(custom, "TFLite_Detection_PostProcess", builtinCode=custom)],
        subgraphs=[s.SubGraphT(tensors, [0, 1], last.outputs, [last])],
        buffers=[s.BufferT(), s.BufferT(data=np.full(24, 0.5, np.float32).view(np.uint8))],
    )
    flatbuffer_utils.write_model(model, str(path))


def test_an_ssd_gets_its_output_shapes_from_the_loaded_model(litert, tmp_path):
    write_ssd(litert, tmp_path / "ssd.tflite")
    settings = {"file": "ssd.tflite", "precision": "fp16", "calibrating": CalibrationSettings()}
    prepare(environment=litert, folder=tmp_path, **settings, output=tmp_path / "out")
    outputs = read_tflite(tmp_path / "out/model.tflite").interface.outputs
    assert [list(tensor.shape) for tensor in outputs] == [[1, 2, 4], [1, 2], [1, 2], [1]]


def test_a_trained_face_detector_is_fully_offloaded_and_agrees_with_xnnpack(bench, mediapipe):
    (bench / "net.tflite").write_bytes(model := mediapipe("short_range.tflite"))
    np.savez(bench / "faces.npz", input=normal(2, 128, 128, 3, scale=0.4))  # it overflows on pixels
    bundle, checks = bench.passes({**FLOAT, "validation": {"data": "faces.npz"}})
    assert checks["offload"]["detail"] == "All 164 operators run on the NPU."
    assert min(checks["agreement"]["metrics"]["sqnr_db"].values()) >= 30
    assert (bundle / "model.tflite").read_bytes() == model
    assert "qtimlvconverter" in (bundle / "gstreamer.sh").read_text()


def test_an_old_file_with_float16_weights_is_quantised_and_then_taken_as_it_is(bench, litert):
    write_tflite(litert, bench / "net.tflite", old=True)
    bundle, checks = bench.passes({**LITE, "precision": "w8a8", "chip": "rb3-gen2"})
    assert manifest_of(bundle)["model"]["compiled"]["outputs"][0]["dtype"] == "int8"
    assert checks["offload"]["metrics"]["npu_operators"] == 3
    shutil.copy(bundle / "model.tflite", bench / "net.tflite")
    again = bench.step({**LITE, "precision": "w8a16"}, "prepare_litert")
    assert (again / "model.tflite").read_bytes() == (bundle / "model.tflite").read_bytes()


def test_partial_offload_is_counted_and_fails_unless_allowed(bench, litert):
    write_tflite(litert, bench / "net.tflite", middle="ZEROS_LIKE", old=True)
    assert "refuses 1 of 8 operators (1 ZEROS_LIKE)" in bench.fault(FLOAT)
    bundle, checks = bench.passes({**FLOAT, "allow_cpu_fallback": True})
    assert_metadata_is_kept(bundle)
    assert "the CPU runs 1 of 8 operators" in checks["offload"]["detail"]
    assert checks["partition_0"]["status"] == "passed"
    assert len(list_partitions(bundle)) == checks["offload"]["metrics"]["partitions"]


def test_a_binary_that_is_not_the_compiled_models_fails_the_structure_check(boards, tmp_path):
    bundle = shutil.copytree(boards / "assets/lite", tmp_path / "lite")
    data = bytearray((bundle / "model_npu.tflite").read_bytes())
    data[data.index((bundle / "model.bin").read_bytes()) + 5000] ^= 1
    (bundle / "model_npu.tflite").write_bytes(data)
    write_manifest(bundle, read_manifest(bundle))
    (failed,) = (check for check in run_structure_checks(bundle) if check.status == "failed")
    assert failed.detail == "model.bin is not the binary inside model_npu.tflite."


@settings(max_examples=150)
@given(st.integers(8, 1 << 20), st.lists(st.tuples(st.integers(8, 1 << 20), st.integers(0, 255))))
def test_a_damaged_file_is_read_or_refused(boards, tmp_path_factory, length, changes):
    data = np.fromfile(boards / "assets/lite/model.tflite", np.uint8)
    for place, value in changes:
        data[place % len(data)] = value
    path = tmp_path_factory.getbasetemp() / "damaged.tflite"
    data[: length % (2 * len(data))].tofile(path)
    try:
        assert read_tflite(path).interface.inputs
    except BuildError as error:
        assert "model" in str(error)


def test_samples_are_named_as_the_signature_names_inputs(bench):
    np.savez(bench / "lite.npz", y=np.zeros((4, 24), np.float32))
    assert "has no array 'x'; it holds y" in bench.fault(LITE)


@pytest.mark.parametrize(
    ("path", "fault"),
    [
        ("net.onnx", "net.onnx is not a LiteRT model. Use `source: onnx`."),
        ("samples.npz", "samples.npz is not a LiteRT model. Correct `path`."),
        ("cut.tflite", "cut.tflite is not a whole LiteRT model."),
        ("unlabelled.tflite", "unlabelled.tflite ends in the middle of its label files."),
        ("model_npu.tflite", "model_npu.tflite is already compiled."),
    ],
)
def test_a_file_that_is_no_plain_model_is_refused(bench, boards, path, fault):
    shutil.copy(boards / "assets/lite/model_npu.tflite", bench.folder)
    (bench / "cut.tflite").write_bytes((bench / "net.tflite").read_bytes()[:300])
    (bench / "unlabelled.tflite").write_bytes((bench / "net.tflite").read_bytes()[:-30])
    assert bench.fault({**LITE, "path": path}).startswith(fault)
