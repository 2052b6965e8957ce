"""Finding binaries in folders and zips."""

import io
import os
import random
import re
import stat
import zipfile
from pathlib import Path, PurePosixPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.hub import delivery
from npu_assets.hub.collect import collect, model_files
from support.projects import Project

pytestmark = pytest.mark.usefixtures("here")
HEADER = bytes.fromhex("0000000200000003")
ONE, TWO = HEADER + b"one", HEADER + b"two"
OWN = dict.fromkeys(delivery.ESSENTIAL, b"{}")
CLUTTER = {
    "__MACOSX/._part1_of_2.bin": b"resource fork",
    ".cache/part1_of_2.bin": HEADER,
    "pytorch_model.bin": b"PK\3\4 weights",
    "sample_prompt.txt": b"Hello",
}


def zipped(content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in content.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def as_zip(content):
    Path("given.zip").write_bytes(zipped(content))
    return Path("given.zip")


def as_folder(content):
    for name, data in content.items():
        Path("given", name).parent.mkdir(parents=True, exist_ok=True)
        Path("given", name).write_bytes(data)
    return Path("given")


def collected(source):
    files.remove(Path("out"))
    collect(source=source, member="", output=Path("out"))
    return {path.stem: path.read_bytes() for path in sorted(Path("out").iterdir())}


@pytest.mark.parametrize("pack", [as_folder, as_zip])
@pytest.mark.parametrize(
    "scheme",
    [
        "llama_v3_2_3b_chat_quantized_part_{}_of_2.bin",
        "model-geniex_qairt-w4a16-qualcomm_snapdragon_x_elite-1/part{}_of_2.bin",
        "phi/weight_sharing_model_ar128_ar1_cl512_cl1024_cl4096_{}_of_2.serialized.bin",
        "part {}/$(my) mod\N{LATIN SMALL LETTER E WITH GRAVE}le.BIN",
    ],
)
def test_binaries_are_found_under_any_names_among_clutter(pack, scheme):
    intermediate = {f"{Path(scheme.format(1)).parent}/prompt/prompt_1_of_2.bin": HEADER}
    content = {scheme.format(1): ONE, scheme.format(2): TWO, **CLUTTER, **intermediate}
    assert list(collected(pack(content)).values()) == [ONE, TWO]


@given(st.lists(st.text("aA./ $é-_", min_size=1, max_size=4) | st.just("manifest"), unique=True))
def test_every_binary_gets_a_safe_name_of_its_own(stems):
    names = [PurePosixPath(f"x/{stem.replace('/', '|')}.bin") for stem in [*stems, "z"]]
    items = [delivery.Item(name, 8, as_folder({"b": HEADER}) / "b") for name in names]
    items = [item for item in items if not item.name.name.startswith(".")]
    found = delivery.Delivery("given", items, None).find_binaries()
    assert len({stem.lower() for stem in found} - {"manifest"}) == len(items)
    assert all(re.fullmatch("[A-Za-z0-9_][A-Za-z0-9_.+-]*", stem) for stem in found)


def test_the_users_files_are_copied_and_never_linked():
    collected(given := as_folder({"a.bin": ONE}))
    assert (given / "a.bin").stat().st_nlink == 1


def test_a_damaged_part_is_kept_so_that_inspect_names_it():
    assert collected(as_folder({"part1_of_2.bin": b"", "b.bin": TWO}))["part1_of_2"] == b""


@pytest.mark.parametrize("name", ["../up.bin", "/root.bin", "a\\..\\..\\up.bin"])
def test_a_zip_that_points_outside_is_refused(name):
    with pytest.raises(BuildError, match="points outside"):
        collected(as_zip({"a.bin": ONE, name: TWO}))


def test_links_in_a_zip_and_pipes_in_a_folder_are_passed_over():
    link = zipfile.ZipInfo("part2_of_2.bin")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    assert collected(as_zip({"a.bin": ONE, link: "a.bin"})) == {"a": ONE}
    os.mkfifo(as_folder({"a.bin": ONE}) / "pipe.bin")
    assert collected(Path("given")) == {"a": ONE}


@pytest.mark.parametrize(("limit", "value"), [("MAX_BYTES", 1000), ("MAX_MEMBERS", 1)])
def test_an_archive_past_a_limit_is_refused_before_unpacking(monkeypatch, limit, value):
    monkeypatch.setattr(delivery, limit, value)
    with pytest.raises(BuildError, match="over the limits"):
        collected(as_zip({"a.bin": ONE + bytes(1000), "b.bin": TWO}))
    assert not Path("out").exists()


def test_a_damaged_zip_gives_a_message_or_the_right_bytes():
    whole, chance, refused = zipped({"a.bin": ONE * 20}), random.Random(0), 0
    for _ in range(500):
        content = bytearray(whole[: chance.choice([None, None, chance.randrange(1, len(whole))])])
        content[chance.randrange(len(content))] = chance.randrange(256)
        Path("given.zip").write_bytes(content)
        try:
            assert list(collected(Path("given.zip")).values()) == [ONE * 20]
        except BuildError as error:
            assert "given.zip" in str(error)
            refused += 1
    assert refused > 200


def test_a_folder_with_only_a_zip_points_to_it():
    with pytest.raises(BuildError, match=r"no QNN context binary.*Name export.zip itself"):
        collected(as_folder({"export.zip": zipped({"a.bin": ONE}), **CLUTTER}))


def test_the_model_files_nearest_to_the_binaries_are_taken():
    genie = b'{"dialog": {"context": {"eos-token": [4, 5]}}}'
    near = {"x/a.bin": ONE, "x/config.json": b"near", "x/genie_config.json": genie}
    source = as_zip({**OWN, **near, "y/config.json": b"far", "LICENSE": b"terms"})
    model_files(source=source, member="", output=Path("out"))
    assert {path.name for path in Path("out").iterdir()} == {
        *OWN,
        "LICENSE",
        "generation_config.json",
    }
    assert Path("out/config.json").read_bytes() == b"near"
    assert files.read_json(Path("out/generation_config.json")) == {"eos_token_id": [4, 5]}


def test_a_delivered_template_for_tools_keeps_its_folder():
    name = "additional_chat_templates/tool_use.jinja"
    source = as_zip({**OWN, "x/a.bin": ONE, f"x/{name}": b"tools"})
    model_files(source=source, member="", output=Path("out"))
    assert Path("out", name).read_bytes() == b"tools"


def planned(ask=Project.plan, **settings):
    project = Project(Path.cwd())
    project.configure({"m": {"source": "binaries", "path": "given", "chip": "x-elite", **settings}})
    return ask(project, "assets/m")


def test_a_checkpoint_is_fetched_only_if_the_export_lacks_its_files():
    assert "path names given, which does not exist" in planned(Project.fail)
    as_folder({"a.bin": ONE, "tokenizer.json": b"{}"})
    assert "no config.json, tokenizer_config.json. Set `checkpoint`" in planned(Project.fail)
    assert "fetch" in planned(checkpoint="owner/gated")
    as_folder(OWN)
    assert "fetch" not in planned(checkpoint="owner/gated")


def test_only_what_is_used_makes_a_build_stale():
    as_folder({"a.bin": ONE, **OWN})
    first = planned()
    as_folder(CLUTTER)
    assert planned() == first
    as_folder({"tokenizer.json": b"{ }"})
    second = planned()
    assert second["collect"] == first["collect"] and second["assemble"] != first["assemble"]
    as_folder({"a.bin": TWO})
    assert planned()["collect"] != first["collect"]
