"""A JSON file of chats and texts, to calibrate or to evaluate on."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.text import data_forms
from npu_assets.text.chat_template import Conversation, render_conversation
from npu_assets.text.json_records import parse_records

MAX_TEXT_BYTES = 64 << 20
_FORMS = (
    'Give {"messages": [{"role": …, "content": …}, …]}, {"text": …}, "conversations", "instruction"'
    ' with "output", or "prompt" with "completion".'
)


class ChatMessage(BaseModel):
    """This is one message of a chat in a .jsonl file. Keys such as `tool_calls` are kept."""

    model_config = ConfigDict(extra="allow")

    role: str
    content: str | None = ""

    @model_validator(mode="before")
    @classmethod
    def _convert(cls, message: Any) -> Any:
        return data_forms.convert_message(message)

    @field_validator("content", mode="before")
    @classmethod
    def _parts_as_text(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        texts = [part.get("text") if isinstance(part, dict) else None for part in content]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError('each part must be {"type": "text", "text": …}')
        return "".join(map(str, texts))

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not self.model_fields_set & {"content", "tool_calls"}:
            raise ValueError('the message has no "content"')
        return self


class _Line(BaseModel):
    messages: list[ChatMessage] | None = Field(default=None, min_length=1)
    tools: list[dict[str, Any]] | None = None
    documents: Any = None
    text: str | None = None


class Example(NamedTuple):
    """An example is one line's chat or text, with its place as `file:line`."""

    place: str
    content: Conversation | str

    def as_text(self, template: str, tokens: Mapping[str, object]) -> str:
        """Render the example with the chat template. With none, a chat is its messages' text."""
        if isinstance(self.content, str):
            return self.content
        said = self.content._replace(title=self.place)
        return render_conversation(template, said, tokens, dated=False)


def is_jsonl(path: Path) -> bool:
    """Tell by its name whether a file holds JSON.

    A .json file counts, so that it is read or refused, and never taken for prose.
    """
    return path.suffix.lower() in (".jsonl", ".ndjson", ".json")


def read_json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each record's place, which ends in `:line`, and its parsed value.

    The file has JSON lines, pretty-printed objects, or one array.
    """
    return parse_records(path, files.read_text(path, MAX_TEXT_BYTES))


def describe_first_error(error: ValidationError) -> str:
    """Word the first of pydantic's errors, with the key that it concerns."""
    fault = error.errors()[0]
    cause = fault["msg"].removeprefix("Value error, ")
    return ": ".join(filter(None, (".".join(map(str, fault["loc"])), cause)))


def _to_plain_form(record: Any) -> Any:
    """A record that has a text beside its columns is that text, since a trainer formatted it."""
    if isinstance(record, str):
        return {"text": record}
    if isinstance(record, list):
        record = {"messages": record}
    if not isinstance(record, dict):
        return record
    if record.get("text") and not data_forms.has_chat_key(record):
        return record
    messages = data_forms.read_chat(record)
    if not (data_forms.has_chat_key(record) or data_forms.is_finished(messages)):
        return record
    return record | {"messages": messages, "tools": data_forms.read_tools(record)}


def read_examples(path: Path) -> list[Example]:
    """Read every chat and text of a JSON file, and refuse a record that is neither."""
    return parse_examples(read_json_lines(path))


def parse_examples(records: Iterable[tuple[str, Any]]) -> list[Example]:
    """Turn records, each with its place, into examples."""
    found = []
    for place, value in records:
        try:
            line = _Line.model_validate(_to_plain_form(value))
        except ValidationError as error:
            raise BuildError(f"{place}: {describe_first_error(error)}. {_FORMS}") from error
        except ValueError as error:
            raise BuildError(f"{place}: {error}. {_FORMS}") from error
        if line.messages:
            messages = [message.model_dump() for message in line.messages]
            said = Conversation(place, messages, line.tools, ask=False, documents=line.documents)
            found.append(Example(place, said))
        elif line.text is not None:
            found.append(Example(place, line.text))
        else:
            raise BuildError(f"{place}: the line has neither messages nor text. {_FORMS}")
    return found
