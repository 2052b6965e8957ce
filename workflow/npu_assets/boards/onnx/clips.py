"""This module tracks the limits of Relu and Clip, which tools fold into activation ranges."""

import numpy as np
import onnx
from onnx import numpy_helper

from npu_assets.boards.onnx import graphs

_ENDLESS = 1e30


def find_clip_limits(graph: onnx.GraphProto) -> dict[str, tuple[float, float]]:
    """Map the output of each Relu, and of each Clip with constant limits, to those limits."""
    constants, found = {tensor.name: tensor for tensor in graph.initializer}, {}
    for node in graph.node:
        if node.op_type == "Relu":
            found[node.output[0]] = 0.0, np.inf
        elif node.op_type == "Clip" and set(node.input[1:]) <= {"", *constants}:
            limits = graphs.attributes_of(node) | {
                key: float(numpy_helper.to_array(constants[name]).item())
                for key, name in zip(("min", "max"), node.input[1:], strict=False)
                if name
            }
            found[node.output[0]] = limits.get("min", -np.inf), limits.get("max", np.inf)
    return found


def decompose_clips(graph: onnx.GraphProto) -> None:
    """Replace each Clip that excludes zero with Max and Min.

    The compiler folds a Clip into the operator before it, and with that loses the limit nearer to
    zero, since every range holds zero.
    """
    limits = find_clip_limits(graph)
    floats = {t.name for t in graph.initializer if t.data_type == onnx.TensorProto.FLOAT}
    for node in list(graph.node):
        result = node.output[0]
        low, high = limits.get(result, (0, 0))
        ends = zip(("Max", "Min"), node.input[1:], (low, high), strict=False)
        steps = [(kind, name) for kind, name, end in ends if name in floats and abs(end) < _ENDLESS]
        if (low > 0 or high < 0) and steps:
            node.op_type, node.input[1:] = steps[0][0], [steps[0][1]]
            for kind, limit in steps[1:]:
                node.output[0] = f"{result}/raised"
                graph.node.append(graphs.make_added_node(kind, [node.output[0], limit], result))
                graph.node[-1].name = f"{node.name or result} (a Clip's upper limit)"
    graphs.sort_nodes(graph)
