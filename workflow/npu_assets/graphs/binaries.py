"""Which graphs go into which of a local model's context binaries; and the gather step."""

import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from npu_assets.base import files
from npu_assets.qnn.graph_names import GraphName


def count_parts(split: Path) -> int:
    """Count the lookup of embeddings, if it is a graph, the groups of layers, and the head."""
    parts = files.read_json(split)
    return int(parts.get("lookup", True)) + len(parts["layers"]) + 1


def binaries(
    parts: int, window: int, contexts: Sequence[int], *, shared: bool
) -> dict[str, list[GraphName]]:
    """Return each binary's graphs, by its stem. One that shares weights holds all of its part's."""
    found: dict[str, list[GraphName]] = {}
    for context in sorted(contexts, reverse=True):
        for size, part in product((window, 1), range(1, parts + 1)):
            name = GraphName(size, context, part, parts)
            alone = f"{name.place}" if context == max(contexts) else f"{name.place}_cl{context}"
            found.setdefault(f"part{name.part}_of_{parts}" if shared else alone, []).append(name)
    return found


def part_number(stem: str) -> int:
    """Return the number of the part that a binary's stem names."""
    return int(re.findall(r"\d+", stem)[0])


def gather(*, parts: list[Path], output: Path) -> None:
    """Link the binaries of all parts into one folder."""
    output.mkdir()
    for path in (binary for part in parts for binary in part.glob("*.bin")):
        files.link(path, output / path.name)
