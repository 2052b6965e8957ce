"""This pass makes whole numbers exact where they leave the NPU as float32."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from npu_assets.boards.onnx import graphs
from npu_assets.boards.onnx.graphs import ADDED, make_added_node

# The NPU's conversion to float32 is up to two units off in the last place: 64 becomes 64.000015.
_RELATIVE_ERROR = 2.0**-20
SNAPPING = ("Round", "Sub", "Abs", "Mul", "Greater", "Where")
"""The kinds of node that do it, on the CPU."""


def snap_to_whole(graph: onnx.GraphProto, outputs: Sequence[onnx.ValueInfoProto]) -> None:
    """Round those values of the outputs that only the last bits keep from being whole."""
    inexact = {value.name: f"{value.name}_inexact" for value in outputs}
    graphs.rename_inside(graph, inexact)
    tolerance = numpy_helper.from_array(np.array(_RELATIVE_ERROR, np.float32), f"{ADDED}tolerance")
    graph.initializer.append(tolerance)
    for value in outputs:
        given = inexact[value.name]
        steps = ("nearest", "error", "distance", "size", "allowed", "is_fraction")
        nearest, error, distance, size, allowed, is_fraction = (f"{given}/{s}" for s in steps)
        graph.value_info.add(name=given, type=value.type)
        graph.node.extend(
            [
                make_added_node("Round", [given], nearest),
                make_added_node("Sub", [given, nearest], error),
                make_added_node("Abs", [error], distance),
                make_added_node("Abs", [nearest], size),
                make_added_node("Mul", [size, tolerance.name], allowed),
                make_added_node("Greater", [distance, allowed], is_fraction),
                make_added_node("Where", [is_fraction, given, nearest], value.name),
            ]
        )
        graph.node[-1].name = f"{ADDED}{given}/snapped"  # a Cast may yet take the output's name
