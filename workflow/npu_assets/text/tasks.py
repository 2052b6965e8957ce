"""A user's .jsonl file of questions with their right answers."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from npu_assets.base.errors import BuildError
from npu_assets.text import data_forms
from npu_assets.text.examples import ChatMessage, describe_first_error, read_json_lines

MOST_TASKS = 5000
_SPARE_TOKENS, _MOST_TOKENS = 8, 4096
_POSING_KEYS = {"prompt", "messages", "tools", "documents", "answer", "max_tokens"}
_FORMS = (
    'A line has "prompt" or "messages", and one of "contains", "equals", or "choices" with'
    ' "answer".'
)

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


class Task(BaseModel):
    """A task is one question, with one way to judge the reply.

    Other keys, such as an id, are the user's own.
    """

    model_config = ConfigDict(frozen=True)

    prompt: Words | None = None
    messages: list[ChatMessage] | None = Field(default=None, min_length=1)
    audio: Words | None = None
    tools: list[dict[str, Any]] | None = None
    documents: Any = None
    contains: Words | None = None
    equals: Words | None = None
    choices: list[Words] | None = Field(default=None, min_length=2, max_length=64)
    answer: Words | None = None
    max_tokens: int = Field(default=32, ge=1, le=_MOST_TOKENS)

    @model_validator(mode="before")
    @classmethod
    def _answer_as_text(cls, line: Any) -> Any:
        if not isinstance(line, dict):
            raise ValueError("it is no object, {…}")
        given = {key: value for key, value in line.items() if value is not None and key != "answer"}
        if isinstance(given.get("choices"), list):
            given["answer"] = _resolve_answer(given["choices"], line.get("answer"))
        return given

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        if (self.prompt is None) == (self.messages is None) and not self.audio:
            raise ValueError('it needs either "prompt" or "messages"')
        if sum(way is not None for way in (self.contains, self.equals, self.choices)) != 1:
            raise ValueError("it needs exactly one way to judge the reply")
        if self.choices and self.answer not in self.choices:
            raise ValueError('"answer" must be one of "choices", or its place from 0')
        if self.messages and self.messages[-1].role == "assistant":
            raise ValueError("its last message is the reply, which the model is to give")
        return self

    @property
    def chat(self) -> list[dict[str, Any]]:
        """The question as a list of messages, also where it was given as a prompt."""
        said = self.messages or [ChatMessage(role="user", content=self.prompt)]
        return [message.model_dump() for message in said]


def _to_task_form(record: Any) -> Any:
    """Take a record of training data as a task. With no other judge, its last reply is wanted."""
    if not isinstance(record, dict):
        return record
    given = {key: value for key, value in record.items() if value is not None}
    has_judge = given.keys() & (Task.model_fields.keys() - _POSING_KEYS)
    if has_judge and given.keys() & {"prompt", "messages"}:
        return record
    messages = data_forms.read_chat(given)
    reply = messages.pop() if data_forms.is_finished(messages) else None
    if not messages or not (has_judge or reply):
        return record
    task = {key: given[key] for key in given.keys() - data_forms.FORM_KEYS}
    task |= {"messages": messages, "tools": data_forms.read_tools(given)}
    if has_judge:
        return task | {"answer": given.get("answer")}
    wanted = ChatMessage.model_validate(reply).content or ""
    room = min(len(wanted.encode()) + _SPARE_TOKENS, _MOST_TOKENS)  # a token has a byte or more
    return {"max_tokens": room, **task, "equals": wanted}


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
