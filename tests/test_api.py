"""`npu_assets.build` and `npu_assets.verify`."""

from pathlib import Path

import pytest

import npu_assets
from support.projects import TOY

BALANCED = {"runtime": {"htp_performance_mode": "balanced"}}


def test_build_returns_what_was_published(rebuilt, tmp_path):
    here = Path.cwd()
    config = {"models": {"toy": {**BALANCED, "checkpoint": rebuilt / "toy"}}}
    toy, plain = npu_assets.build("toy", "plain", config=config, workdir=rebuilt.folder, cores=2)
    assert Path.cwd() == here
    assert (toy.name, toy.path, toy.verdict) == (
        "toy",
        rebuilt / "assets/toy",
        "emulated-recompile",
    )
    assert plain.verdict == "emulated" and {check.status for check in plain.checks} == {"passed"}
    assert "balanced" in (toy.path / "genai_config.json").read_text()

    (tmp_path / "strict.yaml").write_text("models: {toy: {validation: {require: device}}}")
    with pytest.raises(npu_assets.BuildError, match=r"(?s)^Validation failed.*asks for 'device'"):
        npu_assets.build("toy", config=tmp_path / "strict.yaml", workdir=rebuilt.folder)


@pytest.mark.parametrize(
    ("names", "options", "words"),
    [
        ([], {}, "at least one entry"),
        (["smolm2_135"], {}, "Did you mean 'smollm2_135m'"),
        (["m"], {"config": {"models": {"m": {**TOY, "chip": "none"}}}}, "Unknown chip"),
        (["m"], {"config": {"models": {"m": TOY}}}, "^m: the checkpoint 'toy' is neither"),
        (["m"], {"config": "absent.yaml"}, "absent.yaml"),
        (["minilm"], {"cores": 0}, "Give 1 or more"),
    ],
)
def test_every_fault_is_a_build_error(tmp_path, names, options, words):
    with pytest.raises(npu_assets.BuildError, match=words):
        npu_assets.build(*names, workdir=tmp_path / "new", **options)


def test_verify_takes_folders_and_archives_and_names_the_fault(rebuilt):
    for path in (rebuilt / "assets/toy", str(rebuilt / "dist/toy.tar")):
        assert {check.status for check in npu_assets.verify(path)} == {"passed"}
    (rebuilt / "assets/toy/tokenizer.json").unlink()
    with pytest.raises(npu_assets.BuildError, match=r"tokenizer\.json is missing"):
        npu_assets.verify(rebuilt / "assets/toy")
