"""A planted fault for each check that the emulator level and devices share."""

import json
import shutil
from functools import partial

import numpy as np
import onnx
import pytest

from npu_assets.base import files
from npu_assets.bundle.manifest import read_manifest
from npu_assets.config.validation import Answer
from npu_assets.devices import graph_chain
from npu_assets.devices.cases import Case, read_recording, write_recording
from npu_assets.qnn.metadata import Graph, Tensor
from npu_assets.validate import emulator_level
from npu_runner.scoring.logits import judge_agreement
from npu_runner.scoring.replay import measure_sqnr_db, replay
from support.device_rig import altered, by_name, failures, graphs_of, spoil_weights

LOCAL = {"transport": "local", "emulator": True}


@pytest.fixture
def emulate(job, tmp_path):
    def run(bundle=job["bundle"], *, twin=True, shipped=True, answers=()):
        emulator_level.check(
            bundle=bundle,
            expected=job["recorded"] if twin else None,
            max_kl=0.02,
            shipped=shipped,
            answers=[Answer(**answer) for answer in answers],
            output=tmp_path / "emulator.json",
        )
        return json.loads((tmp_path / "emulator.json").read_text())

    return run


@pytest.fixture
def spoilt(job, tmp_path):
    return altered(job["bundle"], tmp_path / "bundle")


def stages_of(folder):
    return files.read_json(folder / "genai_config.json")["model"]["decoder"]["pipeline"][0]


def head_of(bundle, phase):
    """The binary that gives the logits for a prompt, or for a token."""
    return sorted(bundle.glob(f"{phase}*.bin"))[-1]


def move_to_cpu(bundle, twin):
    """The twin's graphs, with no provider: every number is right, and no NPU is used."""
    own = stages_of(twin)
    for path in twin.iterdir():
        if not (bundle / path.name).exists():
            shutil.copy(path, bundle)
    for name, stage in stages_of(bundle).items():
        shutil.copy(twin / own[name]["filename"], bundle / stage["filename"])
    config = files.read_json(bundle / "genai_config.json")
    config["model"]["decoder"]["session_options"]["provider_options"] = []
    files.write_json(bundle / "genai_config.json", config)


def flatten_logits(bundle):
    model = onnx.load(bundle / "dequantizer.onnx")
    scale = next(tensor for tensor in model.graph.initializer if tensor.name == "logits_scale")
    scale.CopyFrom(onnx.numpy_helper.from_array(np.float32(0), scale.name))
    onnx.save(model, bundle / "dequantizer.onnx")


def test_a_recompile_earns_less_than_the_shipped_bytes(built):
    for name, evidence in {"plain": "emulated", "toy": "emulated-recompile"}.items():
        checks = [check for check in built.report(name)["checks"] if check["level"] == "emulator"]
        assert {check["status"] for check in checks} == {"passed"}
        assert {check["evidence"] for check in checks} == {None, evidence}


@pytest.mark.parametrize(("phase", "sound"), [("prompt", "token"), ("token", "prompt")])
def test_wrong_weights_in_either_phase_fail_agreement(emulate, spoilt, phase, sound):
    with spoilt as bundle:
        spoil_weights(head_of(bundle, phase))
    result = emulate(bundle)
    assert list(failures(result)) == ["agreement"]
    metrics = by_name(result["checks"])["agreement"]["metrics"]
    assert metrics[f"{sound}_kl"] < 0.02 < metrics[f"{phase}_kl"]


def test_replay_names_the_bad_part(validate, spoilt):
    with spoilt as bundle:
        spoil_weights(bad := head_of(bundle, "token"))
    result = validate(LOCAL, bundle=bundle)
    assert set(failures(result)) == {"agreement", "replay"}
    assert [p.name for p in bundle.glob("*.bin") if p.name in failures(result)["replay"]] == [
        bad.name
    ]


def test_a_silent_cpu_fallback_fails_though_the_numbers_are_right(emulate, validate, spoilt, built):
    with spoilt as bundle:
        move_to_cpu(bundle, built / "twins/toy")
    for result in (emulate(bundle), validate(LOCAL, bundle=bundle, replay=None)):
        assert list(failures(result)) == ["provider"]
        assert "fell back to the CPU" in failures(result)["provider"]


def test_empty_output_fails_with_or_without_a_twin(emulate, validate, spoilt):
    with spoilt as bundle:
        flatten_logits(bundle)
    assert "output is empty" in failures(emulate(bundle, twin=False))["logits"]
    assert "output is empty" in failures(validate(LOCAL, bundle=bundle, replay=None))["agreement"]


