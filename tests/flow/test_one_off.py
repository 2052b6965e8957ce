"""`build CHECKPOINT --chip CHIP` never replaces the bundle of another checkpoint."""

import shutil
from pathlib import Path

import pytest

from npu_assets.base.errors import BuildError
from npu_assets.bundle.manifest import Manifest, Target, write_manifest
from npu_assets.config.chips import find_chip
from npu_assets.config.load import load_config
from npu_assets.fetch import huggingface
from npu_assets.flow.one_off import write_config
from npu_assets.flow.pins import Pinboard
from npu_assets.flow.plans import make_plan
from support.toys import write_toy

CHIP, REFUSAL = "x-elite", "would replace .*/final.*a name of its own"


@pytest.fixture(autouse=True)
def offline_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface, "find_bare_adapter", lambda _: None)


def ask(checkpoint):
    return write_config(checkpoint, CHIP, [])


def publish(source):
    (folder := Path("assets/final")).mkdir(parents=True)
    blank = {"settings": {}, "qairt_build": "", "tools": {}, "runtime": {}}
    chip = Target.of(find_chip(CHIP))
    write_manifest(folder, Manifest(kind="llm", name="final", source=source, chip=chip, **blank))


def test_an_id_replaces_only_its_own_bundle():
    publish({"checkpoint": "org-a/final", "revision": "c" * 40})
    write_toy(Path("final"))
    for other in ("org-b/final", "./final", "org-b/final"):
        with pytest.raises(BuildError, match=REFUSAL):
            ask(other)
    assert ask("Org-A/final")[0] == "final"


def test_a_bundle_of_several_adapters_is_never_replaced():
    publish({"checkpoint": "org-a/final", "adapter_2": "org-a/second"})
    with pytest.raises(BuildError, match=REFUSAL):
        ask("org-a/final")


def test_a_folder_may_move_or_change_and_another_is_refused():
    write_toy(Path("a/final"))
    config = load_config([ask("a/final")[1]])
    publish(make_plan(config.variants["final"], Pinboard(config, recording=False)).origin.facts)
    shutil.copytree("a", "moved")
    Path("a/final/generation_config.json").write_text('{"top_k": 3}')
    shutil.copytree("a", "b")
    for other in ("b/final", "org-a/final"):
        with pytest.raises(BuildError, match=REFUSAL):
            ask(other)
    assert ask("a/final")[0] == "final"
    shutil.rmtree("build")
    assert ask("moved/final")[0] == "final"


def test_a_twin_is_kept_too_and_an_unused_name_is_free():
    ask("org-b/final")
    ask("org-a/final")
    Path("twins/final").mkdir(parents=True)
    with pytest.raises(BuildError, match=REFUSAL):
        ask("org-b/final")
    assert ask("org-a/final")[0] == "final"
