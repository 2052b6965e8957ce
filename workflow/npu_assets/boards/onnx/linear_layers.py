"""This module finds an ONNX model's linear layers, and gives them their corrected weights."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from npu_assets.boards.interface import Array
from npu_assets.boards.linear_layers import Window, read_correction, to_codes
from npu_assets.boards.onnx import graphs
from npu_assets.boards.onnx.protos import DEQUANTIZE
from npu_assets.boards.ranges import Rounding


class OnnxLayer(NamedTuple):
    """This is a Conv, Gemm or MatMul with constant weights, as a `LinearLayer`."""

    node: ir.Node

    @property
    def input_name(self) -> str:
        """The name of the activation that it reads."""
        return graphs.get_name(self.node.inputs[0])

    @property
    def groups(self) -> int:
        """The number of groups of outputs, each with its own inputs."""
        return self.node.attributes.get_int("group", 1)

    @property
    def _weights(self) -> ir.TensorProtocol:
        tensor = graphs.get_input(self.node, 1).const_value
        assert tensor is not None
        return tensor

    @property
    def output_axis(self) -> int:
        """The axis of the stored weights that counts the outputs."""
        return 0 if self.node.op_type == "Conv" or self.node.attributes.get_int("transB") else 1

    @property
    def bias_use(self) -> tuple[ir.Node, int] | None:
        """The node and the index of the input that take the layer's constant bias, if it has one.

        A MatMul's bias is in the Add that alone reads its result.
        """
        node, index = self.node, 2
        if node.op_type == "MatMul":
            uses = list(node.outputs[0].uses())
            if len(uses) != 1 or uses[0].node.op_type != "Add" or node.outputs[0].is_graph_output():
                return None
            node, index = uses[0].node, 1 - uses[0].idx
        bias = node.inputs[index] if index < len(node.inputs) else None
        if bias is None or bias.const_value is None:
            return None
        is_scaled = any(node.attributes.get_float(name, 1) != 1 for name in ("alpha", "beta"))
        fits = bias.const_value.shape.numpy() == (self._weights.shape[self.output_axis],)
        return (node, index) if fits and not is_scaled else None

    @property
    def has_bias(self) -> bool:
        """Whether it has a constant bias, which can be corrected."""
        return self.bias_use is not None

    def read_matrix(self) -> Array:
        """Return the weights with a row for each output."""
        stored = np.moveaxis(self._weights.numpy(), self.output_axis, 0)
        return np.ascontiguousarray(stored.reshape(len(stored), -1))

    def view_rows(self, inputs: Array) -> tuple[Array, int]:
        """Return what the matrix is multiplied with, and how many leading axes count its rows."""
        if self.node.op_type != "Conv":
            return inputs.reshape(-1, inputs.shape[-1]), 1
        kernel, attributes = self._weights.shape.numpy()[2:], graphs.get_attributes(self.node)
        ones = [1] * len(kernel)
        pads = np.reshape(attributes.get("pads", [0] * 2 * len(kernel)), (2, -1)).T.tolist()
        window = Window(
            kernel,
            attributes.get("strides", ones),
            attributes.get("dilations", ones),
            None if attributes.get("auto_pad", "").startswith("SAME") else pads,
        )
        return window.view_patches(inputs), inputs.ndim - 1


def find_layers(nodes: Iterable[ir.Node]) -> list[OnnxLayer]:
    """Return the layers among these nodes that multiply an activation with float weights."""
    layers = []
    for node in nodes:
        if node.op_type not in ("Conv", "Gemm", "MatMul") or node.domain:
            continue
        inputs, weights = graphs.get_input(node), graphs.get_input(node, 1)
        if inputs.is_initializer() or not graphs.is_float_initializer(weights):
            continue
        assert weights.const_value is not None
        is_matrix = len(weights.const_value.shape) == 2
        if node.op_type == "Conv" or (is_matrix and not node.attributes.get_int("transA", 0)):
            layers.append(OnnxLayer(node))
    return layers


def correct_biases(layers: Iterable[OnnxLayer], roundings: Mapping[str, Rounding]) -> None:
    """Shift the biases of a float model that is about to be quantised."""
    for layer in layers:
        shift, use = read_correction(layer, roundings).bias_shift, layer.bias_use
        if shift is None or use is None:
            continue
        bias = graphs.get_input(*use)
        assert bias.const_value is not None and bias.graph is not None
        shifted = bias.const_value.numpy() + shift
        if len(bias.uses()) == 1:
            bias.const_value = ir.tensor(shifted)
        else:
            name = f"{bias.name}/{layer.node.name}"
            use[0].replace_input_with(use[1], graphs.add_initializer(bias.graph, name, shifted))


def correct_weights(
    quantized: ir.Graph, layers: Iterable[OnnxLayer], roundings: Mapping[str, Rounding]
) -> None:
    """Replace the nearest codes in a QDQ graph, on the scales that its quantiser chose."""
    nodes = {node.name: node for node in quantized}
    for layer in layers:
        weights = read_correction(layer, roundings).weights
        dequantizer = graphs.get_input(nodes[layer.node.name], 1).producer()
        if weights is None or dequantizer is None or dequantizer.op_type != DEQUANTIZE:
            continue
        codes, scales = graphs.get_input(dequantizer), graphs.read_constant(dequantizer.inputs[1])
        nearest = codes.const_value
        if nearest is not None and nearest.dtype == ir.DataType.INT8 and scales is not None:
            chosen = np.moveaxis(to_codes(weights, scales.reshape(-1, 1)), 0, layer.output_axis)
            codes.const_value = ir.tensor(
                np.ascontiguousarray(chosen).reshape(nearest.shape.numpy())
            )
