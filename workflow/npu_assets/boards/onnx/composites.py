"""This module restores composite operators, which ONNX Runtime expands on loading."""

import math

from onnx import GraphProto, ModelProto, NodeProto

from npu_assets.boards.onnx import graphs
from npu_assets.boards.onnx.versions import opset_of

_HARD_SWISH_OPSET = 14
_INNER = "_inlfunc_"  # starts the names of the values between the parts


def fuse_hard_swish(model: ModelProto) -> None:
    """Fuse x * HardSigmoid(x) into HardSwish.

    At fp16, the NPU gets x * HardSigmoid(x) wrong, and the one operator right.
    """
    if opset_of(model) < _HARD_SWISH_OPSET:
        return
    graph = model.graph
    read, kept = graphs.map_consumers(graph), {value.name for value in graph.output}
    for gate in [node for node in graph.node if node.op_type == "HardSigmoid"]:
        given, [x], [y] = graphs.attributes_of(gate), gate.input, gate.output
        is_sixth = math.isclose(given.get("alpha", 0), 1 / 6, rel_tol=1e-4)
        if is_sixth and given.get("beta", 0.5) == 0.5 and y not in kept and len(read[y]) == 1:
            [product] = read[y]
            if product.op_type == "Mul" and x in product.input:
                product.op_type, product.input[:] = "HardSwish", [x]
                graph.node.remove(gate)


def name_parts(graph: GraphProto, original: GraphProto) -> None:
    """Name the parts of an expanded operator after it, so that messages can point to it."""
    whole: dict[str, NodeProto] = {name: node for node in original.node for name in node.output}
    for node in original.node:
        if node.op_type == "Identity":  # it is gone, and has left its output to the node before
            whole[node.output[0]] = whole.get(node.input[0], node)
    for node in reversed(graph.node):
        if not node.name and (owner := whole.get(node.output[0])) is not None:
            inner = [name for name in (*node.input, *node.output) if name.startswith(_INNER)]
            whole |= dict.fromkeys(inner, owner)
            part = f"{owner.name or owner.output[0]} (part of a {owner.op_type})"
            if inner:
                node.name = part
            else:
                node.name = owner.name if node.op_type == owner.op_type else ""
