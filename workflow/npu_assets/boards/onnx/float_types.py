"""These passes convert a model to float32, and restore its input and output types."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from npu_assets.base.errors import BuildError
from npu_assets.base.onnx_graph import element_type
from npu_assets.boards.interface import Interface
from npu_assets.boards.onnx import graphs

UNUSUAL = (TensorProto.DOUBLE, TensorProto.BFLOAT16)
"""ONNX Runtime has few kernels for these, and the NPU has none."""
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "stash_type")
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_MASK_FLOOR = -1e300


def _convert(tensor: TensorProto, name: str) -> None:
    values = numpy_helper.to_array(tensor).astype(np.float64)
    too_large = np.isfinite(values) & (np.abs(values) > _FLOAT32_MAX)
    if (too_large & (np.abs(values) < -_MASK_FLOOR)).any():
        raise BuildError(
            f"The float64 constant '{name}' is too large for float32, the widest type that the NPU"
            " takes. Rescale that part of the model."
        )
    values = np.where(too_large, np.sign(values) * _FLOAT32_MAX, values)  # they stood for infinity
    tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float32), tensor.name))


def to_float32(model: onnx.ModelProto, kinds: Collection[int]) -> dict[str, str]:
    """Convert every tensor of the types in `kinds` to float32, in place.

    Return the types that inputs and outputs had. NumPy has no bfloat16 to give back.
    """
    ends = {
        value.name: helper.tensor_dtype_to_np_dtype(kind).name
        for value in (*model.graph.input, *model.graph.output)
        if (kind := value.type.tensor_type.elem_type) in kinds and kind != TensorProto.BFLOAT16
    }
    for graph in graphs.all_graphs(model.graph):
        for value in (*graph.input, *graph.value_info, *graph.output):
            if value.type.tensor_type.elem_type in kinds:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
        for tensor in (tensor for tensor in graph.initializer if tensor.data_type in kinds):
            _convert(tensor, tensor.name)
    for function in model.functions:
        function.ClearField("value_info")
    for node in (*graphs.all_nodes(model.graph), *(n for f in model.functions for n in f.node)):
        for attribute in node.attribute:
            if attribute.name in _TYPE_ATTRIBUTES and attribute.i in kinds:
                attribute.i = TensorProto.FLOAT
            elif attribute.HasField("t") and attribute.t.data_type in kinds:
                _convert(attribute.t, node.output[0])
    return ends


def restore_io_types(
    model: onnx.ModelProto, interface: Interface, ends: Mapping[str, str]
) -> Interface:
    """Put a Cast at each of `ends` that is still float32, and return the new interface."""
    graph, inputs = model.graph, {value.name for value in model.graph.input}
    values = [
        value
        for value in (*graph.input, *graph.output)
        if value.name in ends and value.type.tensor_type.elem_type == TensorProto.FLOAT
    ]
    inner = {value.name: f"{value.name}_float32" for value in values}
    graphs.rename_inside(graph, inner)
    for value in values:
        graph.value_info.add(name=inner[value.name], type=value.type)
        kind = value.type.tensor_type.elem_type = element_type(ends[value.name])
        graph.node.append(
            graphs.make_added_node("Cast", [value.name], inner[value.name], to=TensorProto.FLOAT)
            if value.name in inputs
            else graphs.make_added_node("Cast", [inner[value.name]], value.name, to=kind)
        )
    graphs.sort_nodes(graph)
    sides = {
        side: tuple(
            tensor.model_copy(update={"dtype": ends[tensor.name]} if tensor.name in inner else {})
            for tensor in getattr(interface, side)
        )
        for side in ("inputs", "outputs")
    }
    return interface.model_copy(update=sides)
