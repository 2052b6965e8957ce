"""These helpers traverse ONNX graphs, and make the small edits that every pass needs."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx
from onnx import GraphProto, NodeProto, helper

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
ADDED = "npu-assets/"
"""Starts the name of each node that is ours, and not the user's."""


def keep_only(field: Any, kept: Sequence[Any]) -> None:
    """Remove all else from a repeated field, without copying what stays."""
    wanted = {id(item) for item in kept}
    for number in reversed(range(len(field))):
        if id(field[number]) not in wanted:
            del field[number]


def subgraphs(node: NodeProto) -> list[GraphProto]:
    """Return the bodies of a control-flow node, such as the branches of an If."""
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """Yield the graph and all its nested subgraphs, depth first."""
    yield graph
    for inner in (inner for node in graph.node for inner in subgraphs(node)):
        yield from all_graphs(inner)


def all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    """Yield the nodes of the graph and of all its nested subgraphs."""
    return (node for each in all_graphs(graph) for node in each.node)


def attributes_of(node: NodeProto) -> dict[str, Any]:
    """Return a node's attributes as Python values, by name."""
    return {item.name: helper.get_attribute_value(item) for item in node.attribute}


def list_defined_names(graph: GraphProto) -> set[str]:
    """Return the names of the values that a graph defines itself."""
    listed = {value.name for value in (*graph.input, *graph.initializer)}
    return listed | {name for node in graph.node for name in node.output}


def list_captured(node: NodeProto) -> list[str]:
    """Return the outer values that a node's subgraphs read."""
    names: list[str] = []
    for graph in subgraphs(node):
        own = list_defined_names(graph)
        names += (name for inner in graph.node for name in list_consumed(inner) if name not in own)
    return list(dict.fromkeys(names))


def list_consumed(node: NodeProto) -> list[str]:
    """Return the values that a node consumes, including those that its subgraphs capture."""
    return [*filter(None, node.input), *list_captured(node)]


def map_producers(graph: GraphProto) -> dict[str, NodeProto]:
    """Map each value's name to the node that produces it."""
    return {name: node for node in graph.node for name in node.output if name}


def map_consumers(graph: GraphProto) -> defaultdict[str, list[NodeProto]]:
    """Map each value's name to the nodes that consume it."""
    found = defaultdict(list)
    for node in graph.node:
        for name in dict.fromkeys(list_consumed(node)):
            found[name].append(node)
    return found


def redirect(nodes: Iterable[NodeProto], names: Mapping[str, str]) -> None:
    """Make the nodes read other values, within their subgraphs too."""
    for node in nodes:
        node.input[:] = [names.get(name, name) for name in node.input]
        for graph in subgraphs(node):
            own = list_defined_names(graph)
            redirect(graph.node, {old: new for old, new in names.items() if old not in own})


def rename_inside(graph: GraphProto, names: Mapping[str, str]) -> None:
    """Make all nodes use other names for these inputs and outputs, which keep their own."""
    for node in graph.node:
        renamed = [name for name in (*node.input, *node.output) if name in names]
        if renamed and node.op_type == "EPContext":  # the binary knows them by their old names
            earlier = attributes_of(node).get("io_name_overrides", b"").decode()
            in_binary = dict(re.findall("([^=;]+)=([^;]+);", earlier))
            in_binary |= {names[name]: in_binary.get(name, name) for name in renamed}
            pairs = "".join(f"{new}={old};" for new, old in in_binary.items() if new not in names)
            keep_only(node.attribute, [a for a in node.attribute if a.name != "io_name_overrides"])
            node.attribute.append(helper.make_attribute("io_name_overrides", pairs))
        node.output[:] = [names.get(name, name) for name in node.output]
    redirect(graph.node, names)
    keep_only(graph.value_info, [value for value in graph.value_info if value.name not in names])


def make_added_node(kind: str, inputs: Sequence[str], output: str, **attributes: Any) -> NodeProto:
    """Make a node whose name marks it as ours, and not the user's."""
    return helper.make_node(kind, inputs, [output], f"{ADDED}{output}", **attributes)


def name_nodes(graph: GraphProto) -> None:
    """Give each node a unique name, which the quantiser and messages need."""
    taken = set()
    for number, node in enumerate(graph.node):
        if not node.name or node.name in taken:
            node.name = f"{node.name or node.op_type}_node{number}"
        taken.add(node.name)


def sort_nodes(graph: GraphProto) -> None:
    """Sort the nodes topologically, keeping their order where it is free."""
    nodes, places = list(graph.node), dict[int, int]()
    made = {name: node for node in nodes for name in node.output if name}
    for first in nodes:
        pending = [first]
        while pending:
            before = (made[name] for name in list_consumed(pending[-1]) if name in made)
            if waiting := [node for node in before if id(node) not in places]:
                pending += reversed(waiting)
            else:
                places.setdefault(id(pending.pop()), len(places))
    graph.node.sort(key=lambda node: places[id(node)])


def drop_unused(graph: GraphProto) -> None:
    """Remove nodes and constants that no output needs. The nodes must be in order."""
    used, kept = {value.name for value in graph.output}, []
    for node in reversed(graph.node):
        if used.intersection(node.output):
            kept.append(node)
            used.update(list_consumed(node))
    keep_only(graph.node, kept)
    keep_only(graph.initializer, [tensor for tensor in graph.initializer if tensor.name in used])


def copy_with_outputs(model: onnx.ModelProto, names: Iterable[str]) -> onnx.ModelProto:
    """Return a copy of the model that has these values as its outputs."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    copy.graph.ClearField("output")
    copy.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    return copy


def is_ours(node: NodeProto) -> bool:
    """Return whether a node is QDQ, an EPContext or one that the build added."""
    return node.op_type in (QUANTIZE, DEQUANTIZE, "EPContext") or node.name.startswith(ADDED)


def unwrap_operator(node: NodeProto) -> NodeProto:
    """Return the user's operator inside a wrapper of ours, or else the node itself."""
    if not is_ours(node):
        return node
    inside = (inner for graph in subgraphs(node) for inner in graph.node)
    return next((inner for inner in inside if not is_ours(inner)), node)


def describe_node(node: NodeProto) -> str:
    """Give a node's type and name, for a message."""
    return f"{node.op_type} '{node.name or node.output[0]}'"


def map_operator_outputs(graph: GraphProto) -> dict[str, list[str]]:
    """Map the name of each of the user's operators to its outputs, after their QDQ pairs."""
    read = map_consumers(graph)

    def settled(name: str) -> str:
        quantizers = (node for node in read[name] if node.op_type == QUANTIZE)
        after = (node for first in quantizers for node in read[first.output[0]])
        return next((node.output[0] for node in after if node.op_type == DEQUANTIZE), name)

    own = (node for node in graph.node if not is_ours(node) and node.op_type != "Constant")
    return {node.name: [settled(name) for name in node.output if name] for node in own}
