"""This module tracks the limits of Relu and Clip, which tools fold into activation ranges."""

import numpy as np
import onnx_ir as ir

from npu_assets.boards.onnx import graphs

_ENDLESS = 1e30


def find_bounds(node: ir.Node) -> tuple[float, float] | None:
    """Return the limits of a Relu, or of a Clip whose limits are constant."""
    if node.op_type == "Relu":
        return 0.0, np.inf
    if node.op_type != "Clip":
        return None
    limits = graphs.get_attributes(node)  # before opset 11, they were attributes
    for key, value in zip(("min", "max"), node.inputs[1:], strict=False):
        if value is not None:
            constant = graphs.read_constant(value)
            if constant is None:
                return None
            limits[key] = float(constant.item())
    return limits.get("min", -np.inf), limits.get("max", np.inf)


def decompose_clips(graph: ir.Graph) -> None:
    """Replace each Clip that excludes zero with Max and Min.

    The compiler folds a Clip into the operator before it, and with that loses the limit nearer to
    zero, since every range holds zero.
    """
    for clip in list(graph):
        low, high = find_bounds(clip) or (0, 0)
        if low <= 0 <= high:
            continue
        steps = [
            (op_type, value)
            for op_type, value, limit in zip(
                ("Max", "Min"), clip.inputs[1:], (low, high), strict=False
            )
            if value and graphs.is_float_initializer(value) and abs(limit) < _ENDLESS
        ]
        if not steps:
            continue
        clip.op_type, first_limit = steps[0]
        graphs.set_inputs(clip, [clip.inputs[0], first_limit])
        for op_type, second_limit in steps[1:]:
            y, label = clip.outputs[0], f"{graphs.label_node(clip)} (a Clip's upper limit)"
            result = graphs.split_value(y, f"{y.name}/raised")
            graphs.add_node(graph, op_type, [y, second_limit], result, label)
    graph.sort()
