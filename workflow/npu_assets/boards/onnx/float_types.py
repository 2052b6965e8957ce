"""These passes convert a model to float32, and restore its input and output types."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from npu_assets.base.errors import BuildError
from npu_assets.boards.interface import Interface
from npu_assets.boards.onnx import graphs
from npu_assets.boards.onnx.graphs import FLOAT
from npu_assets.qnn.metadata import Tensor

UNUSUAL = (ir.DataType.DOUBLE, ir.DataType.BFLOAT16)
"""ONNX Runtime has few kernels for these, and the NPU has none."""
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "stash_type")
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_MASK_FLOOR = -1e300


def _convert_tensor(tensor: ir.TensorProtocol, name: str) -> ir.TensorProtocol:
    values = tensor.numpy().astype(np.float64)
    too_large = np.isfinite(values) & (np.abs(values) > _FLOAT32_MAX)
    if (too_large & (np.abs(values) < -_MASK_FLOOR)).any():
        raise BuildError(
            f"The float64 constant '{name}' is too large for float32, the widest type that the NPU"
            " takes. Rescale that part of the model."
        )
    values = np.where(too_large, np.sign(values) * _FLOAT32_MAX, values)  # they stood for infinity
    return ir.tensor(values.astype(np.float32), name=tensor.name)


def _convert_attributes(node: ir.Node, dtypes: Collection[ir.DataType]) -> None:
    for name, attribute in list(node.attributes.items()):
        if attribute.is_ref():
            continue
        if attribute.type == ir.AttributeType.INT:
            if name in _TYPE_ATTRIBUTES and attribute.value in dtypes:
                node.attributes[name] = ir.AttrInt64(name, FLOAT)
        elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in dtypes:
            tensor = _convert_tensor(attribute.value, graphs.get_name(node.outputs[0]))
            node.attributes[name] = ir.AttrTensor(name, tensor)


def convert_to_float32(model: ir.Model, dtypes: Collection[ir.DataType]) -> dict[str, str]:
    """Convert every tensor of the types in `dtypes` to float32, in place.

    Return the types that inputs and outputs had. NumPy has no bfloat16 to give back.
    """
    io_types = {
        graphs.get_name(value): value.dtype.numpy().name
        for value in (*model.graph.inputs, *model.graph.outputs)
        if value.dtype and value.dtype in dtypes and value.dtype != ir.DataType.BFLOAT16
    }
    roots = [model.graph, *(function.graph for function in model.functions.values())]
    for graph in (each for root in roots for each in (root, *root.subgraphs())):
        for name, value in graphs.map_values(graph).items():
            if value.dtype in dtypes:
                value.dtype = FLOAT
            if value.const_value is not None and value.const_value.dtype in dtypes:
                value.const_value = _convert_tensor(value.const_value, name)
        for node in graph:
            _convert_attributes(node, dtypes)
    return io_types


def _cast_input(graph: ir.Graph, value: ir.Value, dtype: ir.DataType) -> None:
    name, consumers = graphs.get_name(value), value.consumers()
    inner = graphs.make_value_like(value, f"{name}_float32")
    graphs.override_binary_name(consumers, name, graphs.get_name(inner))
    graphs.replace_inputs(consumers, {value: inner})
    value.type = ir.TensorType(dtype)
    graphs.add_node(graph, "Cast", [value], inner, to=FLOAT)


def _cast_output(graph: ir.Graph, value: ir.Value, dtype: ir.DataType) -> None:
    outer = graphs.split_output(value, f"{value.name}_float32")
    outer.type = ir.TensorType(dtype)
    graphs.add_node(graph, "Cast", [value], outer, to=dtype)


def restore_io_types(
    model: ir.Model, interface: Interface, io_types: Mapping[str, str]
) -> Interface:
    """Cast each float32 input and output that `io_types` names, and return the new interface."""
    graph, restored = model.graph, set()
    for value in (*graph.inputs, *graph.outputs):
        name = graphs.get_name(value)
        if name in io_types and value.dtype == FLOAT:
            dtype = ir.DataType.from_numpy(np.dtype(io_types[name]))
            if value.is_graph_input():
                _cast_input(graph, value, dtype)
            else:
                _cast_output(graph, value, dtype)
            restored.add(name)
    graph.sort()

    def retype(tensor: Tensor) -> Tensor:
        if tensor.name not in restored:
            return tensor
        return tensor.model_copy(update={"dtype": io_types[tensor.name]})

    inputs, outputs = tuple(map(retype, interface.inputs)), tuple(map(retype, interface.outputs))
    return Interface(file=interface.file, inputs=inputs, outputs=outputs)
