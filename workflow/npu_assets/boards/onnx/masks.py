"""This module bounds attention masks, whose huge negative values hide positions.

No 16-bit range holds both -3e38 and an attention score, and fp16 makes NaN of 0 * -3e38.
"""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import numpy_helper

from npu_assets.boards.onnx import graphs
from npu_assets.boards.ranges import Range

FLOAT_FLOOR = -1e4
_CARRIERS = {"Add", "Cast", "Expand", "Flatten", "Mul", "Reshape", "Unsqueeze", "Where"}
_MARGIN = 16  # a hidden position keeps at most e^-16 of a visible one's weight


class Masks:
    """This class finds the constants that mask a Softmax's input, and can change their value."""

    def __init__(self, model: onnx.ModelProto) -> None:
        makers = graphs.map_producers(model.graph)
        pending = [node.input[0] for node in model.graph.node if node.op_type == "Softmax"]
        reached = set()
        while pending:
            if (name := pending.pop()) not in reached:
                reached.add(name)
                if name in makers and makers[name].op_type in _CARRIERS:
                    pending += makers[name].input
        self._hidden = {
            tensor.name: hidden
            for tensor in model.graph.initializer
            if tensor.name in reached and tensor.data_type == onnx.TensorProto.FLOAT
            if (hidden := numpy_helper.to_array(tensor) <= FLOAT_FLOOR).any()
        }
        masked, self._scores = set(self._hidden), set[str]()
        for node in model.graph.node:
            if reached.intersection(node.output) and masked.intersection(node.input):
                masked.update(node.output)
                self._scores.update(node.input)
        self._scores -= masked

    def __bool__(self) -> bool:
        return bool(self._hidden)

    def choose_floor(self, ranges: Mapping[str, Range]) -> float:
        """Return a mask value just low enough that the highest score, masked, loses to all."""
        spreads = (ranges[name][1] - ranges[name][0] for name in self._scores & ranges.keys())
        return max(FLOAT_FLOOR, -max(spreads, default=0.0) - _MARGIN)

    def set_floor(self, model: onnx.ModelProto, floor: float) -> None:
        """Write `floor` to every masked position of the model's mask constants."""
        for tensor in model.graph.initializer:
            if (hidden := self._hidden.get(tensor.name)) is not None:
                values = np.where(hidden, np.float32(floor), numpy_helper.to_array(tensor))
                tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
