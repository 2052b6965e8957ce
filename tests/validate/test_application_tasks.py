"""Tasks and chats that ask for JSON and tool calls, with and without constrained decoding."""

import json
import re

import pytest

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.bundle.results import read_checks
from npu_assets.validate import tasks
from support.scripted_toy import CALL, CONTEXT, SENTENCE, TIDE

SCHEMA = {"type": "object", "properties": {"high": {"type": "boolean"}}, "required": ["high"]}
SCHEMA["additionalProperties"] = False
OTHER = {"type": "function", "function": {"name": "moon"}}


def score(scripted, folder, *lines):
    (folder / "t.jsonl").write_text("".join(json.dumps({"prompt": "?"} | x) + "\n" for x in lines))
    given = {"tokenizer": scripted / "tokenizer", "context_length": CONTEXT}
    tasks.pose(tasks=folder / "t.jsonl", **given, output=folder / "posed")
    floats = folder / "float"
    tasks.answer_in_float(
        posed=folder / "posed", checkpoint=scripted / "toy", **given, output=floats
    )
    tasks.check(tasks=floats, twin=scripted / "twin", max_task_drop=0, output=folder / "out")
    return read_checks(folder / "out")[0].metrics["cases"]


def test_every_key_of_a_line_is_honoured(scripted, tmp_path):
    rows = score(
        scripted,
        tmp_path,
        {"id": 1, "contains": "tide"},
        {"contains": "tide", "regex": "^[0-9]+$"},
        {"contains": "tide", "json_schema": {"type": "object"}},
        {"tools": [TIDE], "tool_call": {"name": "tide", "arguments": {"harbour": "Brest"}}},
        {"tools": [TIDE], "tool_call": {"name": "tide", "arguments": {"harbour": "Cork"}}},
    )
    for side in ("float_right", "quantized_right"):
        assert [row[side] for row in rows] == [True, False, False, True, False]
    assert rows[1]["expected"] == "tide and regex ^[0-9]+$"


def test_the_twin_and_the_float_model_are_held_to_the_same_constraint(scripted, tmp_path):
    held = {"constrained": True}
    *rows, free = score(
        scripted,
        tmp_path,
        held | {"regex": "^[0-9]{4}$"},
        held | {"json_schema": SCHEMA},
        held | {"tools": [OTHER], "tool_call": {"name": "moon"}},
        {"equals": "".join(SENTENCE)},
    )
    assert all(row["float_right"] and row["quantized_right"] for row in (*rows, free))
    assert re.fullmatch(r"\d{4}", rows[0]["float"]) and rows[1]["float"] == rows[1]["quantized"]
    with pytest.raises(BuildError, match=r"t\.jsonl:1: Decoding cannot be held to this regex"):
        score(scripted, tmp_path, held | {"regex": r"(a)\1"})


def test_a_constraint_may_hold_characters_that_take_several_tokens(scripted, tmp_path):
    held = {"constrained": True}
    go = {"name": "go", "parameters": {"$defs": {"city": {"const": "東京"}}, "required": ["to"]}}
    go["parameters"]["properties"] = {"to": {"$ref": "#/$defs/city"}}
    tools = [{"type": "function", "function": go}]
    rows = score(
        scripted,
        tmp_path,
        held | {"regex": "^東/京$"},
        held | {"regex": r"^\u6771\d$"},
        held | {"json_schema": {"enum": ["😀", "नमस्ते"]}},
        held | {"tools": tools, "tool_call": {"name": "go", "arguments": {"to": "東京"}}},
    )
    assert [(row["float_right"], row["quantized_right"]) for row in rows] == [(True, True)] * 4


def test_chat_takes_tools_and_a_schema(project, scripted):
    (project / "tools.json").write_text(json.dumps([TIDE]), "utf-8-sig")
    response_format = {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMA}}
    files.write_json(project / "schema.json", response_format)
    chat = "chat", scripted / "twin", "--prompt=When?", "--prompt=4.2"
    assert project.cli(*chat, "--tools=tools.json").splitlines() == [
        "".join(CALL),
        "".join(SENTENCE),
    ]
    replies = project.cli(*chat, "--schema=schema.json").splitlines()
    assert [list(json.loads(reply)) for reply in replies] == [["high"]] * 2
    assert "holds no list of tools" in project.cli(*chat, "--tools=schema.json", succeeds=False)
