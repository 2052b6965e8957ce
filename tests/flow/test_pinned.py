"""A step keeps nothing that it made of an input other than the one that was hashed."""

import time
from pathlib import Path

import pytest

from npu_assets.base.errors import BuildError
from npu_assets.config.load import load_config
from npu_assets.flow.pinned import require_unchanged
from npu_assets.flow.pins import Pinboard

FOLDER, WORK = Path("models/mine"), Path("work")


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in (FOLDER, Path("models/other"), WORK):
        folder.mkdir(parents=True)
        (folder / "a.bin").write_text(folder.name)
    pinned = Pinboard(load_config(), recording=False).hash(FOLDER, sought=["*.bin"])
    pinned.save()
    time.sleep(0.02)  # more than a tick of the file system's clock
    return [pinned.record]


def rewrite_and_restore():
    for text in ("else", "mine"):
        (FOLDER / "a.bin").write_text(text)


def swap_folders_and_back():
    for old, new in (("mine", "away"), ("other", "mine"), ("mine", "other"), ("away", "mine")):
        FOLDER.with_name(old).rename(FOLDER.with_name(new))


def overwrite():
    (FOLDER / "a.bin").write_text("else")


LASTING = [overwrite, (FOLDER / "a.bin").unlink, (FOLDER / "b.bin").touch]


@pytest.mark.parametrize("change", LASTING)
def test_a_change_before_the_step_stops_it_from_starting(saved, change):
    change()
    with pytest.raises(BuildError, match="changed while the build"), require_unchanged(saved, WORK):
        pytest.fail("the step ran")


@pytest.mark.parametrize("change", [*LASTING, rewrite_and_restore, swap_folders_and_back])
def test_a_change_during_the_step_takes_its_work_away(saved, change):
    with pytest.raises(BuildError, match="changed while the build"), require_unchanged(saved, WORK):
        change()
        raise ValueError("what the step made of it")
    assert not WORK.exists()


def test_other_files_may_come_and_go(saved):
    with require_unchanged(saved, WORK):
        (FOLDER / "notes.txt").touch()
        (FOLDER.parent / "new").mkdir()
        (WORK / "done").touch()
    assert (WORK / "done").exists()


@pytest.mark.parametrize(("change", "resumes"), [(list, True), (rewrite_and_restore, False)])
def test_a_killed_step_resumes_only_if_its_inputs_were_left_alone(saved, change, resumes):
    with pytest.raises(KeyboardInterrupt), require_unchanged(saved, WORK):
        (WORK / "layer").touch()
        raise KeyboardInterrupt
    change()
    with require_unchanged(saved, WORK):
        assert (WORK / "layer").exists() == resumes
