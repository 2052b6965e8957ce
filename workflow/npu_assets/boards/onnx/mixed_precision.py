"""Mixed precision raises some of a model's operators above its base precision."""

from collections.abc import Iterable, Mapping

import onnx

from npu_assets.boards.onnx import graphs
from npu_assets.boards.onnx.whole_numbers import find_whole_numbers
from npu_assets.boards.ranges import Level, Range

Raised = Mapping[str, Level]
"""By the names of nodes."""

LADDER: tuple[Level, ...] = ("w8a8", "w8a16", "fp16", "cpu")
_MOVING = {
    *("Cast", "Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity"),
    *("Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
_UNLIKE = 8  # the smaller of two such ranges would keep five of eight bits


def merge_highest(*plans: Raised) -> dict[str, Level]:
    """Merge precision assignments, keeping the highest for each operator."""
    merged: dict[str, Level] = {}
    for name, level in (item for plan in plans for item in plan.items()):
        merged[name] = max(level, merged.get(name, level), key=LADDER.index)
    return merged


def raise_around(graph: onnx.GraphProto, tensors: Iterable[str], level: Level) -> dict[str, Level]:
    """Assign `level` to the producers and consumers of these tensors.

    A tensor keeps its bits only if its maker and all its readers have them.
    """
    made, read = graphs.map_producers(graph), graphs.map_consumers(graph)
    nodes = (node for name in tensors for node in (made.get(name), *read[name]) if node)
    return {node.name: level for node in nodes}


def raise_mismatched_concats(
    graph: onnx.GraphProto, ranges: Mapping[str, Range]
) -> dict[str, Level]:
    """Assign 16 bits to each Concat of very different ranges that only feeds an output."""
    outputs = {value.name for value in graph.output}
    leading = set(outputs)
    for node in reversed(graph.node):
        if node.op_type in _MOVING and leading.intersection(node.output):
            leading.update(node.input)
    joined: set[str] = set()
    for node in graph.node:
        spans = [span for name in node.input if (span := _span(ranges, name))]
        is_join = node.op_type == "Concat" and spans and max(spans) > _UNLIKE * min(spans)
        if node.op_type in _MOVING and (is_join or joined.intersection(node.input)):
            joined.update(leading.intersection(node.output) & ranges.keys())
    return raise_around(graph, sorted(joined), "w8a16")


def raise_whole_number_carriers(
    graph: onnx.GraphProto, ranges: Mapping[str, Range]
) -> dict[str, Level]:
    """Return the operators that bring whole numbers to an output as floats, at 16 bits."""
    return raise_around(graph, sorted(find_whole_numbers(graph).keys() & ranges.keys()), "w8a16")


def _span(ranges: Mapping[str, Range], name: str) -> float:
    low, high = ranges.get(name, (0, 0))
    return high - low
