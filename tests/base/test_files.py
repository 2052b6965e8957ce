import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from npu_assets.base import files
from npu_assets.base.errors import BuildError

WESTERN = "Le café “déjà vu” coûte 5 €.\nÜber größere Bäume.\n"
RUSSIAN, JAPANESE = "Сегодня хорошая погода.\n", "きょうはいい天気です。\n"


def read(tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    return files.read_text(tmp_path / "text", 1 << 20)


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    assert read(tmp_path, WESTERN.replace("\n", newline).encode(encoding)) == WESTERN


@pytest.mark.parametrize("text", [RUSSIAN, JAPANESE])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_other_scripts_are_read_from_unicode(tmp_path, text, encoding):
    assert read(tmp_path, text.encode(encoding)) == text


@pytest.mark.parametrize(
    "data",
    [
        RUSSIAN.encode("cp1251"),
        JAPANESE.encode("shift_jis"),
        f"{WESTERN}\0".encode(),
        f"{WESTERN} \0".encode(),
    ],
)
def test_an_encoding_that_would_be_a_guess_is_refused(tmp_path, data):
    with pytest.raises(BuildError, match="Save it as UTF-8"):
        read(tmp_path, data)


@pytest.mark.parametrize(
    "data",
    [
        "Příliš žluťoučký kůň úpěl ďábelské ódy.".encode("cp1250"),
        "Děkuji, máme čas a řeku.".encode("cp1250"),
        "Plain words, and then é".encode()[:-1],
        "今天天气很好。".encode("gbk"),
        JAPANESE.strip().encode()[:-1],
        WESTERN.strip(".\n").removesuffix("ume").encode()[:-1],
    ],
)
def test_a_guess_is_never_silent(tmp_path, capsys, data):
    try:
        read(tmp_path, data)
    except BuildError as error:
        assert "Save it as UTF-8" in str(error)
    else:
        assert "text is read as " in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("word", ["é", "Müller", "données/modèle", "señor", "“5 €”", "Åse", "ß"])
def test_a_config_with_few_accents_keeps_them(tmp_path, encoding, word):
    text = f"models:\n  net:\n    source: onnx\n    path: {word}/net.onnx\n    chip: x-elite\n"
    assert read(tmp_path, text.encode(encoding)) == text


@given(st.text(st.characters(exclude_categories=["Cs", "Cc"]), max_size=60))
def test_a_config_in_utf_8_is_taken_for_nothing_else(tmp_path_factory, text):
    text = f"models:\n  net:\n    source: onnx\n    path: {text}\n    chip: x-elite\n"
    assert read(tmp_path_factory.getbasetemp(), text.encode()) == text


def test_a_checkpoints_config_may_come_from_a_windows_editor(tmp_path):
    content = {"_name_or_path": "C:/Users/José/model", "model_type": "llama"}
    (tmp_path / "config.json").write_bytes(json.dumps(content, ensure_ascii=False).encode("cp1252"))
    assert files.read_json(tmp_path / "config.json") == content


def test_json_keeps_a_name_that_is_not_utf_8(tmp_path):
    files.write_json(tmp_path / "a.json", {"path": "f\udcf6lder/é"})
    assert files.read_json(tmp_path / "a.json") == {"path": "f\udcf6lder/é"}
