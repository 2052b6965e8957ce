import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from npu_assets.base.onnx_graph import Builder
from npu_assets.boards.onnx.cpu import open_cpu_session
from npu_assets.bundle.headline import summarize_findings
from npu_assets.bundle.results import read_report
from npu_assets.validate.structure_level import run_structure_checks
from support.board_rig import (
    CNN,
    IMAGE,
    assert_metadata_is_kept,
    computation_of,
    list_partitions,
    manifest_of,
    normal,
    write_attention,
    write_cnn,
)
from support.projects import hashes

FLOAT = {**CNN, "calibration": None, "chip": "iq-9075"}


def types_of(bundle, form="compiled"):
    model = manifest_of(bundle)["model"][form]
    return {tensor["name"]: tensor["dtype"] for tensor in model["inputs"] + model["outputs"]}


def test_the_bundle_holds_every_form_of_the_model(boards):
    assert set(hashes(boards / "assets/cnn")) == {
        *("model.qdq.onnx", "model.bin", "model.json", "model_ctx.onnx", "ranges.json"),
        *("example.py", "example.cpp", "README.md", "manifest.json"),
    }
    assert types_of(boards / "assets/cnn") == {"image": "float32", "logits": "float32"}
    assert "NOT COMPILED OR RUN" in (boards / "assets/cnn/example.cpp").read_text()
    assert_metadata_is_kept(boards / "assets/cnn")
    assert list_partitions(boards / "assets/cnn") == [(1, 1)]
    report = boards.report("cnn")
    checks = {check["name"]: check for check in report["checks"]}
    assert (report["verdict"], checks["example"]["status"]) == ("emulated", "passed")
    assert 35 < checks["agreement"]["metrics"]["sqnr_db"]["logits"] < 70
    assert checks["agreement"]["metrics"]["top1"] == 1
    assert "8 samples held out" in checks["agreement"]["detail"]
    on_cpu, emulated = (checks[name]["metrics"] for name in ("all_samples", "agreement"))
    assert on_cpu["samples_sha256"] == emulated["samples_sha256"]
    assert "hold on all 32 samples" in checks["all_samples"]["detail"]
    assert "random" not in (boards / "assets/cnn/README.md").read_text()


def test_the_example_puts_its_own_skel_before_the_boards(boards):
    code = "import os, runpy; runpy.run_path('example.py'); print(os.environ['ADSP_LIBRARY_PATH'])"
    env = {**os.environ, "ADSP_LIBRARY_PATH": "/usr/lib/rfsa/adsp"}
    command = [sys.executable, "-B", "-c", code]
    said = subprocess.check_output(command, cwd=boards / "assets/cnn", env=env, text=True)
    assert said.endswith("onnxruntime_qnn;/usr/lib/rfsa/adsp\n")


def test_w8a8_with_quantised_tensors_and_the_binary_inside(bench):
    bundle, _ = bench.passes({**CNN, "precision": "w8a8", "io": "quantized", "embed": True})
    assert types_of(bundle) == {"image": "uint8", "logits": "uint8"}
    assert (bundle / "model.bin").read_bytes() in (bundle / "model_ctx.onnx").read_bytes()

    shutil.copy(bundle / "model.qdq.onnx", bench / "given.onnx")
    given = {"source": "onnx", "path": "given.onnx", "chip": "iq-9075", "io": "float"}
    taken, checks = bench.passes(given)
    assert manifest_of(taken)["settings"]["precision"] == "as-is"
    assert types_of(taken) == {"image_dq": "float32", "logits_dq": "float32"}
    assert_metadata_is_kept(taken)
    assert "against the QDQ model" in checks["agreement"]["detail"]
    before, after = (onnx.load(b / "model.qdq.onnx").graph for b in (bundle, taken))
    assert (after.node, after.initializer) == (before.node, before.initializer)


