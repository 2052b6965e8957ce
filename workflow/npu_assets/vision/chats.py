"""The chats to calibrate or evaluate on: a file of them, a folder of pictures, or built-in ones."""

import base64
import binascii
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import Any

from PIL.Image import Image
from pydantic import ValidationError

from npu_assets.base.errors import BuildError
from npu_assets.config.model_files import sample_files
from npu_assets.fetch.environments import site_of
from npu_assets.text.attachments import PICTURE_SUFFIXES, is_picture_part, locate_attachment
from npu_assets.text.chat_template import Conversation, Message
from npu_assets.text.examples import describe_first_error, is_jsonl, read_json_lines
from npu_assets.text.tasks import MOST_TASKS, Task
from npu_assets.vision.prompts import make_question, read_picture

# scikit-image's authors list these as in the public domain, under CC0, or of no known restriction.
CALIBRATION_PHOTOGRAPHS = (
    *("astronaut.png", "coffee.png", "camera.png"),
    *("text.png", "hubble_deep_field.jpg", "brick.png"),
)
EVALUATION_PHOTOGRAPHS = (
    *("chelsea.png", "rocket.jpg", "coins.png", "retina.jpg", "clock_motion.png", "grass.png"),
)

_QUESTIONS = ("Describe this picture.", "What is in this photo?", "What do you see here?")
_FORM = 'Give {"role": …, "content": [{"type": "image", "path": …}, {"type": "text", "text": …}]}.'


@dataclass(frozen=True)
class Chat:
    """A chat awaits a reply. Its pictures are read only when `open` is called."""

    title: str
    messages: list[Message]
    """Each part of the type `image` has a path, or a file's bytes."""
    tools: list[dict[str, Any]] | None = None
    reply: str | None = None
    """This is the reply that the file gives. Without one, the float model writes it."""
    task: dict[str, Any] | None = None

    def open(self) -> Conversation:
        """Return the conversation with its pictures decoded."""
        return Conversation(self.title, list(map(_open_message, self.messages)), self.tools)

    @property
    def question(self) -> str:
        """The text of the last message."""
        return _join_text(self.messages[-1]["content"])


def _open_message(message: Message) -> Message:
    if not isinstance(message["content"], list):
        return message

    def open_part(part: dict[str, Any]) -> dict[str, str | Image]:
        return part | {"image": read_picture(part["image"])} if part["type"] == "image" else part

    return {**message, "content": list(map(open_part, message["content"]))}


def _join_text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part["type"] == "text")
    return str(content or "")


def _locate_picture(named: Any, file: Path) -> Path | bytes:
    if isinstance(named, dict):
        named = named.get("url") or named.get("path")
    if not isinstance(named, str):
        raise ValueError("a picture has no path")
    if named.startswith("data:"):
        return base64.b64decode(named.partition(",")[2])
    if named.startswith(("http://", "https://")):
        raise ValueError(f"{named} is not fetched, so save it beside this file and give its path")
    return locate_attachment(named, file)


def _parse_messages(line: dict[str, Any], file: Path) -> list[Message]:
    """Pictures stand in their parts, or in a list beside the messages, as TRL's data sets have."""
    listed = line.get("images") or line.get("image") or []
    waiting = list(listed) if isinstance(listed, list) else [listed]

    def parse_part(part: dict[str, Any]) -> dict[str, Any]:
        if not is_picture_part(part):
            if not isinstance(part.get("text"), str):
                raise ValueError(f"a part of the type {part.get('type')!r} has no text or picture")
            return {"type": "text", "text": part["text"]}
        named = next(filter(None, map(part.get, ("image", "path", "url", "image_url"))), None)
        if named is None and waiting:
            named = waiting.pop(0)
        return {"type": "image", "image": _locate_picture(named, file)}

    given = line.get("messages") or [{"role": "user", "content": line["prompt"]}]
    messages = [{"content": "", **message, "role": message["role"]} for message in given]
    for message in (message for message in messages if isinstance(message["content"], list)):
        message["content"] = list(map(parse_part, message["content"]))
    if waiting:  # no part says where these go, so they open the first question
        first = next(message for message in messages if message["role"] == "user")
        parts = first["content"]
        if not isinstance(parts, list):
            parts = [{"type": "text", "text": parts}]
        pictures = [{"type": "image", "image": _locate_picture(named, file)} for named in waiting]
        first["content"] = pictures + parts
    return list(messages)


