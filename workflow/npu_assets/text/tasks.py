"""A user's .jsonl file of questions with their right answers."""

import difflib
import re
from pathlib import Path
from typing import Annotated, Any, Self

from jsonschema import SchemaError
from jsonschema.validators import validator_for
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from npu_assets.base.errors import BuildError
from npu_assets.text import constraints, data_forms
from npu_assets.text.examples import ChatMessage, describe_first_error, read_json_lines
from npu_runner.constraint import Constraint
from npu_runner.scoring.replies import JUDGES
from npu_runner.tool_calls import STRICT_JSON, list_functions

MOST_TASKS = 5000
_SPARE_TOKENS, _MOST_TOKENS = 8, 4096
_POSING_KEYS = {"prompt", "messages", "tools", "documents", "answer", "max_tokens"}
_FORMS = (
    'A line has "prompt" or "messages". It has "choices" with "answer", or any of "contains",'
    ' "equals", "regex", "json_schema" and "tool_call".'
)
_TEXT_TOKENS, _JSON_TOKENS = 32, 256
_JUDGING_KEYS = (*JUDGES, "choices", "constrained")
_OTHER_NAMES = {
    "schema": "json_schema",
    "response_format": "json_schema",
    "pattern": "regex",
    "function_call": "tool_call",
}
_NEAR = 0.8

Words = Annotated[str, Field(pattern=r"\S", coerce_numbers_to_str=True)]


def _resolve_answer(choices: list[Any], answer: Any) -> Any:
    """A whole number counts the choices from 0, unless it is one of them."""
    are_texts = all(isinstance(choice, str) for choice in choices)
    if type(answer) is not int or (not are_texts and answer in choices):
        return answer
    counted = choices[answer] if 0 <= answer < len(choices) else str(answer)
    if str(answer) in choices and counted != str(answer):
        raise ValueError(f'"answer" {answer} could be a choice or its place. Put it in quotes')
    return counted


def _refuse_near_miss(key: str) -> None:
    """A mistyped key would judge nothing, and its line would seem to pass."""
    folded = key.strip().casefold()
    close = difflib.get_close_matches(folded, _JUDGING_KEYS, n=1, cutoff=_NEAR)
    if meant := _OTHER_NAMES.get(folded) or next(iter(close), None):
        raise ValueError(f'"{key}" judges nothing. Write "{meant}", or give it another name')


def _require_own_references(resource: Any, resolver: Any) -> None:
    if isinstance(resource.contents, dict) and "$ref" in resource.contents:
        resolver.lookup(resource.contents["$ref"])
    for part in resource.subresources():
        _require_own_references(part, resolver.in_subresource(part))


