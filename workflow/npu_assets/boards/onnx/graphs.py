"""These helpers add to onnx-ir the few queries and edits that several passes need."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from npu_assets.boards.interface import Array
from npu_assets.boards.onnx.protos import ADDED, DEQUANTIZE, QUANTIZE

FLOAT = ir.DataType.FLOAT


def get_name(item: ir.Value | ir.Node | None) -> str:
    """Return the name of a value or a node. That of an omitted input is empty."""
    return "" if item is None else item.name or ""


def list_names(items: Iterable[ir.Value | ir.Node | None]) -> list[str]:
    """Return the names of values or nodes, without those of omitted inputs and outputs."""
    return [name for name in map(get_name, items) if name]


def get_input(node: ir.Node, index: int = 0) -> ir.Value:
    """Return an input that the operator requires."""
    value = node.inputs[index]
    assert value is not None
    return value


def get_attributes(node: ir.Node) -> dict[str, Any]:
    """Return a node's attributes as Python values, by name."""
    return {name: attribute.value for name, attribute in node.attributes.items()}


def get_dtype(value: ir.Value) -> ir.DataType | None:
    """Return the element type of a tensor, or None for a sequence or a value of unknown type."""
    return (value.dtype or None) if isinstance(value.type, ir.TensorType) else None


def get_shape(value: ir.Value) -> list[int]:
    """Return a tensor's shape, with 0 for an unknown size. It is empty if the rank is unknown."""
    if value.shape is None or not get_dtype(value):
        return []
    return [size if isinstance(size, int) else 0 for size in value.shape]


def read_constant(value: ir.Value | None) -> Array | None:
    """Return the numbers of an initializer or a Constant, unless they are still external."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    if tensor is None or isinstance(tensor, ir.ExternalTensor | ir.StringTensor):
        return None
    return tensor.numpy()


def is_float_initializer(value: ir.Value | None) -> bool:
    """Return whether the value is a float32 initializer."""
    return value is not None and value.const_value is not None and value.const_value.dtype == FLOAT


def map_values(graph: ir.Graph) -> dict[str, ir.Value]:
    """Map names to the values of the graph itself, without those of its subgraphs."""
    return ir.convenience.create_value_mapping(graph, include_subgraphs=False)


def list_subgraphs(node: ir.Node) -> list[ir.Graph]:
    """Return the bodies of a control-flow node, such as the branches of an If."""
    attributes = node.attributes.values()
    return [item.as_graph() for item in attributes if item.type == ir.AttributeType.GRAPH]


def list_inner_nodes(node: ir.Node) -> list[ir.Node]:
    """Return the nodes in the bodies of a control-flow node, at any depth."""
    return [inner for body in list_subgraphs(node) for inner in body.all_nodes()]


def list_captured(node: ir.Node) -> list[ir.Value]:
    """Return the values of the node's own graph that its subgraphs read."""
    read = (value for inner in list_inner_nodes(node) for value in inner.inputs if value)
    return list(dict.fromkeys(value for value in read if value.graph is node.graph))


def list_consumed(node: ir.Node) -> list[ir.Value]:
    """Return the values that a node consumes, including those that its subgraphs capture."""
    return list(dict.fromkeys([*filter(None, node.inputs), *list_captured(node)]))


def map_consumers(graph: ir.Graph) -> defaultdict[ir.Value, list[ir.Node]]:
    """Map each value to its consumers, in the graph's order.

    Unlike in `Value.consumers`, a control-flow node stands for the nodes inside it.
    """
    consumers = defaultdict(list)
    for node in graph:
        for value in list_consumed(node):
            consumers[value].append(node)
    return consumers


def add_initializer(graph: ir.Graph, name: str, data: Array | ir.TensorProtocol) -> ir.Value:
    """Add a constant to the graph, and return it."""
    value = ir.Value(name=name, const_value=ir.tensor(data))
    graph.register_initializer(value)
    return value


def add_node(
    graph: ir.Graph,
    op_type: str,
    inputs: Sequence[ir.Value],
    output: ir.Value | str,
    name: str | None = None,
    **attributes: Any,
) -> ir.Value:
    """Append a node and return its output. By default, its name marks it as ours."""
    result = ir.Value(name=output) if isinstance(output, str) else output
    name = f"{ADDED}{result.name}" if name is None else name
    graph.append(ir.node(op_type, inputs, attributes, outputs=[result], name=name))
    return result