def _parse_chat(place: str, line: Any, file: Path) -> Chat:
    try:
        messages = _parse_messages(line, file)
    except (ValueError, binascii.Error) as error:
        raise BuildError(f"{place}: {error}. {_FORM}") from error
    except (AttributeError, LookupError, StopIteration, TypeError) as error:
        raise BuildError(f"{place}: the line is no chat. {_FORM}") from error
    if len(messages) > 1 and messages[-1]["role"] == "assistant":
        return Chat(place, messages[:-1], line.get("tools"), _join_text(messages[-1]["content"]))
    return Chat(place, messages, line.get("tools"))


def _ask_about(pictures: dict[str, Path]) -> list[Chat]:
    return [
        Chat(name, [make_question(question, [path])])
        for (name, path), question in zip(pictures.items(), cycle(_QUESTIONS))
    ]


def read_chats(source: Path) -> list[Chat]:
    """Read a file of chats, or ask a built-in question about a picture or each one in a folder."""
    if source.is_dir():
        paths = (path for path in sample_files(source) if path.suffix.lower() in PICTURE_SUFFIXES)
        chats = _ask_about({str(path.relative_to(source)): path for path in paths})
    elif is_jsonl(source):
        lines = (pair for pair in read_json_lines(source) if not _is_plain_text(pair[1]))
        chats = [_parse_chat(place, line, source) for place, line in lines]
    else:
        chats = _ask_about({source.name: source})
    if not chats:
        raise BuildError(f"{source} holds no picture. Give it some, such as .jpg or .png.")
    return chats


def _is_plain_text(line: Any) -> bool:
    return isinstance(line, dict) and line.keys() == {"text"}


def list_built_in_chats(environment: Path, photographs: tuple[str, ...]) -> list[Chat]:
    """Ask about each photograph, and then about the second in a later turn of the first's chat."""
    data = site_of(environment) / "skimage" / "data"
    chats = _ask_about({name: data / name for name in photographs})
    earlier = [*chats[0].messages, {"role": "assistant", "content": "I have seen it."}]
    return [*chats, Chat("a later turn", [*earlier, *chats[1].messages])]


def _parse_task(place: str, line: Any, file: Path) -> Chat:
    chat = _parse_chat(place, line, file)
    if chat.reply is not None:
        raise BuildError(f"{place}: its last message is the reply, which the model is to give.")
    text_only = {k: v for k, v in line.items() if k not in ("messages", "image", "images")}
    try:
        task = Task.model_validate(text_only | {"prompt": chat.question.strip() or "?"})
    except ValidationError as error:
        raise BuildError(f"{place}: the line is no task: {describe_first_error(error)}.") from error
    if task.audio or task.documents:
        raise BuildError(f'{place}: "audio" and "documents" do not go with pictures. Remove them.')
    case = task.model_dump(exclude_none=True) | {"line": int(place.rpartition(":")[2])}
    try:
        if constraint := task.make_constraint():
            case["constraint"] = constraint
    except BuildError as error:
        raise BuildError(f'{place}: {error} Simplify it, or remove "constrained".') from error
    return replace(chat, task=case)


def read_picture_tasks(file: Path) -> list[Chat]:
    """Read the tasks of a file in which some have pictures."""
    lines = list(read_json_lines(file))
    if len(lines) > MOST_TASKS:
        raise BuildError(f"{file} has more than {MOST_TASKS} tasks. Keep a sample of them.")
    return [_parse_task(place, line, file) for place, line in lines]
