"""The README's command, on the real model."""

import json
import shutil

import pytest

import npu_assets
from npu_assets.base.resources import PACKAGE
from npu_assets.bundle.results import read_checks
from npu_assets.quantize import quantizer, ranges
from npu_assets.validate import twin_level
from support.llm_rig import twin_of

QUESTIONS = ["--prompt", "What is the capital of France?", "--prompt", "And of Italy?"]


def test_the_shipped_entry_builds_and_its_twin_talks(project, tmp_path):
    output = project.build("assets/smollm2_135m", "twins/smollm2_135m", cores=4, timeout=2400)
    assert "smollm2_135m: verdict emulated-recompile" in output
    checks = {check["name"]: check for check in project.report("smollm2_135m")["checks"]}
    assert {check["status"] for check in checks.values()} == {"passed"}
    assert checks["agreement"]["evidence"] == checks["genie_agreement"]["evidence"]
    assert checks["quality"]["metrics"]["positions"] >= 512
    kinds = checks["text_kinds"]["metrics"]["kinds"]
    assert len(kinds) == 11 and max(kind["kl"] for kind in kinds.values()) <= 0.015
    assert checks["quality"]["metrics"]["kl"] <= 0.0036
    [estimate] = npu_assets.estimate("smollm2_135m", workdir=project.folder)
    size = sum(path.stat().st_size for path in (project / "assets/smollm2_135m").iterdir())
    real = size / 1e6, checks["memory"]["metrics"]["total_bytes"] / 1e6
    assert (estimate.bundle_mb, estimate.memory_mb) == pytest.approx(real, rel=0.05)
    config = json.loads((project / "assets/smollm2_135m/genai_config.json").read_text())["model"]
    assert config["eos_token_id"] == [2] and config["context_length"] == 1024

    twin = shutil.move(project / "twins/smollm2_135m", tmp_path / "elsewhere")
    first, second = project.cli("chat", twin, *QUESTIONS, "--max-tokens", 9).splitlines()
    assert "Paris" in first and "Rome" in second


@pytest.mark.opt_in("smollm2")
@pytest.mark.parametrize("runtime", ["genai", "genie"])
def test_the_unshared_bundle_talks_on_the_emulator_from_another_folder(project, tmp_path, runtime):
    unchecked = {"twin": False, "emulator": False}
    project.configure({"smollm2_135m": {"weight_sharing": False, "validation": unchecked}})
    project.build("assets/smollm2_135m", timeout=3600)
    bundle = shutil.move(project / "assets/smollm2_135m", tmp_path / "elsewhere")
    shutil.rmtree(project / "build")
    output = project.cli(
        "chat", bundle, *QUESTIONS, "--max-tokens=9", "--runtime", runtime, timeout=3600
    )
    first, second = output.splitlines()[-2:]
    assert "Paris" in first and "Rome" in second, output


@pytest.mark.opt_in("ranges")
def test_ranges_from_english_alone_fail_validation(project, tmp_path, monkeypatch):
    project.build("twins/smollm2_135m", "--until", "calibration_tokens", timeout=2400)
    [checkpoint] = (path.parent for path in project.folder.glob("build/fetch/*/config.json"))
    [tokens] = project.folder.glob("build/calibration_tokens/[!.]*.json")
    english = json.loads(tokens.read_text())["sequences"][:16]
    monkeypatch.setattr(ranges, "_GATED_HEADROOM", ranges.HEADROOM)
    monkeypatch.setattr(quantizer, "isolated", lambda calibrate, *_, **__: calibrate())
    twin = twin_of(checkpoint, tmp_path, context=1024, window=64, sequences=english)

    twin_level.check(
        twin=twin,
        graphs=tmp_path / "graphs",
        quantized=tmp_path / "quantized",
        checkpoint=checkpoint,
        calibration=tmp_path / "tokens.json",
        text=PACKAGE / "validate/evaluation.txt",
        max_kl=0.02,
        max_generation_kl=0.05,
        max_text_kind_kl=0.03,
        max_overshoot=1.25,
        min_part_sqnr_db=15,
        answers=[],
        brief=True,
        output=tmp_path / "checks.json",
    )
    failed = {
        c.name: c.detail for c in read_checks(tmp_path / "checks.json") if c.status == "failed"
    }
    assert set(failed) == {"text_kinds", "clipping"}
    assert "on emoji" in failed["text_kinds"]
    assert "`gated` in layer 29" in failed["clipping"]
