"""Compiling with an older QAIRT release, from its real wheel."""

import numpy as np
import pytest
from onnxruntime_qnn.build_and_package_info import qnn_version

from npu_assets.base.errors import BuildError
from npu_assets.base.files import read_json
from npu_assets.bundle.manifest import read_manifest
from npu_assets.config.compilers import INSTALLED, OLDER
from npu_assets.config.load import load_config
from support.board_rig import CNN, IMAGE, normal, write_cnn
from support.projects import REPOSITORY, TOY


def test_the_table_is_of_the_installed_wheel_and_the_locks():
    assert qnn_version.startswith(f"{INSTALLED}.")
    locks = sorted(path.stem for path in (REPOSITORY / "envs").glob("qairt-*.txt"))
    assert locks == [f"qairt-{release}" for release in OLDER]


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        (TOY | {"qairt_version": "2.45"}, "No wheel holds QAIRT '2.45'. Use one of 2.47, 2.48"),
        (TOY | {"runs_in": "windows-ml", "qairt_version": "2.49"}, "refuses binaries of 2.49"),
        (TOY | {"runs_in": "Foundry-Local", "chip": "8-elite"}, "is for Windows, and 8-elite runs"),
        (TOY | {"runs_in": "windows-ml", "runtimes": "geniex"}, "through GenAI. Add genai"),
        (CNN | {"qairt_version": "2.48", "compiler": "hub"}, "is for the built-in compiler"),
    ],
)
def test_what_a_release_cannot_do_is_refused_by_name(entry, words):
    with pytest.raises(BuildError, match=words):
        load_config(overrides={"models": {"m": entry}}).select("m")


def test_the_oldest_release_passes_on_its_emulator_and_loads_on_ours(rebuilt):
    write_cnn(rebuilt / "net.onnx")
    np.savez(rebuilt / "samples.npz", image=normal(8, *IMAGE))
    old, toy = {"qairt_version": "2.47"}, TOY | {"weight_sharing": False}
    rebuilt.configure(
        {"toy": toy | old, "net": CNN | old, "new": toy | {"qairt_version": INSTALLED}}
    )
    assert "environment" not in rebuilt.due("assets/new")
    rebuilt.build("assets/toy", "assets/net")
    for name in ("toy", "net"):
        manifest = read_manifest(rebuilt / "assets" / name)
        assert manifest.qairt_build.startswith("v2.47") and manifest.runtime["qairt"] == "2.47.0"
        assert rebuilt.report(name)["verdict"] == "emulated"
    assert manifest.runtime["onnxruntime-qnn"] == "2.3.0"
    checks = {check["name"]: check for check in rebuilt.report("toy")["checks"]}
    assert checks["agreement"]["status"] == checks["genie_agreement"]["status"] == "passed"
    assert checks["traffic"]["metrics"]["token_read_bytes"] > 0
    assert "their own release" in checks["genie_agreement"]["detail"]


def test_a_bundle_for_windows_ml_gives_the_twins_logits_on_that_provider(rebuilt, built):
    rebuilt.configure({"toy": TOY | {"runs_in": "windows-ml"}})
    rebuilt.build("assets/toy")
    manifest = read_manifest(rebuilt / "assets/toy")
    assert manifest.runtime["qairt"].startswith("2.48.") and manifest.model["weight_sharing"]
    assert (manifest.runtime["onnxruntime-qnn"], manifest.runtime["onnxruntime"]) == (
        "2.4.0",
        "1.26.0",
    )
    [agreement] = (
        check for check in rebuilt.report("toy")["checks"] if check["name"] == "agreement"
    )
    assert agreement["status"] == "passed" and "their own release" in agreement["detail"]
    assert read_json(rebuilt / "assets/toy/inference_model.json") == {"Name": "toy-qnn-npu:1"}
    cards = [(project / "assets/toy/README.md").read_text() for project in (rebuilt, built)]
    assert all("foundry model run toy-qnn-npu" in card for card in cards)
    assert ["provider refuses these binaries" in card for card in cards] == [False, True]
