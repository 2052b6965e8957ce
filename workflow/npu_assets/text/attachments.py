"""Chats and tasks name their pictures and recordings by paths, which start at their own folder."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from npu_assets.text.examples import is_jsonl, read_json_lines

_KEYS = ("audio", "image", "images", "image_url", "path", "url")
_LONGEST_PATH = 255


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
