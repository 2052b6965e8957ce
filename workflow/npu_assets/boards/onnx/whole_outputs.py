"""This pass makes whole numbers exact where they leave the NPU as float32."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from npu_assets.boards.onnx import graphs
from npu_assets.boards.onnx.protos import ADDED

# The NPU's conversion to float32 is up to two units off in the last place: 64 becomes 64.000015.
_RELATIVE_ERROR = 2.0**-20


def _snap_output(graph: ir.Graph, value: ir.Value, tolerance: ir.Value) -> None:
    inexact = f"{value.name}_inexact"
    result = graphs.split_output(value, inexact)
    nearest = graphs.add_node(graph, "Round", [value], f"{inexact}/nearest")
    error = graphs.add_node(graph, "Sub", [value, nearest], f"{inexact}/error")
    distance = graphs.add_node(graph, "Abs", [error], f"{inexact}/distance")
    size = graphs.add_node(graph, "Abs", [nearest], f"{inexact}/size")
    allowed = graphs.add_node(graph, "Mul", [size, tolerance], f"{inexact}/allowed")
    is_fraction = graphs.add_node(graph, "Greater", [distance, allowed], f"{inexact}/is_fraction")
    label = f"{ADDED}{inexact}/snapped"  # a Cast may yet take the output's name
    graphs.add_node(graph, "Where", [is_fraction, value, nearest], result, label)


def snap_to_whole(graph: ir.Graph, indices: Sequence[int]) -> None:
    """Round those values of these outputs that only the last bits keep from being whole."""
    if not indices:
        return
    relative_error = np.array(_RELATIVE_ERROR, np.float32)
    tolerance = graphs.add_initializer(graph, f"{ADDED}tolerance", relative_error)
    for index in indices:
        _snap_output(graph, graph.outputs[index], tolerance)
