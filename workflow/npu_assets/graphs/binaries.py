"""Which graphs go into which of a local model's context binaries; and the gather step."""

import re
from collections.abc import Sequence
from pathlib import Path

from npu_assets.base import files
from npu_assets.qnn.graph_names import GraphName


def count_parts(split: Path) -> int:
    """The embedding, the groups of layers, and the head."""
    return len(files.read_json(split)["layers"]) + 2


def binaries(
    parts: int, window: int, contexts: Sequence[int], *, shared: bool
) -> dict[str, list[GraphName]]:
    """By each binary's stem. One that shares weights holds all the graphs of its part."""
    found: dict[str, list[GraphName]] = {}
    for context in sorted(contexts, reverse=True):
        for name in (
            GraphName(w, context, n + 1, parts) for w in (window, 1) for n in range(parts)
        ):
            alone = f"{name.place}" if context == max(contexts) else f"{name.place}_cl{context}"
            found.setdefault(f"part{name.part}_of_{parts}" if shared else alone, []).append(name)
    return found


def part_number(stem: str) -> int:
    """Of one of `binaries`."""
    return int(re.findall(r"\d+", stem)[0])


def gather(*, parts: list[Path], output: Path) -> None:
    output.mkdir()
    for path in (binary for part in parts for binary in part.glob("*.bin")):
        files.link(path, output / path.name)
