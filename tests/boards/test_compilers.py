"""`compiler: qairt` and `compiler: hub`. Their far ends hand back a real binary, built here."""

import io
import json
import shutil
import zipfile

import pytest

from npu_assets.boards.emulate import find_obstacle
from npu_assets.bundle.manifest import read_manifest
from support import stand_in_sdk
from support.board_rig import CNN, assert_metadata_is_kept, computation_of, manifest_of, write_cnn
from support.hub_service import HubService
from support.projects import Project, rules_in

QAIRT, HUB = {**CNN, "compiler": "qairt"}, {**CNN, "compiler": "hub"}
SDK = {"qnn_sdk_root": "the sdk"}


@pytest.fixture
def calls(bench, boards):
    stand_in_sdk.install(bench / "the sdk", boards / "assets/cnn/model.bin")
    return lambda: dict(map(json.loads, (bench / "the sdk/calls.jsonl").read_text().splitlines()))


def test_the_sdks_chain_runs_as_rules_by_either_route(bench, calls):
    project = Project(bench.folder)
    library = {**QAIRT, "qairt_route": "library", "validation": {"emulator": False}}
    project.configure({"dlc": QAIRT, "library": library}, **SDK)
    rules = rules_in(project.build("assets/dlc", "assets/library"))
    assert {"qairt_convert", "qairt_quantize", "qairt_model_library", "qairt_context"} <= rules
    assert "compile_onnx" not in rules
    assert project.report("dlc")["verdict"] == "emulated"
    assert manifest_of(project / "assets/library")["settings"]["qairt_route"] == "library"
    assert_metadata_is_kept(project / "assets/dlc")
    made = calls()
    assert set(made) == set(stand_in_sdk.FLAGS)
    for quantizer in (made["qairt-quantizer"], made["qnn-onnx-converter"]):
        assert quantizer["samples"] == [{"image": 3 * 8 * 8 * 4}] * 24
        assert (quantizer["act_bitwidth"], quantizer["weights_bitwidth"]) == ("16", "8")
        assert quantizer["use_per_channel_quantization"] and quantizer["use_per_row_quantization"]
    assert made["qnn-onnx-converter"]["preserve_io"] == "layout"
    assert made["qnn-context-binary-generator"]["htp"] == {
        "graphs": [{"graph_names": ["model"], "O": 3, "vtcm_mb": 2}],
        "devices": [{"soc_model": 93, "dsp_arch": "v68"}],
    }


def test_the_sdk_quantises_neither_fp16_nor_qdq_models(bench, boards, calls):
    bench.step({**QAIRT, "precision": "fp16", "chip": "iq-9075"}, "qairt_context", **SDK)
    assert calls()["qairt-converter"]["float_bitwidth"] == "16"
    assert calls()["qnn-context-binary-generator"]["htp"]["graphs"][0]["vtcm_mb"] == 8
    assert calls()["qnn-context-binary-generator"]["model"].endswith("libQnnModelDlc.so")
    qdq = {**QAIRT, "path": str(boards / "assets/cnn/model.qdq.onnx"), "shapes": {}}
    bench.step({**qdq, "calibration": None}, "qairt_context", **SDK)
    assert "float_bitwidth" not in calls()["qairt-converter"]
    assert "qairt-quantizer" not in calls()


def test_an_sdk_that_is_incomplete_fails_or_compiles_for_another_chip_is_explained(bench, calls):
    assert "compiled for rb3-gen2" in bench.fault({**QAIRT, "chip": "iq-9075"}, **SDK)
    assert "qairt_python names gone" in bench.fault({**QAIRT, "qairt_python": "gone"}, **SDK)
    converter = bench / "the sdk/bin/x86_64-linux-clang/qairt-converter"
    converter.write_text("#!/bin/sh\necho 'ModuleNotFoundError: no yaml'; exit 1\n")
    assert "exit status 1. Set `qairt_python`" in bench.fault(QAIRT, **SDK)
    converter.write_text("#!/bin/sh\necho 'ERROR - no such op'\n")
    fault = bench.fault(QAIRT, **SDK)
    assert "qairt-converter wrote no result" in fault
    assert "no such op" in fault
    converter.unlink()
    assert "has no bin/x86_64-linux-clang/qairt-converter" in bench.fault(QAIRT, **SDK)


def test_a_binary_newer_than_the_emulator_is_not_emulated(boards):
    manifest = read_manifest(boards / "assets/cnn")
    assert find_obstacle(manifest) is None
    manifest.runtime["qairt"] = "2.100.0"
    assert "needs QAIRT 2.100.0" in find_obstacle(manifest)


@pytest.fixture
def service(tmp_path, boards, monkeypatch):
    binary = (boards / "assets/cnn/model.bin").read_bytes()
    with HubService() as service:
        for name, value in service.environment(tmp_path).items():
            monkeypatch.setenv(name, value)
        service.runners["compile"] = lambda job: service.finish(job, b"dlc", "QNN_DLC")
        service.runners["link"] = lambda job: service.finish(job, binary, "QNN_CONTEXT_BINARY")
        yield service


def test_ai_hub_compiles_and_links_and_no_job_is_submitted_twice(bench, service):
    entry, link = {**HUB, "hub_options": "--qairt_version 2.51"}, service.runners["link"]
    service.runners["link"] = lambda job: 1 / 0
    assert "link" in bench.fault(entry)
    service.runners["link"] = link
    bundle, _ = bench.passes(entry)
    assert_metadata_is_kept(bundle)
    shutil.rmtree(bench / "build/compile_on_hub")
    bench.step(entry, "compile_on_hub")
    (compiled,), links = service.jobs_of("compile"), service.jobs_of("link")
    assert [job.options for job in links] == ["--qairt_version 2.51"] * 2
    assert compiled.options == "--target_runtime qnn_dlc --output_names logits --qairt_version 2.51"
    assert compiled.device.name == "Dragonwing RB3 Gen 2 Vision Kit"
    uploaded = computation_of(service.files[compiled.model.model_id])
    assert uploaded == computation_of((bundle / "model.qdq.onnx").read_bytes())


def test_external_data_is_uploaded_with_its_model(bench, service):
    write_cnn(bench / "net.onnx", external=True)
    bench.step({**HUB, "io": "quantized"}, "compile_on_hub")
    (job,) = service.jobs_of("compile")
    assert "--quantize_io" in job.options
    names = zipfile.ZipFile(io.BytesIO(service.files[job.model.model_id])).namelist()
    assert {"model.qdq.onnx", "model.qdq.onnx.data"} <= {name.split("/")[-1] for name in names}
