"""Publishing removes only what it can prove that it wrote."""

import io
import os
import shutil
import tarfile
from pathlib import Path

import pytest

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.seal import hash_files, write_seal
from npu_assets.bundle.archive import read_archive, write_archive
from npu_assets.bundle.publish import publish
from npu_assets.bundle.results import write_unbuilt

TWIN = Path("twins/a")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stage(content):
    files.remove(staged := Path("build/staged"))
    for name, text in content.items():
        (staged / name).parent.mkdir(parents=True, exist_ok=True)
        (staged / name).write_text(text)
    write_seal(staged, hash_files(staged))
    return staged


def put(target=TWIN, **content):
    publish(source=stage(content), target=target, output=Path("build/receipt"))


def texts(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in files.members(Path(folder))}


def test_our_own_files_are_replaced_and_dropped():
    put(a="1", b="1")
    put(a="2")
    assert texts("twins") == {"a/a": "2"}


def test_additions_edits_links_and_empty_folders_move_aside_and_never_collide():
    Path("data").mkdir()
    Path("data/kept").write_text("mine")
    for round in "123":
        put(a="ours")
        (TWIN / "a").write_text(f"edit {round}")
        (TWIN / "notes").mkdir()
        (TWIN / "notes/.hidden").write_text(round)
        (TWIN / "empty").mkdir()
        (TWIN / "link").symlink_to("../../data")
        (TWIN / "broken").symlink_to("nowhere")
    put(a="ours")
    assert os.listdir(TWIN) == ["a"]  # noqa: PTH208
    for round, refuge in zip("123", ("a~added", "a~added2", "a~added3"), strict=True):
        refuge = Path("twins", refuge)
        assert texts(refuge) == {"a": f"edit {round}", "notes/.hidden": round}
        assert (refuge / "link/kept").read_text() == "mine"
        assert (refuge / "empty").is_dir() and (refuge / "broken").is_symlink()


def test_with_no_record_only_equal_bytes_are_ours():
    put(a="1", b="1")
    shutil.rmtree("build")
    put(a="1", b="2")
    assert texts("twins") == {"a/a": "1", "a/b": "2", "a~added/b": "1"}


def test_a_file_or_link_in_the_targets_place_is_kept():
    Path("twins").mkdir()
    Path("data").mkdir()
    Path("data/a").write_text("1")
    TWIN.write_text("mine")
    put(a="1")
    files.remove(TWIN)
    TWIN.symlink_to("../data")
    put(a="1")
    assert Path("twins/a~added").read_text() == "mine"
    assert Path("twins/a~added2").is_symlink() and texts("data") == {"a": "1"}


def test_an_edited_report_outlives_a_failed_build():
    write_unbuilt(report := Path("reports/a/validation.json"), "first")
    write_unbuilt(report, "second")
    assert os.listdir(report.parent) == [report.name]  # noqa: PTH208
    report.write_text("my remarks")
    write_unbuilt(report, "third")
    assert Path(f"{report}~added").read_text() == "my remarks"


@pytest.mark.parametrize("damage", [lambda path: path.write_text("3"), Path.unlink])
def test_bytes_that_changed_after_they_were_made_go_nowhere(damage):
    put(a="1")
    damage((staged := stage({"a": "2", "b": "2"})) / "a")
    with pytest.raises(BuildError, match="has changed since it was made"):
        publish(source=staged, target=TWIN, output=Path("build/receipt"))
    with pytest.raises(BuildError, match="has changed since it was made"):
        write_archive(bundle=staged, name="a", output=Path("a.tar"))
    assert texts("twins") == {"a/a": "1"}


@pytest.mark.parametrize(
    ("names", "words"), [(["a/x", "b/x"], "several top folders: a, b"), (["a/x", "a/x"], "twice")]
)
def test_an_archive_cannot_hide_one_file_behind_another(names, words):
    with tarfile.open("two.tar", "w") as archive:
        for name in names:
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    with pytest.raises(BuildError, match=words):
        read_archive(Path("two.tar"), Path("out"))
