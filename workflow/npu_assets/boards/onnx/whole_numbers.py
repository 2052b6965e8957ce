"""This module says which ONNX operators make whole numbers, and which pass them on."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.external_data_helper import uses_external_data

from npu_assets.boards.interface import Array
from npu_assets.boards.onnx import graphs
from npu_assets.boards.whole_numbers import Operator, Role, Whole, trace_whole_numbers

Shapes = Mapping[str, Sequence[int]]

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


def _kind(element_type: int) -> str:
    return str(helper.tensor_dtype_to_np_dtype(element_type).kind)


def _choice(node: onnx.NodeProto, shapes: Shapes) -> Operator:
    axis = graphs.attributes_of(node).get("axis", -1 if node.op_type == "TopK" else 0)
    scores, indices = shapes.get(node.input[0]), shapes.get(node.output[-1])
    length = indices[axis] if indices and node.op_type == "TopK" else None
    return Operator("choose", [], node.output[-1:], scores[axis] if scores else None, length)


def _operators(node: onnx.NodeProto, shapes: Shapes, integers: set[str]) -> Iterator[Operator]:
    kind, inputs, outputs = node.op_type, list(node.input), list(node.output)
    attributes = graphs.attributes_of(node) if kind in ("Cast", "Resize") else {}
    if kind in ("ArgMax", "ArgMin", "TopK"):
        yield _choice(node, shapes)
    elif kind in _TESTS or (kind == "Cast" and _kind(attributes["to"]) == "b"):
        yield Operator("choose", [], outputs, choices=1)
    elif kind in ("NonMaxSuppression", "NonZero"):
        yield Operator("choose", [], outputs)
    elif kind == "Cast":
        is_rounding = _kind(attributes["to"]) in "iu" or inputs[0] in integers
        yield Operator("round" if is_rounding else "move", inputs, outputs)
    elif kind in ("Gather", "GatherElements", "GatherND"):
        yield Operator("look_up", inputs[:1], outputs, picker=inputs[1])
    elif kind == "Where":
        yield Operator("look_up", inputs[1:], outputs, picker=inputs[0])
    elif kind in ("ScatterElements", "ScatterND"):
        yield Operator("move", [inputs[0], inputs[2]], outputs)
    elif kind in _MOVING_ONE or (kind == "Resize" and attributes.get("mode") in (None, b"nearest")):
        yield Operator("move", inputs[:1], outputs)
    elif kind in ("CumSum", "ReduceSum"):
        yield Operator("sum", inputs[:1], outputs)
    elif kind in _ROLES:
        yield Operator(_ROLES[kind], inputs, outputs)


def _constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            constants[node.output[0]] = node.attribute[0].t
    return {name: tensor for name, tensor in constants.items() if not uses_external_data(tensor)}


def find_whole_numbers(graph: onnx.GraphProto) -> dict[str, Whole]:
    """Return the tensors that carry whole numbers to an output. The nodes must be in order."""
    types = {v.name: v.type.tensor_type for v in (*graph.input, *graph.value_info, *graph.output)}
    shapes = {name: [axis.dim_value for axis in own.shape.dim] for name, own in types.items()}
    integers = {n for n, own in types.items() if own.elem_type and _kind(own.elem_type) in "iub"}
    constants = _constants(graph)

    def constant(name: str) -> Array | None:
        if name not in constants or constants[name].data_type == onnx.TensorProto.STRING:
            return None
        return np.asarray(numpy_helper.to_array(constants[name]), np.float32)

    return trace_whole_numbers(
        [operator for node in graph.node for operator in _operators(node, shapes, integers)],
        constant,
        (value.name for value in graph.input if value.name in integers),
        [value.name for value in graph.output],
    )
