"""Chats and tasks name their pictures and recordings by paths, which start at their own folder."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from npu_assets.base.errors import BuildError
from npu_assets.text.examples import Example, is_jsonl, parse_examples, read_json_lines

PICTURE_SUFFIXES = (
    ".avif",
    ".bmp",
    ".gif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".png",
    ".tif",
    ".tiff",
    ".webp",
)

_KEYS = ("audio", "image", "images", "image_url", "path", "url")
_LONGEST_PATH = 255


def is_picture_part(part: Any) -> bool:
    """Tell whether a part of a message's content is a picture."""
    return isinstance(part, dict) and part.get("type") in ("image", "image_url")


def _has_picture(value: Any) -> bool:
    if isinstance(value, dict):
        is_named = is_picture_part(value) or bool(value.get("image") or value.get("images"))
        return is_named or _has_picture(value.get("messages") or value.get("content"))
    return isinstance(value, list) and any(map(_has_picture, value))


def holds_pictures(path: Path) -> bool:
    """Tell whether samples are a folder, a picture, or chats of which some have pictures."""
    if path.is_dir() or not is_jsonl(path):
        return path.is_dir() or path.suffix.lower() in PICTURE_SUFFIXES
    with suppress(BuildError):  # the step that reads the file words its fault
        return any(_has_picture(line) for _, line in read_json_lines(path))
    return False


def _as_chat(line: Any) -> Any:
    """Among chats with pictures, a prompt needs no reply."""
    is_bare = isinstance(line, dict) and [key for key in line if line[key]] == ["prompt"]
    return [{"role": "user", "content": line["prompt"]}] if is_bare else line


def read_text_examples(path: Path) -> list[Example]:
    """Return the chats and texts that have no picture, of samples in which others have one."""
    lines = read_json_lines(path) if path.is_file() and is_jsonl(path) else ()
    return parse_examples((at, _as_chat(line)) for at, line in lines if not _has_picture(line))


def locate_attachment(named: str, file: Path) -> Path:
    """Return the path of what `file` calls `named`, which may have been written on Windows."""
    return file.parent / named.removeprefix("file://").replace("\\", "/")


def _list_names(value: Any, is_named: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _list_names(inner, key in _KEYS)
    elif isinstance(value, list):
        for inner in value:
            yield from _list_names(inner, is_named)
    elif isinstance(value, str) and is_named and len(value.encode()) <= _LONGEST_PATH:
        yield value


def list_attachments(file: Path) -> list[Path]:
    """Return every path that a file of chats or tasks may mean as a picture or a recording."""
    lines = read_json_lines(file) if is_jsonl(file) else ()
    return [locate_attachment(name, file) for _, line in lines for name in _list_names(line)]
