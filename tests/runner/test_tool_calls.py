import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from npu_runner.scoring.replies import is_right_reply
from npu_runner.tool_calls import OPENERS, split_tool_calls

PROPERTIES = {"zip": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": PROPERTIES}}}]
ARGUMENTS = {"zip": "123", "days": 2}
CALL = json.dumps({"name": "f", "arguments": ARGUMENTS})
PARAMETERS = "".join(f"<parameter={key}>\n{v}\n</parameter>\n" for key, v in ARGUMENTS.items())
XML = f"<function=f>\n{PARAMETERS}</function>"


@pytest.mark.parametrize(
    ("reply", "text", "count"),
    [
        (
            f"Let me see.<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>",
            "Let me see.",
            2,
        ),
        (f"<tool_call>[{CALL}, {CALL}]</tool_call> Done.", "Done.", 2),
        (f"<tool_call>\n{XML}\n</tool_call>", "", 1),
        ('<|tool_call_start|>[f(zip="123", days=2)]<|tool_call_end|>', "", 1),
        (f"<|tool_call|>[{CALL}]<|/tool_call|>", "", 1),
        (f"[TOOL_CALLS] [{CALL}]", "", 1),
        (f"[TOOL_CALLS]f[ARGS]{json.dumps(ARGUMENTS)}", "", 1),
        (f"<|python_tag|>{CALL.replace('arguments', 'parameters')}", "", 1),
        (f" {CALL}; {CALL}\n", "", 2),
    ],
)
def test_each_familys_form_is_read(reply, text, count):
    assert split_tool_calls(reply, TOOLS) == (text, [("f", ARGUMENTS)] * count)


@pytest.mark.parametrize(
    "reply",
    [
        '{"name": "Ada", "born": 1815}',
        f"{CALL} is how one would call it",
        f"<tool_call>{CALL[:-1]}",
        '<tool_call>{"name": "f", "arguments": {"days": NaN}}',
        "<|tool_call_start|>[f(days=print(1))]",
        "<tool_call>" + "[" * 99999,
    ],
    ids=lambda reply: reply[:30],
)
def test_what_is_no_call_stays_text(reply):
    assert split_tool_calls(reply, TOOLS) == (reply, [])


@given(st.lists(st.sampled_from([*OPENERS, "</tool_call>", '"', "}", "\\", "é"])).map("".join))
def test_an_argument_may_hold_any_marker(text):
    reply = f"<tool_call>{json.dumps({'name': 'f', 'arguments': {'zip': text}})}</tool_call>"
    assert split_tool_calls(reply, TOOLS) == ("", [("f", {"zip": text})])


@pytest.mark.parametrize(
    ("case", "right", "wrong"),
    [
        ({"regex": r"^\d+$"}, " 42\n", "42 kg"),
        ({"equals": {"a": 1, "b": [True]}}, '{"b": [true], "a": 1.0}', '{"a": 1, "b": [1]}'),
        ({"json_schema": {"required": ["a"], "type": "object"}}, ' {"a": 1}', '{"b": 1}'),
        ({"equals": [2**60]}, f"[{2**60}]", f"[{2**60 + 1}]"),
        ({"json_schema": {}}, "[]", "```json\n[]\n```"),
        ({"json_schema": {"type": "number"}}, "1e3", "NaN"),
        ({"tool_call": {"name": "f"}}, CALL, f"{CALL} {CALL}"),
        ({"tool_call": {"name": "f", "arguments": ARGUMENTS}}, CALL, CALL.replace("2}", "3}")),
        ({"contains": "yes", "regex": "!$"}, "Yes!", "Yes."),
    ],
)
def test_a_reply_must_satisfy_every_judging_key(case, right, wrong):
    assert is_right_reply(case, right) and not is_right_reply(case, wrong)
