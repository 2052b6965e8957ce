"""This module reads a user's ONNX file, and describes a model's inputs and outputs."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx import external_data_helper, numpy_helper
from onnx_ir.passes.common import RemoveInitializersFromInputsPass

from npu_assets.base.errors import BuildError
from npu_assets.boards.interface import Interface
from npu_assets.boards.onnx import graphs, storage
from npu_assets.boards.onnx.metadata import extract_metadata
from npu_assets.boards.onnx.protos import DEQUANTIZE, QUANTIZE, walk_graphs
from npu_assets.qnn.datatypes import DTYPE_OF_NAME
from npu_assets.qnn.metadata import Tensor

_INTEGER_OPERATORS = ("DynamicQuantize", "QLinear", "MatMulInteger", "ConvInteger", "QGemm")


class ModelFile(NamedTuple):
    """This is what a user's ONNX file holds."""

    model: ir.Model
    has_external_data: bool
    """This says whether the file has external data."""
    metadata: onnx.ModelProto


def _parse(path: Path) -> onnx.ModelProto:
    proto = onnx.ModelProto()
    try:
        proto.ParseFromString(path.read_bytes())
    except DecodeError:
        proto.Clear()
    if proto.graph.node and proto.graph.output and proto.opset_import:
        return proto
    with path.open("rb") as file:
        head = file.read(32)
    if head[4:8] == b"TFL3":
        raise BuildError(f"{path.name} is a LiteRT model, not ONNX. Use `source: litert`.")
    if head.startswith(b"version https://git-lfs"):
        raise BuildError(f"{path.name} is a Git LFS pointer, not a model. Run `git lfs pull`.")
    raise BuildError(f"{path.name} is not an ONNX model, or not a whole one. Correct `path`.")


def _check_operators(proto: onnx.ModelProto, file: str) -> None:
    for op_type in (node.op_type for graph in walk_graphs(proto.graph) for node in graph.node):
        if op_type == "EPContext":
            raise BuildError(f"{file} is already compiled. Give the model that it came from.")
        if op_type.startswith(_INTEGER_OPERATORS):
            raise BuildError(
                f"{file} is quantised with {op_type}, a form that the NPU cannot run. Give the"
                " float model, or one in QDQ form."
            )


def _check_io_types(graph: onnx.GraphProto) -> None:
    """Refuse inputs and outputs that are no tensors, before onnx-ir can fail on a map."""
    for value in (*graph.input, *graph.output):
        if value.type.WhichOneof("value") not in ("tensor_type", None):
            origin = ""
            for node in graph.node:
                if value.name in node.output:
                    origin = f", from {node.op_type} '{node.name or node.output[0]}',"
            raise BuildError(
                f"The model's '{value.name}'{origin} is no tensor, which the NPU cannot handle."
                " Export the model with numeric tensors as inputs and outputs; in skl2onnx,"
                " with options={'zipmap': False}."
            )


def _to_dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name, parts = sparse.values.name, (sparse.values, sparse.indices)
    remedy = "Export the model with dense weights."
    if any(map(external_data_helper.uses_external_data, parts)):
        raise BuildError(f"The sparse tensor '{name}' is external data. {remedy}")
    try:
        values, indices = map(numpy_helper.to_array, parts)
        dense = np.zeros(sparse.dims, values.dtype)
        if indices.ndim == 1:
            dense.flat[indices] = values
        else:
            dense[tuple(indices.T)] = values
    except (IndexError, TypeError, ValueError):
        raise BuildError(f"The sparse tensor '{name}' is damaged. {remedy}") from None
    return numpy_helper.from_array(dense, name)


def _densify_constants(proto: onnx.ModelProto) -> None:
    """Expand sparse constants, which onnx-ir cannot hold."""
    for graph in walk_graphs(proto.graph):
        graph.initializer.extend(map(_to_dense, graph.sparse_initializer))
        for node in graph.node:
            for attribute in node.attribute:
                if node.op_type == "Constant" and attribute.name == "sparse_value":
                    dense = _to_dense(attribute.sparse_tensor)
                    attribute.CopyFrom(onnx.helper.make_attribute("value", dense))


def read_model(path: Path) -> ModelFile:
    """Read a user's model with its weights attached, and refuse one that no NPU could run."""
    proto = _parse(path)
    _check_operators(proto, path.name)
    _check_io_types(proto.graph)
    _densify_constants(proto)
    proto.graph.ClearField("value_info")  # its shapes may not hold once the inputs are static
    metadata = extract_metadata(proto)
    for value in (*proto.graph.input, *proto.graph.output):
        # The bundle gets it back from `metadata`. A compile on AI Hub must not depend on it.
        value.type.ClearField("denotation")
    model = storage.from_proto(proto)
    RemoveInitializersFromInputsPass()(model)
    storage.undeclare_initializers(model.graph)
    if not model.graph.inputs:
        raise BuildError(f"{path.name} has no inputs. Export it again.")
    return ModelFile(model, storage.attach_weights(model, path.parent), metadata)


def is_quantized(model: ir.Model) -> bool:
    """Return whether activations are quantised. Quantised weights alone do not count."""
    return any(node.op_type == QUANTIZE for node in model.graph)


def read_encoding(node: ir.Node) -> dict[str, Any] | None:
    """Return the type, scale and zero point of a Q or DQ node, if it has one constant of each."""
    given = [value for value in node.inputs[1:] if value]
    constants = [array for array in map(graphs.read_constant, given) if array is not None]
    if len(constants) < len(given) or constants[0].size != 1:
        return None
    scale, *zero_point = constants
    encoding: dict[str, Any] = {"scale": float(scale.item())}
    if zero_point:
        encoding |= {"dtype": zero_point[0].dtype.name, "zero_point": int(zero_point[0].item())}
    return encoding


def name_dtype(value: ir.Value) -> str:
    """Return NumPy's name for the type of an input or output, if the NPU can handle it."""
    dtype = graphs.get_dtype(value)
    name = dtype.numpy().name if dtype else "no tensor"
    if name not in DTYPE_OF_NAME.values():
        raise BuildError(
            f"The model's '{value.name}' is {name.replace('object', 'text')}, which the NPU cannot"
            " handle. Export the model with numeric tensors as inputs and outputs."
        )
    return name


def _describe_tensor(graph: ir.Graph, value: ir.Value) -> Tensor:
    shape = [size for size in graphs.get_shape(value) if size > 0]
    fields = {"name": value.name, "dtype": name_dtype(value), "shape": shape}
    for node in graph:
        is_dequantizing = node.op_type == DEQUANTIZE and node.inputs[0] is value
        if is_dequantizing or (node.op_type == QUANTIZE and node.outputs[0] is value):
            fields |= read_encoding(node) or {}
            break
    return Tensor.model_validate(fields)


def describe_inputs(model: ir.Model) -> tuple[Tensor, ...]:
    """Describe the model's inputs, with their encodings if they are quantised."""
    return tuple(_describe_tensor(model.graph, value) for value in model.graph.inputs)


def describe_interface(model: ir.Model, file: str) -> Interface:
    """Describe the model's inputs and outputs, as those of `file`."""
    outputs = tuple(_describe_tensor(model.graph, value) for value in model.graph.outputs)
    return Interface(file=file, inputs=describe_inputs(model), outputs=outputs)
