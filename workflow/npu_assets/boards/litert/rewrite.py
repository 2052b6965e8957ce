"""These passes put a .tflite model in the form that the tools assume, with equal results."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from npu_assets.boards.litert import packages
from npu_assets.boards.litert.interpreter import Runner
from npu_assets.boards.litert.tflite import DENSIFY, read_tflite
from npu_assets.boards.random_inputs import draw_samples


def _name_tensors(model: Any) -> None:
    """Give each tensor a unique name, since the quantiser tells them apart by it."""
    taken: set[bytes] = set()
    for tensor in (tensor for graph in model.subgraphs for tensor in graph.tensors):
        name = tensor.name or b"tensor"
        while name in taken:
            name += b"_%d" % len(taken)
        taken.add(name)
        tensor.name = name


def _densify(model: Any, source: Path, environment: Path) -> None:
    """Store sparse weights whole. The NPU has no DENSIFY, and would get a partition for each."""
    from ai_edge_litert.schema_py_generated import BufferT

    graph, runner = model.subgraphs[0], None
    for operator in list(graph.operators):
        if model.operatorCodes[operator.opcodeIndex].builtinCode == DENSIFY:
            if runner is None:
                runner = Runner(environment, source, keep_all=True, xnnpack=False)
                runner(next(draw_samples(read_tflite(source).interface.inputs, 1)))
            sparse, dense = graph.tensors[operator.inputs[0]], int(operator.outputs[0])
            sparse.sparsity, sparse.buffer = None, 0
            graph.tensors[dense].buffer = len(model.buffers)
            model.buffers.append(BufferT(data=runner.read_tensor(dense).ravel().view(np.uint8)))
            graph.operators.remove(operator)


def _unpack_weights(model: Any) -> None:
    """Store the integer weights of a float model as floats. The NPU has no operator for the mix."""
    from ai_edge_litert import schema_py_generated as schema

    kinds = schema.TensorType
    for tensor in (tensor for graph in model.subgraphs for tensor in graph.tensors):
        data, encoding = model.buffers[tensor.buffer].data, tensor.quantization
        if data is None or encoding is None or encoding.scale is None or tensor.sparsity:
            continue
        if tensor.type == kinds.INT4:
            pairs = np.frombuffer(data, np.int8)
            codes = np.stack([pairs << 4 >> 4, pairs >> 4], axis=1).ravel()
        elif tensor.type in (kinds.INT8, kinds.UINT8):
            codes = np.frombuffer(data, np.int8 if tensor.type == kinds.INT8 else np.uint8)
        else:
            continue
        shape = [] if tensor.shape is None else list(tensor.shape)
        along = [-1 if axis == encoding.quantizedDimension else 1 for axis in range(len(shape))]
        along = along if -1 in along else [-1]
        zero = 0 if encoding.zeroPoint is None else np.reshape(encoding.zeroPoint, along)
        steps = codes[: math.prod(shape)].reshape(shape).astype(np.int64) - zero
        values = (steps * np.reshape(encoding.scale, along)).astype(np.float32)
        tensor.type, tensor.quantization, tensor.buffer = kinds.FLOAT32, None, len(model.buffers)
        model.buffers.append(schema.BufferT(data=values.ravel().view(np.uint8)))


def _convert_float16_weights(model: Any) -> None:
    """Store float16 weights as float32. Behind a DEQUANTIZE, they would pass for activations."""
    from ai_edge_litert import schema_py_generated as schema

    floats = {schema.TensorType.FLOAT16: np.float16, schema.TensorType.FLOAT32: np.float32}
    for graph in model.subgraphs:
        for operator in list(graph.operators):
            kind = model.operatorCodes[operator.opcodeIndex].builtinCode
            if kind != schema.BuiltinOperator.DEQUANTIZE:
                continue
            half = graph.tensors[operator.inputs[0]]
            data = model.buffers[half.buffer].data
            if half.type in floats and data is not None:
                single = np.frombuffer(data, floats[half.type]).astype(np.float32)
                graph.tensors[operator.outputs[0]].buffer = len(model.buffers)
                model.buffers.append(schema.BufferT(data=single.view(np.uint8)))
                graph.operators.remove(operator)
        used = {int(n) for operator in graph.operators for n in operator.inputs}
        used |= set(map(int, graph.outputs))
        for number, tensor in enumerate(graph.tensors):
            if tensor.type in floats and number not in used:
                tensor.buffer = 0
    kept = {tensor.buffer for graph in model.subgraphs for tensor in graph.tensors}
    kept |= {entry.buffer for entry in model.metadata or ()}
    for number, buffer in enumerate(model.buffers):
        if number not in kept:
            buffer.data = None


def _declare_shapes(model: Any, source: Path, environment: Path) -> None:
    """Write down the shapes that LiteRT gives a custom operator's results as it loads the model.

    A file has none for those of an SSD's TFLite_Detection_PostProcess.
    """
    shapes = Runner(environment, source, xnnpack=False).list_shapes()
    graph = model.subgraphs[0]
    for index in (index for operator in graph.operators for index in operator.outputs):
        graph.tensors[index].shape = shapes.get(index, graph.tensors[index].shape)


def rewrite(environment: Path, source: Path, target: Path) -> Any:
    """Write and return the model with dense weights, unique names and all shapes.

    Tensors keep their indices.
    """
    packages.attach(environment)
    from ai_edge_litert.tools import flatbuffer_utils

    model = flatbuffer_utils.read_model(str(source))
    for code in model.operatorCodes:  # in an old file, the quantiser would take all for ADD
        code.builtinCode = max(code.builtinCode, code.deprecatedBuiltinCode)
    _name_tensors(model)
    _densify(model, source, environment)
    summary = read_tflite(source)
    if summary.may_lack_shapes:
        _declare_shapes(model, source, environment)
    if summary.has_packed_weights:
        _unpack_weights(model)
    _convert_float16_weights(model)
    flatbuffer_utils.write_model(model, str(target))
    return model