class ExpectedCall(BaseModel):
    """This is the call that a reply must make. Without `arguments`, any will do."""

    model_config = ConfigDict(extra="forbid")

    name: Words
    arguments: dict[str, Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _take_openai_form(cls, call: Any) -> Any:
        if isinstance(call, dict) and isinstance(call.get("function"), dict):
            call = call["function"]
        if isinstance(call, dict) and isinstance(call.get("arguments"), str):
            call = {**call, "arguments": STRICT_JSON.decode(call["arguments"])}
        return call


class Task(BaseModel):
    """A task is one question, with what its reply must satisfy.

    Other keys, such as an id, are the user's own.
    """

    model_config = ConfigDict(frozen=True)

    prompt: Words | None = None
    messages: list[ChatMessage] | None = Field(default=None, min_length=1)
    audio: Words | None = None
    tools: list[dict[str, Any]] | None = None
    documents: Any = None
    contains: Words | None = None
    equals: Words | dict[str, Any] | list[Any] | None = None
    regex: str | None = Field(default=None, min_length=1)
    json_schema: dict[str, Any] | None = None
    tool_call: ExpectedCall | None = None
    constrained: bool = False
    choices: list[Words] | None = Field(default=None, min_length=2, max_length=64)
    answer: Words | None = None
    max_tokens: int = Field(default=_TEXT_TOKENS, ge=1, le=_MOST_TOKENS)

    @model_validator(mode="before")
    @classmethod
    def _answer_as_text(cls, line: Any) -> Any:
        if not isinstance(line, dict):
            raise ValueError("it is no object, {…}")
        given = {key: value for key, value in line.items() if value is not None and key != "answer"}
        for key in sorted(given.keys() - cls.model_fields.keys()):
            _refuse_near_miss(key)
        if given.keys() & {"json_schema", "tool_call"} or type(given.get("equals")) in (dict, list):
            given.setdefault("max_tokens", _JSON_TOKENS)
        if isinstance(given.get("choices"), list):
            given["answer"] = _resolve_answer(given["choices"], line.get("answer"))
        return given

    @field_validator("regex")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"it is no regular expression ({error})") from None
        return pattern

    @field_validator("json_schema")
    @classmethod
    def _is_whole_schema(cls, schema: dict[str, Any]) -> dict[str, Any]:
        schema = constraints.unwrap_schema(schema)
        if not isinstance(schema.get("$schema", ""), str):
            raise ValueError('its "$schema" is no URL')
        try:
            validator = validator_for(schema)
            validator.check_schema(schema)
            root = Resource.from_contents(schema, default_specification=DRAFT202012)
            _require_own_references(root, Registry[Any]().resolver_with_root(root))
        except SchemaError as error:
            raise ValueError(f"it is no JSON schema ({error.message})") from None
        except Unresolvable as error:
            raise ValueError(f"it does not hold {error.ref}, and nothing is fetched") from None
        if schema and not schema.keys() & validator.VALIDATORS.keys():
            raise ValueError('it has no keyword such as "type" or "properties", so any JSON fits')
        return schema

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        if (self.prompt is None) == (self.messages is None) and not self.audio:
            raise ValueError('it needs either "prompt" or "messages"')
        if not (self.judges or self.choices):
            raise ValueError("it needs a way to judge the reply")
        if self.judges and self.choices:
            raise ValueError('"choices" go with no other way to judge the reply')
        if self.constrained and len(self.judges.keys() - {"contains", "equals"}) != 1:
            raise ValueError('"constrained" needs just one of "regex", "json_schema", "tool_call"')
        if self.tool_call and self.constrained and not self.tools:
            raise ValueError('a constrained "tool_call" needs "tools"')
        if self.tool_call and self.tools and self.tool_call.name not in list_functions(self.tools):
            raise ValueError(f'"tools" has no {self.tool_call.name}, which "tool_call" names')
        if self.choices and self.answer not in self.choices:
            raise ValueError('"answer" must be one of "choices", or its place from 0')
        if self.messages and self.messages[-1].role == "assistant":
            raise ValueError("its last message is the reply, which the model is to give")
        return self

    @property
    def judges(self) -> dict[str, Any]:
        """The keys that judge a written reply, with their values."""
        judges = self.model_dump(include=set(JUDGES), exclude_defaults=True)
        return {key: judges[key] for key in JUDGES if key in judges}

    @property
    def identity(self) -> list[Any]:
        """All that makes the task what it is. A key that is not used adds nothing to that."""
        unused = {"regex", "json_schema", "tool_call", "constrained"} - self.model_fields_set
        return [self.model_dump(exclude={"prompt", "messages", "audio", *unused}), self.chat]

    def make_constraint(self) -> Constraint | None:
        """Return what a constrained task's reply is held to. It may call any of the tools."""
        if not self.constrained:
            return None
        if self.regex:
            return constraints.constrain_to_regex(self.regex)
        if self.json_schema is not None:
            return constraints.constrain_to_schema(self.json_schema)
        return constraints.constrain_to_schema(constraints.make_tool_call_schema(self.tools or []))

    @property
    def chat(self) -> list[dict[str, Any]]:
        """The question as a list of messages, also where it was given as a prompt."""
        said = self.messages or [ChatMessage(role="user", content=self.prompt)]
        return [message.model_dump() for message in said]


def _make_judge(reply: Any) -> dict[str, Any]:
    """Return the keys of a task that wants this reply."""
    if calls := reply.get("tool_calls"):
        if len(calls) > 1:
            raise ValueError('its last reply makes several calls. Name one as "tool_call"')
        return {"tool_call": calls[0]}
    wanted = ChatMessage.model_validate(reply).content or ""
    if not wanted.strip():
        raise ValueError("its last reply is empty, so nothing judges the model's")
    room = min(len(wanted.encode()) + _SPARE_TOKENS, _MOST_TOKENS)  # a token has a byte or more
    return {"equals": wanted, "max_tokens": room}


def _to_task_form(record: Any) -> Any:
    """Take a record of training data as a task. With no other judge, its last reply is wanted."""
    if not isinstance(record, dict):
        return record
    given = {key: value for key, value in record.items() if value is not None}
    has_judge = given.keys() & (Task.model_fields.keys() - _POSING_KEYS)
    is_plain = "system" not in given and not isinstance(given.get("prompt"), list)
    if has_judge and is_plain and given.keys() & {"prompt", "messages"}:
        return record
    messages = data_forms.read_chat(given)
    reply = messages.pop() if data_forms.is_finished(messages) else None
    if not messages or not (has_judge or reply):
        return record
    task = {key: given[key] for key in given.keys() - data_forms.FORM_KEYS}
    task |= {"messages": messages, "tools": data_forms.read_tools(given)}
    if has_judge:
        return task | {"answer": given.get("answer")}
    if "options" in task:  # the model would be asked for one of them without seeing any
        raise ValueError('"options" judges nothing. Write "choices", or give it another name')
    return _make_judge(reply) | task


def read_tasks(path: Path) -> dict[str, Task]:
    """Read a file's tasks, by their places as `file:line`."""
    tasks = {}
    for place, value in read_json_lines(path):
        try:
            tasks[place] = Task.model_validate(_to_task_form(value))
        except ValidationError as error:
            cause, line = describe_first_error(error), place.rpartition(":")[2]
            raise BuildError(f"{place}: line {line} is no task: {cause}. {_FORMS}") from error
        except ValueError as error:
            raise BuildError(f"{place}: {error}. {_FORMS}") from error
        if len(tasks) > MOST_TASKS:
            raise BuildError(f"{path} has more than {MOST_TASKS} tasks. Keep a sample of them.")
    if not tasks:
        raise BuildError(f"{path} has no tasks. {_FORMS}")
    return tasks
