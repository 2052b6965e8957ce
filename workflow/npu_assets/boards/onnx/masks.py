"""This module bounds attention masks, whose huge negative values hide positions.

No 16-bit range holds both -3e38 and an attention score, and fp16 makes NaN of 0 * -3e38.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from npu_assets.boards.interface import Array
from npu_assets.boards.onnx import graphs
from npu_assets.boards.ranges import Range

FLOAT_FLOOR = -1e4
_CARRIERS = {"Add", "Cast", "Expand", "Flatten", "Mul", "Reshape", "Unsqueeze", "Where"}
_MARGIN = 16  # a masked position keeps at most e^-16 of a visible one's weight


def _trace_softmax_inputs(graph: ir.Graph) -> set[ir.Value]:
    """Return the values that reach a Softmax through operators that may carry a mask."""
    pending = [graphs.get_input(node) for node in graph if node.op_type == "Softmax"]
    reached = set()
    while pending:
        value = pending.pop()
        if value not in reached:
            reached.add(value)
            producer = value.producer()
            if producer and producer.op_type in _CARRIERS:
                pending += filter(None, producer.inputs)
    return reached


class Masks:
    """This class finds the constants that mask a Softmax's input, and can change their value."""

    def __init__(self, model: ir.Model) -> None:
        reached = _trace_softmax_inputs(model.graph)
        self._positions: dict[str, Array] = {}
        for value in filter(graphs.is_float_initializer, reached):
            constant = graphs.read_constant(value)
            if constant is not None and (constant <= FLOAT_FLOOR).any():
                self._positions[graphs.get_name(value)] = constant <= FLOAT_FLOOR
        masked, self._scores = set(self._positions), set[str]()
        for node in model.graph:
            inputs = graphs.list_names(node.inputs)
            if reached.intersection(node.outputs) and masked.intersection(inputs):
                masked.update(graphs.list_names(node.outputs))
                self._scores.update(inputs)
        self._scores -= masked

    def __bool__(self) -> bool:
        return bool(self._positions)

    def choose_floor(self, ranges: Mapping[str, Range]) -> float:
        """Return a mask value just low enough that the highest score, masked, loses to all."""
        spreads = (ranges[name][1] - ranges[name][0] for name in self._scores & ranges.keys())
        return max(FLOAT_FLOOR, -max(spreads, default=0.0) - _MARGIN)

    def set_floor(self, model: ir.Model, floor: float) -> None:
        """Write `floor` to every masked position of the model's mask constants."""
        for name, positions in self._positions.items():
            value = model.graph.initializers[name]
            assert value.const_value is not None
            bounded = np.where(positions, np.float32(floor), value.const_value.numpy())
            value.const_value = ir.tensor(bounded)