def test_a_float_model_with_external_data_runs_as_fp16(bench):
    write_cnn(bench / "net.onnx", external=True)
    bundle, checks = bench.passes(FLOAT)
    assert_metadata_is_kept(bundle)
    assert "only random inputs" in (bundle / "README.md").read_text()
    assert "inputs were random" in summarize_findings(
        read_report(bench / "reports/net/validation.json")
    )
    assert (bundle / "model.onnx.data").stat().st_size > 7000
    assert checks["agreement"]["metrics"]["sqnr_db"]["logits"] > 50
    (bench / "weights.bin").write_bytes(bytes((bench / "weights.bin").stat().st_size))
    changed = bench.step(FLOAT, "prepare_onnx")
    assert not any((changed / "model.onnx.data").read_bytes())


def test_a_model_that_overflows_on_pixels_is_not_published_without_a_sample(bench):
    net = Builder("net")
    x = net.op("MatMul", net.input("x", "float32", [1, 64]), normal(64, 32))
    length = net.op("Sqrt", net.op("ReduceSum", net.op("Mul", x, x)))
    net.op("Div", x, length, out=net.output("y", "float32", None))
    net.save(bench / "net.onnx")
    detail = bench.checks({**FLOAT, "shapes": {}})["agreement"]["detail"]
    assert "for inputs of 0 to 255" in detail
    assert "for inputs of 0 to 1" not in detail
    assert "Give at least one as `validation.data`" in detail


def test_external_data_does_not_change_what_is_quantised(bench, boards):
    write_cnn(bench / "net.onnx", external=True)
    prepared = bench.step(CNN, "prepare_onnx")
    assert (prepared / "model.qdq.onnx.data").exists()
    apart, inline = (
        open_cpu_session(p / "model.qdq.onnx") for p in (prepared, boards / "assets/cnn")
    )
    feed = {"image": normal(1, *IMAGE)}
    assert np.array_equal(apart.run(None, feed), inline.run(None, feed))


def test_refused_operators_are_named_and_stay_on_the_cpu_only_if_allowed(bench):
    write_cnn(bench / "net.onnx", middle="Softsign")
    fault = bench.fault(CNN)
    assert "Softsign 'odd one'" in fault
    assert "allow_cpu_fallback" in fault
    bundle, checks = bench.passes({**CNN, "allow_cpu_fallback": True})
    assert checks["offload"]["metrics"]["cpu_operators"] == {"Softsign": 1}
    assert checks["offload"]["metrics"]["partitions"] == 2
    assert list_partitions(bundle) == [(1, 1), (1, 1)]
    assert_metadata_is_kept(bundle)
    assert "1 Softsign" in (bundle / "README.md").read_text()
    (other := bench / "elsewhere").mkdir()
    for name in ("net.onnx", "samples.npz"):
        shutil.copy(bench / name, other)
    again, _ = type(bench)(other).passes({**CNN, "allow_cpu_fallback": True})
    assert hashes(again) == hashes(bundle)


def test_a_model_that_the_npu_refuses_whole_fails_even_with_fallback(bench):
    net = Builder("net")
    x, y = net.input("image", "float32", ["batch", 4]), net.output("y", "float32", [1, 4])
    net.op("Sinh", x, out=y)
    net.save(bench / "net.onnx")
    assert "That is all of them" in bench.fault({**FLOAT, "allow_cpu_fallback": True})


def test_pinned_ranges_give_the_same_model_without_samples(bench, boards):
    pinned = {**CNN, "calibration": None, "ranges": str(boards / "assets/cnn/ranges.json")}
    model = bench.step(pinned, "prepare_onnx") / "model.qdq.onnx"
    shipped = (boards / "assets/cnn/model.qdq.onnx").read_bytes()
    assert computation_of(model.read_bytes()) == computation_of(shipped)
    assert "is for w8a16, not w8a8" in bench.fault({**pinned, "precision": "w8a8"})


