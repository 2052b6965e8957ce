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

pytestmark = pytest.mark.opt_in("smollm2")
QUESTIONS = ["--prompt", "What is the capital of France?", "--prompt", "And of Italy?"]


def test_the_shipped_entry_builds_and_its_twin_talks(smollm2, project):
    assert "smollm2_135m: verdict emulated-recompile" in (smollm2 / "output.txt").read_text()
    checks = {check["name"]: check for check in smollm2.report("smollm2_135m")["checks"]}
    assert {check["status"] for check in checks.values()} == {"passed"}
    assert checks["agreement"]["evidence"] == checks["genie_agreement"]["evidence"]
    assert checks["quality"]["metrics"]["positions"] >= 512
    kinds = checks["text_kinds"]["metrics"]["kinds"]
    assert len(kinds) == 11 and max(kind["kl"] for kind in kinds.values()) <= 0.015
    assert checks["quality"]["metrics"]["kl"] <= 0.0036
    [estimate] = npu_assets.estimate("smollm2_135m", workdir=smollm2.folder)
    size = sum(path.stat().st_size for path in (smollm2 / "assets/smollm2_135m").iterdir())
    real = size / 1e6, checks["memory"]["metrics"]["total_bytes"] / 1e6
    assert (estimate.bundle_mb, estimate.memory_mb) == pytest.approx(real, rel=0.05)
    config = json.loads((smollm2 / "assets/smollm2_135m/genai_config.json").read_text())["model"]
    assert config["eos_token_id"] == [2] and config["context_length"] == 1024

    twin = shutil.copytree(smollm2 / "twins/smollm2_135m", project / "elsewhere")
    first, second = project.cli("chat", twin, *QUESTIONS, "--max-tokens", 9).splitlines()
    assert "Paris" in first and "Rome" in second


@pytest.mark.parametrize("runtime", ["genai", "genie"])
def test_the_unshared_bundle_talks_on_the_emulator_from_another_folder(
    unshared_smollm2, project, runtime
):
    bundle = shutil.copytree(unshared_smollm2 / "assets/smollm2_135m", project / "elsewhere")
    output = project.cli(
        "chat", bundle, *QUESTIONS, "--max-tokens=9", "--runtime", runtime, timeout=3600
    )
    first, second = output.splitlines()[-2:]
    assert "Paris" in first and "Rome" in second, output


def test_ranges_from_english_alone_fail_validation(smollm2, tmp_path, monkeypatch):
    [checkpoint] = (path.parent for path in smollm2.folder.glob("build/fetch/*/config.json"))
    [tokens] = smollm2.folder.glob("build/calibration_tokens/[!.]*.json")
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
