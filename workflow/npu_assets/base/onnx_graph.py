"""Writing small ONNX models, in a version that old and new runtimes both load."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

IR_VERSION = 10
OPSET = 21
_SCATTERING = 12, 24  # the first IR version and opset with TensorScatter
CONTRIB = "com.microsoft"

Shape = Sequence[int | str]


def element_type(dtype: DTypeLike) -> int:
    """Return ONNX's code for a NumPy data type."""
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


class Builder:
    """A builder collects an ONNX graph, node by node.

    Values are passed as their names. The names that it makes up start with "/".
    """

    def __init__(self, name: str) -> None:
        self.graph = onnx.GraphProto(name=name)

    def input(self, name: str, dtype: DTypeLike, shape: Shape) -> str:
        """Declare an input of the graph, and return its name."""
        self.graph.input.append(helper.make_tensor_value_info(name, element_type(dtype), shape))
        return name

    def output(self, name: str, dtype: DTypeLike, shape: Shape) -> str:
        """Declare an output of the graph, and return its name for a node to write to."""
        self.graph.output.append(helper.make_tensor_value_info(name, element_type(dtype), shape))
        return name

    def declare(self, name: str, dtype: DTypeLike, shape: Shape) -> str:
        """State the type of an inner value that ONNX cannot infer."""
        info = helper.make_tensor_value_info(name, element_type(dtype), shape)
        self.graph.value_info.append(info)
        return name

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None, name: str = "") -> str:
        """Add an initializer, and return its name."""
        name = name or f"/constant_{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def op(
        self, kind: str, *inputs: ArrayLike, out: str = "", name: str = "", **attributes: Any
    ) -> str:
        """Add a node with one output. An input that is no name becomes a constant."""
        label = f"/{kind}_{len(self.graph.node)}"
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        node = helper.make_node(kind, names, [out or label], name or label, **attributes)
        self.graph.node.append(node)
        return out or label

    def save(self, path: Path) -> None:
        """Write the graph as a model, at opset 21 unless one of its nodes needs a later one."""
        scatters = any(node.op_type == "TensorScatter" for node in self.graph.node)
        ir_version, opset = _SCATTERING if scatters else (IR_VERSION, OPSET)
        opsets = [helper.make_opsetid("", opset)]
        if any(node.domain == CONTRIB for node in self.graph.node):
            opsets.append(helper.make_opsetid(CONTRIB, 1))
        model = helper.make_model(
            self.graph, ir_version=ir_version, opset_imports=opsets, producer_name="npu-assets"
        )
        path.write_bytes(model.SerializeToString())
