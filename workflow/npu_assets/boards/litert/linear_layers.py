"""This module finds a LiteRT model's linear layers, and gives them their corrected weights."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tflite as schema

from npu_assets.boards.interface import Array
from npu_assets.boards.linear_layers import Window, read_correction, to_codes
from npu_assets.boards.ranges import Rounding

_KINDS = (schema.BuiltinOperator.CONV_2D, schema.BuiltinOperator.FULLY_CONNECTED)


class LitertLayer(NamedTuple):
    """This is a CONV_2D or FULLY_CONNECTED with constant weights, as a `LinearLayer`."""

    input_name: str
    weights_name: bytes
    weights: Array
    """Its axes are the outputs, any of a kernel, and the inputs."""
    bias: Any
    """This is the buffer of its bias, if it has one of its own."""
    options: Any
    groups: int

    @property
    def has_bias(self) -> bool:
        """Whether it has a constant bias, which can be corrected."""
        return self.bias is not None

    def read_matrix(self) -> Array:
        """Return the weights with a row for each output, and channels first within that."""
        return np.ascontiguousarray(np.moveaxis(self.weights, -1, 1).reshape(len(self.weights), -1))

    def view_rows(self, inputs: Array) -> tuple[Array, int]:
        """Return what the matrix is multiplied with, and how many leading axes count its rows."""
        if self.weights.ndim == 2:
            return inputs.reshape(-1, self.weights.shape[1]), 1
        options = self.options
        window = Window(
            self.weights.shape[1:3],
            (options.strideH, options.strideW),
            (options.dilationHFactor, options.dilationWFactor),
            None if options.padding == schema.Padding.SAME else [(0, 0)] * 2,
        )
        return window.view_patches(np.moveaxis(inputs, -1, 1)), 3


def find_layers(model: Any) -> list[LitertLayer]:
    """Return the layers that multiply an activation with float weights that only they read."""
    graph, layers = model.subgraphs[0], []
    read = [graph.tensors[n] for operator in graph.operators for n in operator.inputs if n >= 0]
    readers = Counter(tensor.buffer for tensor in read)

    def find_own_buffer(index: int) -> Any:
        tensor = graph.tensors[index]
        is_own = index >= 0 and readers[tensor.buffer] == 1
        is_float = tensor.type == schema.TensorType.FLOAT32
        buffer = model.buffers[tensor.buffer]
        return buffer if is_own and is_float and buffer.data is not None else None

    for operator in graph.operators:
        if model.operatorCodes[operator.opcodeIndex].builtinCode not in _KINDS:
            continue
        inputs, weights = (graph.tensors[index] for index in operator.inputs[:2])
        buffer = find_own_buffer(operator.inputs[1])
        if buffer and model.buffers[inputs.buffer].data is None:
            values = np.frombuffer(buffer.data, np.float32).reshape(weights.shape)
            bias = find_own_buffer(operator.inputs[2]) if len(operator.inputs) > 2 else None
            groups = int(inputs.shape[-1]) // values.shape[-1] if values.ndim == 4 else 1
            name, options = inputs.name.decode(), operator.builtinOptions
            layers.append(LitertLayer(name, weights.name, values, bias, options, groups))
    return layers


def correct_biases(layers: list[LitertLayer], roundings: Mapping[str, Rounding]) -> None:
    """Shift the biases of a float model that is about to be quantised."""
    for layer in layers:
        if (shift := read_correction(layer, roundings).bias_shift) is not None:
            layer.bias.data = (np.frombuffer(layer.bias.data, np.float32) + shift).view(np.uint8)


def correct_weights(
    quantized: Any, layers: list[LitertLayer], roundings: Mapping[str, Rounding]
) -> None:
    """Replace the nearest codes in a quantised model, on the scales that its quantiser chose."""
    tensors = {tensor.name: tensor for tensor in quantized.subgraphs[0].tensors}
    for layer in layers:
        weights, tensor = read_correction(layer, roundings).weights, tensors[layer.weights_name]
        if weights is not None and tensor.type == schema.TensorType.INT8:
            codes = to_codes(weights, np.reshape(tensor.quantization.scale, (-1, 1)))
            channels_first = codes.reshape(np.moveaxis(layer.weights, -1, 1).shape)
            stored = np.ascontiguousarray(np.moveaxis(channels_first, 1, -1))
            quantized.buffers[tensor.buffer].data = stored.ravel().view(np.uint8)
