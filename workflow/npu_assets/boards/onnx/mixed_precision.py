"""Mixed precision raises some of a model's operators above its base precision."""

from collections.abc import Iterable, Mapping

import onnx_ir as ir

from npu_assets.boards.onnx import graphs
from npu_assets.boards.onnx.whole_numbers import find_whole_numbers
from npu_assets.boards.ranges import Level, Range

Raised = Mapping[str, Level]
"""This gives the precision of operators, by their names."""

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


def raise_around(graph: ir.Graph, tensors: Iterable[str], level: Level) -> dict[str, Level]:
    """Assign `level` to the producers and consumers of these tensors.

    A tensor keeps its bits only if its producer and all its consumers have them.
    """
    values, consumers = graphs.map_values(graph), graphs.map_consumers(graph)
    nodes: list[ir.Node | None] = []
    for name in tensors:
        nodes += [values[name].producer(), *consumers[values[name]]]
    return dict.fromkeys(graphs.list_names(nodes), level)


def raise_mismatched_concats(graph: ir.Graph, ranges: Mapping[str, Range]) -> dict[str, Level]:
    """Assign 16 bits to each Concat of very different ranges that only feeds an output."""
    moving = [node for node in graph if node.op_type in _MOVING]
    leading = set(graphs.list_names(graph.outputs))
    for node in reversed(moving):
        if leading.intersection(graphs.list_names(node.outputs)):
            leading.update(graphs.list_names(node.inputs))
    joined: set[str] = set()
    for node in moving:
        inputs = graphs.list_names(node.inputs)
        is_join = node.op_type == "Concat" and _are_unlike(ranges[n] for n in inputs if n in ranges)
        if is_join or joined.intersection(inputs):
            joined.update(leading.intersection(graphs.list_names(node.outputs), ranges))
    return raise_around(graph, sorted(joined), "w8a16")


def raise_whole_number_carriers(graph: ir.Graph, ranges: Mapping[str, Range]) -> dict[str, Level]:
    """Return the operators that bring whole numbers to an output as floats, at 16 bits."""
    return raise_around(graph, sorted(find_whole_numbers(graph).keys() & ranges.keys()), "w8a16")


def _are_unlike(ranges: Iterable[Range]) -> bool:
    spans = [high - low for low, high in ranges if high != low]
    return bool(spans) and max(spans) > _UNLIKE * min(spans)
