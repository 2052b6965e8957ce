"""Chats and texts in .jsonl files, for calibration and evaluation."""

import json

import pytest

from npu_assets.base.errors import BuildError
from npu_assets.base.files import read_json
from npu_assets.base.resources import PACKAGE
from npu_assets.runtimes.genai.tokenizer import GenaiTokenizer
from npu_assets.text.calibration_tokens import write_tokens
from npu_assets.text.examples import read_examples
from support.projects import TOY
from support.tokenizers import write_bundle_tokenizer
from support.toys import write_toy

SYSTEM = {"role": "system", "content": "You keep the harbour's tide tables, and answer briefly."}


def chats(numbers):
    for n in numbers:
        asked = {"role": "user", "content": f"How high is the tide at {n} o'clock?"}
        told = {"role": "assistant", "content": f"At {n} it stands at {n * 37 % 101} units."}
        yield json.dumps({"messages": [SYSTEM, asked, told]})


def test_calibration_sees_the_template_and_no_json_however_the_file_was_saved(tmp_path):
    write_bundle_tokenizer(checkpoint=write_toy(tmp_path), output=tmp_path / "t")
    lines, found = [*chats(range(5)), json.dumps({"text": "Plain words."})], []
    clean, windows = "\n".join(lines).encode(), "\r\n\r\n".join(lines).encode("utf-8-sig")
    for name, data in {
        "a.jsonl": clean,
        "b.JSONL": windows,
        "c.ndjson": clean,
        "d.json": clean,
    }.items():
        (text := tmp_path / name).write_bytes(data)
        given = {"text": text, "chats": PACKAGE / "quantize/texts/calibration_chats.json"}
        write_tokens(
            tokenizer=tmp_path / "t", **given, length=512, total=1536, output=tmp_path / "o"
        )
        found.append(read_json(tmp_path / "o")["sequences"])
    assert all(other == found[0] for other in found)
    tokens = [token for sequence in found[0] for token in sequence]
    said = GenaiTokenizer(tmp_path / "t").decode(tokens)
    assert tokens.count(2) == 15 and "Plain words." in said and "messages" not in said


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"text": "cut', "line 3 is not JSON"),
        ('{"prompt": "a"}', "neither messages nor text"),
        ('{"messages": [{"content": "a"}]}', "messages.0.role: Field required"),
        ("[1]", "Input should be"),
        ('{"messages": [{"role": "user", "text": "a"}]}', 'has no "content"'),
        ('{"messages": [{"role": "user", "content": [{"image": "a"}]}]}', "each part must be"),
        (r'{"text": "\ud83d"}', "half of a character"),
    ],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, line, words):
    (tmp_path / "a.jsonl").write_text(f'{{"text": "a"}}\n\n{line}\n')
    with pytest.raises(BuildError, match=rf"a\.jsonl:3: .*{words}"):
        read_examples(tmp_path / "a.jsonl")


def test_content_in_parts_is_its_text_and_a_tool_call_needs_none(tmp_path):
    parts = [{"type": "text", "text": "High "}, {"type": "text", "text": "tide?"}]
    said = [{"role": "user", "content": parts}, {"role": "assistant", "tool_calls": []}]
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": said}))
    assert read_examples(tmp_path / "a.jsonl")[0].as_text("", {}) == "High tide?\n"


@pytest.mark.parametrize(("numbers", "status"), [(range(50, 60), "passed"), (range(10), "failed")])
def test_chats_that_share_only_a_system_prompt_are_held_out(project, numbers, status):
    write_toy(project / "toy", num_hidden_layers=1)
    (project / "fit.jsonl").write_text("\n".join(chats(range(10))))
    (project / "judge.jsonl").write_text("\n".join(chats(numbers)))
    checks = {"text": "judge.jsonl", "depth": "brief"}
    project.configure({"m": TOY | {"calibration": "fit.jsonl", "validation": checks}})
    project.build("assets/m", "--until", "check_twin")
    found = read_json(next(project.folder.glob("build/check_twin/*.json")))["checks"]
    assert [check["status"] for check in found[:2]] == [status, "passed"]