def test_a_reply_that_ends_at_once_fails(validate, spoilt, job):
    first = files.read_json(job["recorded"] / "expected.json")
    with spoilt as bundle:
        config = files.read_json(bundle / "genai_config.json")
        config["model"]["eos_token_id"] = sorted({*range(8, 384)} - {*first["prompt"]})
        files.write_json(bundle / "genai_config.json", config)
    assert "is empty" in failures(validate(LOCAL, bundle=bundle, replay=None))["answers"]


def test_without_a_twin_the_configured_answers_decide(emulate, built):
    twin = next(c for c in built.report("plain")["checks"] if c["name"] == "answers")
    sample = twin["metrics"]["samples"][0]
    right = {"prompt": sample["prompt"], "contains": sample["twin"][:1].upper(), "max_tokens": 3}
    passed = emulate(twin=False, answers=[right])
    assert not failures(passed)
    assert by_name(passed["checks"])["logits"]["evidence"] == "emulated"
    wrong = emulate(twin=False, answers=[right | {"contains": "no toy says this"}])
    assert "lacks 'no toy says this'" in failures(wrong)["answers"]


def test_an_unloadable_binary_fails_ours_and_is_not_run_for_anothers(emulate, spoilt):
    with spoilt as bundle:
        binary = head_of(bundle, "token")
        binary.write_bytes(binary.read_bytes()[:1000])
    assert list(failures(emulate(bundle))) == ["run"]
    (only,) = emulate(bundle, twin=False)["checks"]
    assert only["status"] == "not_run"
    assert "cannot load" in only["detail"]


def test_what_the_emulator_cannot_do_is_not_run(emulate, validate, built, monkeypatch):
    shared = built / "assets/toy"
    assert "share weights" in emulate(shared, twin=False)["checks"][0]["detail"]
    assert "weight_sharing: false" in failures(validate(LOCAL, bundle=shared))["reach"]
    monkeypatch.setattr(emulator_level, "MAX_SECONDS", 0)
    assert "would take about" in emulate(twin=False)["checks"][0]["detail"]
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    assert [check["status"] for check in emulate()["checks"]] == ["not_run"]


def test_a_three_billion_model_is_too_slow_to_emulate(job):
    manifest = read_manifest(job["bundle"])
    answers = [Answer(prompt="Why?", contains="x")]
    assert emulator_level.estimate_seconds(manifest, answers) < 10
    manifest.files[head_of(job["bundle"], "token").name].bytes = 4_000_000_000
    assert emulator_level.estimate_seconds(manifest, answers) > emulator_level.MAX_SECONDS


def test_agreement_catches_what_a_mean_would_hide():
    wanted = np.random.default_rng(0).normal(size=(200, 20)).astype(np.float32)
    wanted[:, 0] = 4
    assert judge_agreement(wanted, wanted, 8, 0.02)["status"] == "passed"
    one_wrong, broken, stuck = wanted.copy(), wanted.copy(), np.tile(wanted[0], (200, 1))
    one_wrong[100, 1], broken[3, 3] = 4.1, np.nan
    for got, words in ((one_wrong, "half as likely"), (broken, "finite"), (stuck, "whatever")):
        assert words in judge_agreement(wanted, got, 8, 0.02)["detail"]


def test_sqnr_is_taken_about_the_zero_point():
    wanted = np.uint8([138, 118])
    assert measure_sqnr_db(wanted, np.uint8([139, 117]), 128) == pytest.approx(20)
    for useless in (None, np.uint8([128, 128]), np.uint8([138]), np.float32([np.nan, 118])):
        assert measure_sqnr_db(wanted, useless, 128) == 0


def test_a_huge_first_token_cannot_hide_wrong_ones(tmp_path):
    hidden = Tensor(name="hidden", dtype="uint16", shape=(1, 8, 4), scale=1.0)
    wanted = np.full(hidden.shape, 10, np.uint16)
    wanted[0, 0] = 30_000
    graph = Graph(
        name="g", inputs=(Tensor(name="x", dtype="int32", shape=(1,)),), outputs=(hidden,)
    )
    case = Case("part", "part.bin", graph, {"x": [0]}, {"hidden": wanted})
    write_recording(tmp_path / "replay", [case], 20, by_row=True)
    judge = partial(replay, tmp_path / "replay")
    assert judge(lambda *_: {"hidden": wanted})["status"] == "passed"
    assert judge(lambda *_: {"hidden": wanted * (wanted > 10)})["status"] == "failed"


def test_shared_binaries_get_the_recording_that_unshared_ones_pass(built, job, tmp_path):
    bundle = built / "assets/toy"
    graph_chain.record(
        bundle=bundle, twin=built / "twins/toy", min_sqnr_db=20, output=tmp_path / "r"
    )
    for shared, plain in zip(*map(read_recording, (tmp_path / "r", job["replay"])), strict=True):
        assert shared.graph in graphs_of(bundle / shared.binary)
        np.testing.assert_equal((shared.inputs, shared.outputs), (plain.inputs, plain.outputs))
