"""Data as fine-tuning tools save it, read as examples and as tasks."""

import json

import pytest

from npu_assets.base.errors import BuildError
from npu_assets.text.examples import read_examples
from npu_assets.text.tasks import read_tasks

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Translate:\nmarée"},
    {"role": "assistant", "content": "tide"},
]
SYSTEM, ASKED = {"system": "Be brief."}, "Translate:\nmarée"
SHAREGPT = [{"from": "human", "value": ASKED}, {"from": "gpt", "value": "tide"}]
FORMS = {
    "openai": {"messages": CHAT},
    "a table's column": {"messages": json.dumps(CHAT)},
    "sharegpt": SYSTEM | {"conversations": SHAREGPT, "tools": ""},
    "alpaca": SYSTEM | {"instruction": "Translate:", "input": "marée", "output": "tide"},
    "alpaca without input": SYSTEM | {"instruction": ASKED, "input": "", "output": "tide"},
    "dolly": SYSTEM | {"instruction": "Translate:", "context": "marée", "response": "tide"},
    "completion": SYSTEM | {"prompt": ASKED, "completion": "tide"},
    "trl": {"prompt": CHAT[:2], "completion": CHAT[2:]},
    "preference": {"prompt": ASKED, "chosen": CHAT, "rejected": CHAT[:2]},
    "question": SYSTEM | {"question": ASKED, "answer": "tide", "id": 7},
    "orca": {"system_prompt": "Be brief.", "question": ASKED, "response": "tide"},
    "pandas": SYSTEM | {"instruction": ASKED, "input": float("nan"), "output": "tide"},
    "a table's nulls": {"messages": [each | {"tool_calls": None, "name": None} for each in CHAT]},
    "sharegpt's roles": {"messages": [*CHAT[:2], {"role": "gpt", "content": "tide"}]},
}
LAYOUTS = {
    "lines": lambda rows: "\n".join(map(json.dumps, rows)),
    "array": json.dumps,
    "pretty array": lambda rows: json.dumps(rows, indent=2).replace("\n", "\r\n"),
    "pretty objects": lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows),
    "under a key": lambda rows: json.dumps({"version": 1, "data": rows}, indent=1),
}


def save(folder, text):
    (folder / "train.json").write_text(text, newline="")
    return folder / "train.json"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_form_gives_the_same_chat_and_the_same_task(layout, tmp_path):
    path = save(tmp_path, LAYOUTS[layout](list(FORMS.values())))
    assert [example.content.messages for example in read_examples(path)] == [CHAT] * len(FORMS)
    tasks = [(task.chat, task.equals) for task in read_tasks(path).values()]
    assert tasks == [(CHAT[:2], "tide")] * len(FORMS)


def test_history_calls_and_tools_of_llama_factory(tmp_path):
    function, call = {"name": "tide", "parameters": {}}, {"name": "tide", "arguments": {"at": 6}}
    turns = [("human", "Tide?"), ("function_call", json.dumps(call)), ("observation", "4.2")]
    rows = [
        {"instruction": "And now?", "output": "Low.", "history": [["Tide?", "High."]]},
        {"conversations": [{"from": who, "value": said} for who, said in turns]},
    ]
    rows[1]["tools"] = json.dumps([function])
    earlier, calling = (each.content for each in read_examples(save(tmp_path, json.dumps(rows))))
    assert [m["content"] for m in earlier.messages] == ["Tide?", "High.", "And now?", "Low."]
    assert [m["role"] for m in calling.messages] == ["user", "assistant", "tool"]
    assert calling.messages[1]["tool_calls"] == [{"type": "function", "function": call}]
    assert calling.tools == [{"type": "function", "function": function}]


def test_a_call_as_openai_saves_it_reaches_the_template_with_an_object(tmp_path):
    def make_chat(content, arguments):
        call = {"id": "1", "function": {"name": "tide", "arguments": arguments}}
        return [*CHAT[:2], {"role": "assistant", "content": content, "tool_calls": [call]}]

    path = save(tmp_path, json.dumps({"messages": make_chat(None, '{"at": 6}')}))
    assert read_examples(path)[0].content.messages == make_chat("", {"at": 6})


def test_an_empty_output_is_a_chat_to_calibrate_on(tmp_path):
    [example] = read_examples(save(tmp_path, json.dumps(FORMS["alpaca"] | {"output": ""})))
    assert example.content.messages == [*CHAT[:2], {"role": "assistant", "content": ""}]


@pytest.mark.parametrize(
    "question",
    [SYSTEM | {"prompt": ASKED}, {"prompt": CHAT[:2]}, {"messages": [CHAT[0], SHAREGPT[0]]}],
)
def test_a_judge_leaves_the_question_as_it_is(question, tmp_path):
    [task] = read_tasks(save(tmp_path, json.dumps(question | {"contains": "ti"}))).values()
    assert task.chat == CHAT[:2]


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"prompt": "?", "output": ""}, "last reply is empty"),
        ({"question": "?", "answer": ["a", "b"]}, '"answer" must be a text'),
        ({"question": "?", "options": ["a", "b"], "answer": "B"}, 'Write "choices"'),
        ({"messages": [CHAT[1], CHAT[2] | {"tool_calls": 5}]}, '"tool_calls" must be a list'),
        ({"messages": [CHAT[1], CHAT[2] | {"tool_calls": [{}, {}]}]}, "several calls"),
    ],
)
def test_a_record_that_gives_no_judge_says_why(record, words, tmp_path):
    with pytest.raises(BuildError, match=words):
        read_tasks(save(tmp_path, json.dumps(record)))


def test_a_task_keeps_its_own_judge(tmp_path):
    rows = [
        FORMS["alpaca"] | {"contains": "ti"},
        {"question": "?", "choices": ["a", "b"], "answer": 1},
    ]
    judged, chosen = read_tasks(save(tmp_path, json.dumps(rows))).values()
    assert (judged.chat, judged.contains, judged.equals) == (CHAT[:2], "ti", None)
    assert (len(chosen.chat), chosen.answer) == (1, "b")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[\n {"text": "a"},\n {"title": "b"}\n]', r"json:3: the line has neither"),
        ('[{"text": "a"}, {"title": "b"}]', r"json\[1\]:1: the line has neither"),
        ('[\n {"text": "a"}\n {"text": "b"}\n]', r"json:1: line 1 is not JSON .* in line 3"),
        ("[" * 100_000 + "]" * 100_000, "nested too deeply"),
        ('{"prompt": "a", "output": "b", "history": ["c"]}', '"history" must list pairs'),
    ],
    ids=range(5),
)
def test_a_fault_is_placed_and_valid_json_is_never_called_invalid(text, words, tmp_path):
    with pytest.raises(BuildError, match=words) as caught:
        read_examples(save(tmp_path, text))
    assert ("not JSON" in str(caught.value)) == ("not JSON" in words)
