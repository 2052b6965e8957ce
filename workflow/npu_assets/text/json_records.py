"""The records of a data file: JSON lines, pretty-printed objects, or one array of them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from npu_assets.base.errors import BuildError

_DECODER = json.JSONDecoder()
_SPACE, _SPACE_OR_COMMA = re.compile(r"[ \t\n]*"), re.compile(r"[ \t\n,]*")
_LIST_KEYS = ("data", "examples", "instances", "rows", "tasks", "train")


class _Value(NamedTuple):
    line: int
    start: int
    content: Any


def _explain(error: Exception, line: int) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return f"line {line} is nested too deeply, or has too long a number. Simplify it."
    where = "" if error.lineno == line else f" in line {error.lineno}"
    return (
        f"line {line} is not JSON ({error.msg.removesuffix(' at')}{where}). Give whole objects, one"
        " after another or in one array."
    )


def _read_values(path: Path, text: str, start: int, gap: re.Pattern[str]) -> Iterator[_Value]:
    """Yield the values that follow each other in `text`, from `start` on."""
    line, counted, end = 1, 0, start
    while (skipped := gap.match(text, end)) and (start := skipped.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            content, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise BuildError(f"{path}:{line}: {_explain(error, line)}") from error
        yield _Value(line, start, content)


def _is_list_of_records(content: Any) -> bool:
    """A list of messages is one record, a chat."""
    if not isinstance(content, list):
        return False
    return not any(
        isinstance(item, dict) and item.keys() & {"role", "from"} for item in content[:1]
    )


def _unpack(path: Path, text: str, whole: _Value) -> list[_Value]:
    """Return the records of a file that holds one value: itself, or those that it lists."""
    if _is_list_of_records(whole.content):
        return list(_read_values(path, text[: text.rindex("]")], whole.start + 1, _SPACE_OR_COMMA))
    for key in _LIST_KEYS if isinstance(whole.content, dict) else ():
        listed = whole.content.get(key)
        if _is_list_of_records(listed) and listed and isinstance(listed[0], dict):
            return [whole._replace(content=item) for item in listed]
    return [whole]


def _require_whole_characters(place: str, value: _Value) -> None:
    try:
        json.dumps(value.content, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise BuildError(
            f"{place}: line {value.line} has half of a character, {error.object[error.start]!a}."
            " Complete or remove it."
        ) from error
    except RecursionError as error:
        raise BuildError(f"{place}: {_explain(error, value.line)}") from error


def parse_records(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Yield each record of the file's `text`, after its place.

    A place is `file:line`, or `file[index]:line` if records share lines.
    """
    values = list(_read_values(path, text, 0, _SPACE))
    if len(values) == 1:
        values = _unpack(path, text, values[0])
    shares_lines = len({value.line for value in values}) < len(values)
    for index, value in enumerate(values):
        place = f"{path}[{index}]:{value.line}" if shares_lines else f"{path}:{value.line}"
        _require_whole_characters(place, value)
        yield place, value.content
