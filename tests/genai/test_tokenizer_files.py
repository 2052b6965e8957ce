"""EOS merging, the pad id, and special_tokens_map.json."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_assets.base.errors import BuildError
from npu_assets.base.files import read_json, write_json
from npu_assets.genai import tokenizer_files
from npu_assets.genai.token_ids import read_token_ids
from support.toys import SPECIAL_TOKENS, write_tokenizer


@pytest.fixture
def write(tmp_path):
    """Write the tokenizer files of a toy whose JSON files are changed as given."""

    def run(**changes):
        write_tokenizer(tmp_path, 384)
        (tmp_path / "config.json").write_text('{"vocab_size": 384}')
        for stem, change in changes.items():
            path = tmp_path / f"{stem}.json"
            path.write_text(json.dumps((read_json(path) if path.exists() else {}) | change))
        tokenizer_files.write(checkpoint=tmp_path, output=tmp_path / "out")
        return read_token_ids(tmp_path / "out")

    return run


def test_the_eos_ids_of_every_file_are_merged(write):
    ids = write(
        config={"eos_token_id": 5},
        generation_config={"eos_token_id": [4, 1, 5]},
        special_tokens_map={"eos_token": {"content": "<|start|>"}},
    )
    assert ids.eos == [1, 2, 4, 5]


token_ids = st.integers(0, len(SPECIAL_TOKENS) - 1)
declared = st.none() | token_ids | st.lists(token_ids, max_size=6)


@settings(max_examples=20)
@given(declared, declared)
def test_no_eos_is_lost(tmp_path_factory, first, second):
    folder = tmp_path_factory.mktemp("checkpoint")
    write_tokenizer(folder, 384)
    write_json(folder / "config.json", {"vocab_size": 384, "eos_token_id": first})
    write_json(folder / "generation_config.json", {"eos_token_id": second})
    tokenizer_files.write(checkpoint=folder, output=folder / "out")
    ids = read_token_ids(folder / "out")
    given_ids = {i for value in (first, second) for i in np.ravel(value) if i is not None}
    assert sorted(ids.eos) == sorted({1} | given_ids)


def test_the_pad_is_the_checkpoints_own_or_else_its_eos(write, tmp_path):
    assert write(config={"pad_token_id": -1}).pad == 1
    shutil.rmtree(tmp_path / "out")
    assert write(tokenizer_config={"pad_token": "<|start|>"}).pad == 2


def test_a_missing_special_tokens_map_is_generated(write, tmp_path):
    write(tokenizer_config={"eos_token": {"content": "<|eos|>", "lstrip": False}})
    roles = {"bos_token": "<|bos|>", "eos_token": "<|eos|>", "unk_token": "<|bos|>"}
    assert read_json(tmp_path / "out/special_tokens_map.json") == roles


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"config": {"eos_token_id": 384}}, r"EOS ids are \[1, 384\]"),
        ({"tokenizer_config": {"eos_token": None}}, r"EOS ids are \[\]"),
        ({"config": {"eos_token_id": "two"}}, "damaged"),
        ({"config": {"bos_token_id": "x"}, "tokenizer_config": {"bos_token": None}}, "damaged"),
        ({"tokenizer": {"model": None}}, "damaged"),
        ({"tokenizer_config": {"chat_template": 7}}, "damaged"),
    ],
)
def test_damaged_files_are_named(write, changes, words):
    with pytest.raises(BuildError, match=words):
        write(**changes)


def test_llamas_own_files_give_its_three_ends(samples, tmp_path):
    """The samples lack tokenizer.json; its special tokens are listed in tokenizer_config.json."""
    for path in (samples / "hf-config/Llama-3.2-3B-Instruct").glob("*.json"):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    special = read_json(tmp_path / "tokenizer_config.json")["added_tokens_decoder"]
    added = [{"id": int(key), **token} for key, token in special.items()]
    model = {"type": "BPE", "vocab": {f"t{i}": i for i in range(128000)}, "merges": []}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": model, "added_tokens": added}))
    tokenizer_files.write(checkpoint=tmp_path, output=tmp_path / "out")
    ids = read_token_ids(tmp_path / "out")
    assert (ids.bos, sorted(ids.eos)) == (128000, [128001, 128008, 128009])
