"""A calibration file may have chats with pictures and without."""

import json

import pytest

from npu_assets.base.files import read_json
from npu_assets.text import tokenizer_files
from npu_assets.text.calibration_tokens import write_tokens
from npu_assets.text.tokenizer import Tokenizer
from support.vision import write_vision_toy

LINES = [
    {"image": "a.png", "prompt": "Is it a zebra?"},
    {"messages": [{"role": "user", "content": "Quokka?"}, {"role": "assistant", "content": "Yak"}]},
    {"images": [], "messages": [{"role": "user", "content": [{"type": "text", "text": "Okapi"}]}]},
    {"prompt": "Axolotl", "image": None},
    {"text": "Narwhal"},
]


@pytest.mark.parametrize("copies", [1, 200])
def test_lines_without_a_picture_come_before_the_built_in_text(tmp_path, copies):
    folder, seen = tmp_path / "tokenizer", tmp_path / "seen.jsonl"
    tokenizer_files.write(checkpoint=write_vision_toy(tmp_path / "toy", "idefics3"), output=folder)
    seen.write_text("\n".join(map(json.dumps, LINES * copies)))
    (tmp_path / "text.txt").write_text("Walrus " * 500)
    (tmp_path / "chats.json").write_text("[]")
    write_tokens(
        tokenizer=folder,
        text=tmp_path / "text.txt",
        chats=tmp_path / "chats.json",
        length=128,
        total=512,
        output=tmp_path / "tokens.json",
        picture_calibration=seen,
    )
    sequences = read_json(tmp_path / "tokens.json")["sequences"]
    text = "".join(map(Tokenizer(folder).own.decode, sequences))
    for word in ("Quokka", "Yak", "Okapi", "Axolotl", "Narwhal"):
        assert word in text
    assert "zebra" not in text
    assert ("Walrus" in text) == (copies == 1)