def encoder(bench, gain):
    write_attention(bench / "net.onnx", gain)
    ids = np.random.default_rng(0).permuted(np.tile(np.arange(20), (16, 1)), axis=1)[:, :8]
    np.savez(bench / "samples.npz", ids=ids, mask=np.arange(8) < np.arange(16)[:, None] % 6 + 2)
    return {**CNN, "shapes": {"length": 8}, "chip": "iq-9075"}


def test_an_encoder_with_a_mask_compiles_whole(bench):
    entry = {**encoder(bench, 0.25), "validation": {"min_cosine": 0.999, "padding_mask": "mask"}}
    bundle, _ = bench.passes(entry)
    assert types_of(bundle) == {"ids": "int64", "mask": "int64", "states": "float32"}
    entry["validation"] = {"padding_mask": "masks"}
    assert "padding_mask names 'masks'" in bench.fault(entry)


def test_a_hidden_position_stays_hidden_however_high_it_scores(bench):
    prepared = bench.step(encoder(bench, 30), "prepare_onnx")
    assert -5000 < json.loads((prepared / "ranges.json").read_text())["mask_floor"] < -500
    feed = {"ids": np.arange(8)[None], "mask": np.array([[1, 0, 0, 0, 0, 0, 0, 0]])}
    states = open_cpu_session(prepared / "model.qdq.onnx").run(None, feed)[0][0]
    assert np.allclose(states, states[0], atol=0.01)  # all positions see the first one alone


def test_a_loss_from_quantising_fails_the_gate_and_is_traced_to_it(bench):
    np.savez(bench / "larger.npz", image=normal(4, *IMAGE, scale=20))
    checks = bench.checks({**CNN, "validation": {"data": "larger.npz"}})
    assert (checks["verdict"], checks["example"]["status"]) == ("failed", "not_run")
    assert "so quantising loses it" in checks["agreement"]["detail"]


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda model: model["compiled"]["inputs"][0].update(shape=[2]), "are not those"),
        (lambda model: model["offload"].update(partitions=2), "is not divided"),
        (lambda model: model["portable"].update(file="../net.onnx"), "does not list"),
        (lambda model: model.clear(), "is damaged"),
    ],
)
def test_a_manifest_that_misdescribes_the_models_fails(boards, tmp_path, change, fault):
    bundle = shutil.copytree(boards / "assets/cnn", tmp_path / "cnn")
    manifest = manifest_of(bundle)
    change(manifest["model"])
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    (failed,) = (check for check in run_structure_checks(bundle) if check.status == "failed")
    assert fault in failed.detail


def test_odd_names_an_unused_input_and_a_scalar_output_survive(bench):
    net = Builder("net")
    net.input("a b'<é>:0", "float32", [1, 2])
    total = net.output("sum/all:0", "float32", [])
    net.op("ReduceSum", net.input("file", "float32", [1, 8]), keepdims=0, out=total)
    net.save(bench / "net.onnx")
    bundle, _ = bench.passes({**FLOAT, "shapes": {}})
    assert list(types_of(bundle)) == ["a b'<é>:0", "file", "sum/all:0"]


def test_a_model_comes_from_hugging_face_with_its_data_and_licence(bench, monkeypatch):
    (repository := bench / "cache/models--a--b/snapshots" / ("c" * 40) / "onnx").mkdir(parents=True)
    write_cnn(repository / "model.onnx", external=True)
    (repository.parent / "LICENSE").write_text("Be kind.")
    monkeypatch.setenv("HF_HUB_CACHE", str(bench / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    source = {"checkpoint": "a/b", "revision": "c" * 40, "path": "onnx/model.onnx"}
    bundle = bench.bundle(CNN | source)
    assert manifest_of(bundle)["source"] == {"kind": "onnx", **source}
    assert {"LICENSE", "model.qdq.onnx.data"} <= set(hashes(bundle))
    assert "a/b has no file model.onnx" in bench.fault({**CNN, **source, "path": "model.onnx"})
