import json

import pytest

from npu_assets.base.errors import BuildError
from npu_assets.base.resources import ROOT
from npu_assets.text.tasks import MOST_TASKS, read_tasks

GOOD = {"prompt": "Où?", "contains": "ici"}


def read(tmp_path, *lines, encoding="utf-8", end="\n"):
    text = end.join(x if isinstance(x, str) else json.dumps(x, ensure_ascii=False) for x in lines)
    (tmp_path / "t.jsonl").write_bytes(text.encode(encoding))
    return list(read_tasks(tmp_path / "t.jsonl").values())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_alike(tmp_path, encoding):
    saved = read(tmp_path, GOOD, "", GOOD | {"id": 7}, "", encoding=encoding, end="\r\n")
    assert saved == read(tmp_path, GOOD, GOOD)


@pytest.mark.parametrize(
    ("choices", "answer", "meant"),
    [
        (["a", "b"], "b", "b"),
        (["a", "b"], 0, "a"),
        ([3, 1, 2], 1, "1"),
        (["12", "13"], 13, "13"),
        ([10, 20], 1, "20"),
    ],
)
def test_an_answer_is_a_choice_or_its_place(tmp_path, choices, answer, meant):
    [task] = read(tmp_path, {"prompt": "?", "choices": choices, "answer": answer})
    assert task.answer == meant


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("{'prompt': 1}", "not JSON"),
        ("[1]", "no object"),
        ({"prompt": "?", "expects": "a"}, "needs a way to judge"),
        (GOOD | {"choices": ["a", "b"], "answer": 0}, "no other way"),
        ({"prompt": "?", "contain": "a"}, 'Write "contains"'),
        (GOOD | {"RegExp": "a"}, 'Write "regex"'),
        (GOOD | {"json-schema": {}}, 'Write "json_schema"'),
        (GOOD | {"schema": {}}, 'Write "json_schema"'),
        (GOOD | {"tool_calls": []}, 'Write "tool_call"'),
        (GOOD | {"regex": "("}, "no regular expression"),
        (GOOD | {"json_schema": {"type": "text"}}, "no JSON schema"),
        (GOOD | {"json_schema": {"name": "string", "age": "integer"}}, "any JSON fits"),
        (GOOD | {"response_format": {"type": "json_object"}}, 'Write "json_schema"'),
        (GOOD | {"json_schema": {"items": {"$ref": "other.json"}}}, "nothing is fetched"),
        (GOOD | {"tool_call": {"name": "f", "args": {}}}, "args"),
        (GOOD | {"tool_call": {"name": "f"}, "tools": [{"name": "g"}]}, "has no f"),
        (GOOD | {"constrained": True}, "needs just one of"),
        ({"contains": "a"}, 'either "prompt" or "messages"'),
        (GOOD | {"contains": " "}, "contains"),
        ({"prompt": "?", "choices": ["a", "b"], "answer": "B"}, "one of"),
        ({"prompt": "?", "choices": ["a", "b"], "answer": 2}, "place from 0"),
        ({"prompt": "?", "choices": ["1", "2"], "answer": 1}, "in quotes"),
        ({"messages": [{"role": "assistant", "content": "a"}], "equals": "a"}, "last message"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, words):
    with pytest.raises(BuildError, match=rf"t\.jsonl:3: line 3 .*{words}"):
        read(tmp_path, GOOD, "", line)


def test_a_table_of_a_data_set_reads_alike(tmp_path):
    padded = GOOD | {"answer": ["its own"], "max_tokens": None, "choices": None}
    assert read(tmp_path, padded, GOOD | {"max_tokens": 32.0}) == read(tmp_path, GOOD, GOOD)


def test_a_data_sets_own_keys_stay_allowed(tmp_path):
    own = dict.fromkeys(("id", "category", "context", "source", "tags", "comment", "content"), "x")
    assert read(tmp_path, GOOD | own) == read(tmp_path, GOOD)


def test_a_schema_copied_from_an_openai_request_judges_as_the_bare_one(tmp_path):
    bare = {"type": "object", "properties": {"schema": {}}, "required": ["schema"]}
    named = {"name": "reply", "strict": True, "schema": bare}
    forms = (
        bare,
        named,
        {"type": "json_schema", "json_schema": named},
        {"type": "json_schema", **named},
    )
    tasks = read(tmp_path, *({"prompt": "?", "json_schema": form} for form in forms))
    assert [task.judges for task in tasks] == [{"json_schema": bare}] * len(forms)


def test_a_schema_is_read_in_the_draft_that_it_names(tmp_path):
    pair = {"$schema": "http://json-schema.org/draft-07/schema#", "items": [{"type": "string"}]}
    assert read(tmp_path, GOOD | {"json_schema": pair})[0].json_schema == pair
    with pytest.raises(BuildError, match="nothing is fetched"):
        read(tmp_path, GOOD | {"json_schema": pair | {"items": [{"$ref": "other.json"}]}})
    with pytest.raises(BuildError, match="is no URL"):
        read(tmp_path, GOOD | {"json_schema": {"$schema": 7}})


def test_a_training_chat_that_ends_in_a_call_asks_for_that_call(tmp_path):
    call = {"type": "function", "function": {"name": "tide", "arguments": '{"day": 3}'}}
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": [call]}]
    [task] = read(tmp_path, {"messages": messages})
    assert task.judges == {"tool_call": {"name": "tide", "arguments": {"day": 3}}}


def test_no_tasks_and_too_many_are_refused(tmp_path):
    with pytest.raises(BuildError, match="has no tasks"):
        read(tmp_path, "", " ")
    with pytest.raises(BuildError, match=f"more than {MOST_TASKS}"):
        read(tmp_path, *[GOOD] * (MOST_TASKS + 1))


def test_the_example_has_every_form():
    tasks = read_tasks(ROOT / "config/examples/tasks.jsonl").values()
    assert set().union(*(task.model_fields_set for task in tasks)) == {
        *("prompt", "messages", "contains", "equals", "choices", "answer")
    }
