"""This module restores composite operators, which ONNX Runtime expands on loading."""

import math

import onnx_ir as ir

from npu_assets.boards.onnx import graphs
from npu_assets.boards.onnx.versions import find_opset

_HARD_SWISH_OPSET = 14
_INNER = "_inlfunc_"  # starts the names of the values between the parts


def fuse_hard_swish(model: ir.Model) -> None:
    """Fuse x * HardSigmoid(x) into HardSwish.

    At fp16, the NPU gets x * HardSigmoid(x) wrong, and the one operator right.
    """
    if find_opset(model) < _HARD_SWISH_OPSET:
        return
    consumers = graphs.map_consumers(model.graph)
    for gate in [node for node in model.graph if node.op_type == "HardSigmoid"]:
        x, y = graphs.get_input(gate), gate.outputs[0]
        alpha, beta = gate.attributes.get_float("alpha", 0), gate.attributes.get_float("beta", 0.5)
        if not math.isclose(alpha, 1 / 6, rel_tol=1e-4) or beta != 0.5:
            continue
        if y.is_graph_output() or len(consumers[y]) != 1:
            continue
        [product] = consumers[y]
        if product.op_type == "Mul" and x in product.inputs:
            product.op_type = "HardSwish"
            graphs.set_inputs(product, [x])
            model.graph.remove(gate, safe=True)


def name_parts(graph: ir.Graph, original: ir.Graph) -> None:
    """Name the parts of an expanded operator after it, so that messages can point to it."""
    owners = {name: node for node in original for name in graphs.list_names(node.outputs)}
    for node in original:
        if node.op_type == "Identity":  # it is gone, and has left its output to the node before
            before = owners.get(graphs.get_name(node.inputs[0]), node)
            owners[graphs.get_name(node.outputs[0])] = before
    for node in reversed(graph):
        owner = owners.get(graphs.get_name(node.outputs[0]))
        if node.name or owner is None:
            continue
        names = graphs.list_names([*node.inputs, *node.outputs])
        if inner := [name for name in names if name.startswith(_INNER)]:
            owners |= dict.fromkeys(inner, owner)
            node.name = f"{graphs.label_node(owner)} (part of a {owner.op_type})"
        elif node.op_type == owner.op_type:
            node.name = owner.name
