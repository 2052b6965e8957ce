import json
import shutil
import tarfile

from npu_assets.cli import main


def diff(capsys, a, b):
    status = main(["diff", str(a), str(b)])
    return status, "".join(capsys.readouterr())


def test_an_archive_equals_its_bundle(built, capsys):
    assert diff(capsys, built / "dist/toy.tar", built / "assets/toy") == (
        0,
        "The bundles are identical.\n",
    )


def test_the_setting_behind_a_difference_is_named(built, capsys):
    status, text = diff(capsys, built / "assets/toy", built / "assets/plain")
    assert status == 1
    assert "settings.weight_sharing: true -> false" in text
    assert f"part1_of_3.bin: only in {built / 'assets/toy'}" in text
    assert "tokenizer.json" not in text


def test_edits_are_found_by_content(built, tmp_path, capsys):
    edited = shutil.copytree(built / "assets/toy", tmp_path / "edited")
    config = json.loads((edited / "genai_config.json").read_text())
    config["model"]["vocab_size"] = 5
    (edited / "genai_config.json").write_text(json.dumps(config))
    content = bytearray((edited / "part2_of_3.bin").read_bytes())
    content[500] ^= 1
    (edited / "part2_of_3.bin").write_bytes(content)
    status, text = diff(capsys, built / "assets/toy", edited)
    assert status == 1
    assert "model.vocab_size: 384 -> 5" in text
    assert f"part2_of_3.bin: 1 of {len(content):,} bytes differ" in text
    assert f"{edited / 'part2_of_3.bin'} is not as its manifest says" in text


def test_an_archive_cannot_write_outside_its_folder(built, tmp_path, capsys):
    with tarfile.open(tmp_path / "bad.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("toy/../../escaped"))
    status, text = diff(capsys, tmp_path / "bad.tar", built / "assets/toy")
    assert status == 1 and "no whole release archive" in text


def test_twins_differ_by_their_files(built, capsys, tmp_path):
    twin = shutil.copytree(built / "twins/toy", tmp_path / "twin")
    assert diff(capsys, built / "twins/toy", twin) == (0, "The twins are identical.\n")
    config = json.loads((twin / "genai_config.json").read_text())
    config["model"]["context_length"] = 7
    (twin / "genai_config.json").write_text(json.dumps(config))
    status, text = diff(capsys, built / "twins/toy", twin)
    assert status == 1 and "model.context_length: 64 -> 7" in text
    assert "Name two of a kind" in diff(capsys, built / "assets/toy", twin)[1]