def set_inputs(node: ir.Node, values: Sequence[ir.Value | None]) -> None:
    """Replace all inputs of a node."""
    node.resize_inputs(len(values))
    for index, value in enumerate(values):
        node.replace_input_with(index, value)


def replace_inputs(nodes: Iterable[ir.Node], replacements: Mapping[ir.Value, ir.Value]) -> None:
    """Make only these nodes, and those in their subgraphs, read other values."""
    for node in (each for outer in nodes for each in (outer, *list_inner_nodes(outer))):
        for index, value in enumerate(node.inputs):
            if value is not None and value in replacements:
                node.replace_input_with(index, replacements[value])


def make_value_like(value: ir.Value, name: str) -> ir.Value:
    """Make a value with the type and shape of another, if that is a tensor."""
    dtype = get_dtype(value)
    return ir.val(name, dtype, value.shape) if dtype else ir.Value(name=name)


def split_value(value: ir.Value, inner_name: str) -> ir.Value:
    """Make room for a new node between a value and its consumers.

    The value gets `inner_name`. The result takes over its name, its consumers and its place among
    the graph's outputs. The caller must add the node that produces the result.
    """
    outer = make_value_like(value, get_name(value))
    value.replace_all_uses_with(outer, replace_graph_outputs=True)
    value.name = inner_name
    return outer


def override_binary_name(nodes: Iterable[ir.Node | None], old: str, new: str) -> None:
    """Tell the EPContext nodes among these that a tensor of their binary has a new name."""
    for node in nodes:
        if node is not None and node.op_type == "EPContext":
            overrides = node.attributes.get_string("io_name_overrides", "")
            in_binary = dict(re.findall("([^=;]+)=([^;]+);", overrides))
            in_binary[new] = in_binary.pop(old, old)
            overrides = "".join(f"{outer}={inner};" for outer, inner in in_binary.items())
            node.attributes.add(ir.AttrString("io_name_overrides", overrides))


def split_output(value: ir.Value, inner_name: str) -> ir.Value:
    """Split an output of the graph as `split_value` does, but leave its consumers alone."""
    consumers = value.consumers()
    override_binary_name([value.producer(), *consumers], get_name(value), inner_name)
    outer = split_value(value, inner_name)
    replace_inputs(consumers, {outer: value})
    return outer


def name_nodes(graph: ir.Graph) -> None:
    """Give each node a unique name, which the quantiser and messages need.

    Users' ranges.json files hold these names, so onnx-ir's NameFixPass cannot choose them.
    """
    taken = set()
    for number, node in enumerate(graph):
        if not node.name or node.name in taken:
            node.name = f"{node.name or node.op_type}_node{number}"
        taken.add(node.name)


def copy_with_outputs(model: ir.Model, names: Iterable[str]) -> ir.Model:
    """Return a copy of the model that has these values as its outputs, and shares its weights."""
    copy = model.clone()
    values = map_values(copy.graph)
    copy.graph.outputs[:] = [values[name] for name in names]
    return copy


def is_ours(node: ir.Node) -> bool:
    """Return whether a node is QDQ, an EPContext or one that the build added."""
    return node.op_type in (QUANTIZE, DEQUANTIZE, "EPContext") or get_name(node).startswith(ADDED)


def unwrap_operator(node: ir.Node) -> ir.Node:
    """Return the user's operator inside a wrapper of ours, or else the node itself."""
    if not is_ours(node):
        return node
    inside = (inner for body in list_subgraphs(node) for inner in body)
    return next((inner for inner in inside if not is_ours(inner)), node)


def label_node(node: ir.Node) -> str:
    """Return a node's name, or that of its output if it has none."""
    return node.name or get_name(node.outputs[0])


def describe_node(node: ir.Node) -> str:
    """Give a node's type and name, for a message."""
    return f"{node.op_type} '{label_node(node)}'"


def map_operator_outputs(graph: ir.Graph) -> dict[str, list[str]]:
    """Map the name of each of the user's operators to its outputs, after their QDQ pairs."""
    consumers = map_consumers(graph)

    def follow_qdq(value: ir.Value) -> ir.Value:
        quantizers = (node for node in consumers[value] if node.op_type == QUANTIZE)
        readers = (node for first in quantizers for node in consumers[first.outputs[0]])
        return next((node.outputs[0] for node in readers if node.op_type == DEQUANTIZE), value)

    operators = (node for node in graph if not is_ours(node) and node.op_type != "Constant")
    return {get_name(node): list_names(map(follow_qdq, node.outputs)) for node in operators}
