import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.commands import chat

WESTERN = "Le café “déjà vu” coûte 5 €.\nÜber größere Bäume.\n"
RUSSIAN, JAPANESE = "Сегодня хорошая погода.\n", "きょうはいい天気です。\n"


def read(tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    return files.read_text(tmp_path / "text", 1 << 20)


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("text", [WESTERN, RUSSIAN + JAPANESE, ""])
def test_text_reads_the_same_however_it_was_saved(tmp_path, mark, encoding, newline, text):
    assert read(tmp_path, (mark + text.replace("\n", newline)).encode(encoding)) == text


@pytest.mark.parametrize(
    "mention", ["open(name, encoding='cp1252')", "# coding: utf-16", '<meta charset="latin-1">']
)
def test_what_utf_8_says_of_encodings_changes_nothing(tmp_path, mention):
    text = f"{mention}\n" + "A plain line of text.\n" * 5000 + WESTERN
    assert read(tmp_path, text.encode()) == text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (f"one\ntwo\n{WESTERN}".encode("cp1252"), "not valid UTF-8 at line 3"),
        (RUSSIAN.encode("cp1251"), "another encoding"),
        (JAPANESE.encode("shift_jis"), "another encoding"),
        ("Děkuji, máme čas a řeku.".encode("cp1250"), "another encoding"),
        ("Plain words, and then é".encode()[:-1], "cut short"),
        (WESTERN.encode("utf-16")[:-1], "not valid UTF-16-LE"),
        ("Plain words".encode("utf-16-le"), "no byte-order mark"),
        (WESTERN.encode("utf-32"), "UTF-32"),
        (f"{WESTERN}\0".encode(), "NUL"),
    ],
)
def test_an_encoding_that_would_be_a_guess_is_refused(tmp_path, data, cause):
    with pytest.raises(BuildError, match=f"{cause}.* Save it as UTF-8"):
        read(tmp_path, data)


@given(st.text(st.characters(exclude_categories=["Cs", "Cc"]), max_size=60))
def test_a_config_in_utf_8_is_taken_for_nothing_else(tmp_path_factory, text):
    text = f"models:\n  net:\n    source: onnx\n    path: {text}\n    chip: x-elite\n"
    assert read(tmp_path_factory.getbasetemp(), text.encode()) == text


def test_a_checkpoints_config_may_come_from_a_windows_editor(tmp_path):
    content = {"_name_or_path": "C:/Users/José/model", "model_type": "llama"}
    (tmp_path / "config.json").write_bytes(json.dumps(content, ensure_ascii=False).encode("utf-16"))
    assert files.read_json(tmp_path / "config.json") == content


def test_json_keeps_a_name_that_is_not_utf_8(tmp_path):
    files.write_json(tmp_path / "a.json", {"path": "f\udcf6lder/é"})
    assert files.read_json(tmp_path / "a.json") == {"path": "f\udcf6lder/é"}


def test_prompts_piped_to_chat_are_never_garbled(tmp_path):
    def piped(encoding):
        (tmp_path / "prompts").write_text(WESTERN, encoding)
        return list(chat._read_prompts(os.open(tmp_path / "prompts", os.O_RDONLY)))

    assert piped("utf-8") == piped("utf-8-sig") == WESTERN.splitlines()
    with pytest.raises(BuildError, match="Save them as UTF-8"):
        piped("cp1252")
