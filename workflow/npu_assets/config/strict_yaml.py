"""Reading YAML without its surprises.

Every scalar but null stays a string until a typed field converts it, so `2.40`, `010` and `no`
mean what was written. Duplicate keys are refused, and every key remembers its line.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from npu_assets.base import files
from npu_assets.base.errors import BuildError

MAX_BYTES = 4 << 20
MAX_VALUES = 200_000
MAX_DEPTH = 32
_NULLS = ("", "~", "null", "Null", "NULL")
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class Block(dict[str, Any]):
    """A mapping that knows where each key was written, as `file:line`."""

    def __init__(self) -> None:
        super().__init__()
        self.places: dict[str, str] = {}


@dataclass
class _Node:
    value: Any
    size: int = 1  # with aliases expanded
    depth: int = 1


class _Reader:
    def __init__(self, path: Path, events: Iterator[Any]) -> None:
        self.path = path
        self.events = events
        self.anchors: dict[str, _Node] = {}

    def place(self, event: Any) -> str:
        return f"{self.path}:{event.start_mark.line + 1}"

    def node(self, event: Any, depth: int) -> _Node:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise BuildError(f"{self.place(event)}: Define &{event.anchor} before using it.")
            node = self.anchors[event.anchor]
        elif isinstance(event, yaml.ScalarEvent):
            node = _Node(None if not event.style and event.value in _NULLS else event.value)
        else:
            node = _Node([] if isinstance(event, yaml.SequenceStartEvent) else Block())
        if depth + node.depth > MAX_DEPTH:
            raise BuildError(f"{self.place(event)}: Nested over {MAX_DEPTH} deep. Flatten it.")
        if isinstance(event, yaml.CollectionStartEvent):
            self.fill(node, depth + 1)
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def fill(self, node: _Node, depth: int) -> None:
        inherited: list[Block] = []
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            child = self.node(event, depth)
            if isinstance(node.value, list):
                node.value.append(child.value)
            else:
                key, child = child.value, self.node(next(self.events), depth)
                if key == "<<":
                    inherited += self.bases(child.value, event)
                else:
                    self.put(node.value, key, child.value, event)
            node.size += child.size
            node.depth = max(node.depth, child.depth + 1)
            if node.size > MAX_VALUES:
                raise BuildError(
                    f"{self.place(event)}: With its aliases expanded, the file holds over"
                    f" {MAX_VALUES:,} values. Use fewer nested aliases."
                )
        for base in inherited:
            for key, value in base.items():
                node.value.setdefault(key, value)
                node.value.places.setdefault(key, base.places[key])

    def bases(self, value: Any, event: Any) -> list[Block]:
        bases = value if isinstance(value, list) else [value]
        if not all(isinstance(base, Block) for base in bases):
            raise BuildError(f"{self.place(event)}: `<<` takes a mapping, as in `<<: *defaults`.")
        return bases

    def put(self, block: Block, key: Any, value: Any, event: Any) -> None:
        if not isinstance(key, str):
            raise BuildError(f"{self.place(event)}: A key must be plain text.")
        if key in block:
            raise BuildError(
                f"{self.place(event)}: Duplicate key '{key}', first given at {block.places[key]}."
                " Remove one, or join the two."
            )
        block[key] = value
        block.places[key] = self.place(event)


def read_yaml(path: Path) -> Block:
    """Read one YAML or JSON document that has keys at its top level."""
    text = files.read_text(path, MAX_BYTES)
    try:
        reader = _Reader(path, iter(yaml.parse(text, Loader=_LOADER)))
        documents = [
            reader.node(next(reader.events), 0).value
            for event in reader.events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = (
            "The file holds no-break spaces, as text copied from a page may. Use plain ones."
            if "\N{NO-BREAK SPACE}" in text
            else "Indent with spaces, and put Windows paths and text with ':' in single quotes."
        )
        raise BuildError(f"{path}:{line}: Not valid YAML: {error.problem}. {advice}") from error
    except (yaml.YAMLError, UnicodeError) as error:
        raise BuildError(f"{path} holds a control character. Save it as plain text.") from error
    documents = [document for document in documents if document is not None] or [Block()]
    if len(documents) > 1 or not isinstance(documents[0], Block):
        raise BuildError(f"{path} must be one YAML document, with keys such as `models:` on top.")
    return documents[0]
