"""This module says which ONNX operators make whole numbers, and which pass them on."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from npu_assets.boards.interface import Array
from npu_assets.boards.onnx import graphs
from npu_assets.boards.whole_numbers import Operator, Role, Whole, trace_whole_numbers

_TESTS = (
    *("And", "Equal", "Greater", "GreaterOrEqual", "Hardmax", "Less", "LessOrEqual", "Not"),
    *("OneHot", "Or", "Sign", "Xor"),
)
_MOVING_ONE = (
    *("Abs", "Clip", "DepthToSpace", "Expand", "Flatten", "Identity", "MaxPool", "Neg", "Pad"),
    *("ReduceMax", "ReduceMin", "Relu", "Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze"),
    *("Tile", "Transpose", "Unsqueeze"),
)
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("Ceil", "Floor", "Round"), "round"),
    **dict.fromkeys(("Concat", "Max", "Min"), "move"),
    "Add": "add",
    "Sub": "add",
    "Mul": "multiply",
    "Div": "divide",
    "Mod": "modulo",
}


def _is_integer(value: ir.Value) -> bool:
    dtype = graphs.get_dtype(value)
    return dtype is not None and dtype.numpy().kind in "iub"


def _describe_choice(node: ir.Node) -> Operator:
    is_top_k = node.op_type == "TopK"
    axis = node.attributes.get_int("axis", -1 if is_top_k else 0)
    scores, indices = graphs.get_shape(graphs.get_input(node)), graphs.get_shape(node.outputs[-1])
    choices = scores[axis] if scores else None
    length = indices[axis] if indices and is_top_k else None
    return Operator("choose", [], graphs.list_names(node.outputs[-1:]), choices, length)


def _classify_node(node: ir.Node) -> Iterator[Operator]:
    kind, attributes = node.op_type, graphs.get_attributes(node)
    inputs, outputs = list(map(graphs.get_name, node.inputs)), graphs.list_names(node.outputs)
    cast_to = ir.DataType(attributes["to"]).numpy().kind if kind == "Cast" else None
    if kind in ("ArgMax", "ArgMin", "TopK"):
        yield _describe_choice(node)
    elif kind in _TESTS or cast_to == "b":
        yield Operator("choose", [], outputs, choices=1)
    elif kind in ("NonMaxSuppression", "NonZero"):
        yield Operator("choose", [], outputs)
    elif kind == "Cast":
        is_rounding = cast_to in ("i", "u") or _is_integer(graphs.get_input(node))
        yield Operator("round" if is_rounding else "move", inputs, outputs)
    elif kind in ("Gather", "GatherElements", "GatherND"):
        yield Operator("look_up", inputs[:1], outputs, picker=inputs[1])
    elif kind == "Where":
        yield Operator("look_up", inputs[1:], outputs, picker=inputs[0])
    elif kind in ("ScatterElements", "ScatterND"):
        yield Operator("move", [inputs[0], inputs[2]], outputs)
    elif kind in _MOVING_ONE or (kind == "Resize" and attributes.get("mode") in (None, "nearest")):
        yield Operator("move", inputs[:1], outputs)
    elif kind in ("CumSum", "ReduceSum"):
        yield Operator("sum", inputs[:1], outputs)
    elif kind in _ROLES:
        yield Operator(_ROLES[kind], inputs, outputs)


def find_whole_numbers(graph: ir.Graph) -> dict[str, Whole]:
    """Return the tensors that carry whole numbers to an output."""
    values = graphs.map_values(graph)

    def read_constant(name: str) -> Array | None:
        constant = graphs.read_constant(values.get(name))
        return None if constant is None else np.asarray(constant, np.float32)

    return trace_whole_numbers(
        [operator for node in graph for operator in _classify_node(node)],
        read_constant,
        graphs.list_names(value for value in graph.inputs if _is_integer(value)),
        graphs.list_names(graph.outputs),
    )
