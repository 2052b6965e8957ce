"""A 16-bit MatMul on the NPU keeps only 8 bits of a computed second input, such as the keys.

So that input goes in as a high and a low byte, and the two products are added.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from npu_assets.boards.onnx import graphs, model_file
from npu_assets.boards.onnx.protos import ADDED, DEQUANTIZE, QUANTIZE
from npu_assets.boards.onnx.rewrites import has_static_shapes, read_shape

_UINT8_MIDDLE, _UINT16_MIDDLE = 128, 32768
_HIGH_BYTE_STEP = 257  # in 16-bit steps, so that 255 of them span the range
_LOW_BYTE_STEP = _HIGH_BYTE_STEP / 200  # it has room for the NPU's rounding of the high byte
_MAX_VALUES = 1 << 22  # a larger tensor overflows 8 MB of VTCM, and each pass over it would spill


class _Encoding(NamedTuple):
    scale: float
    zero_point: int
    dtype: str


def _read_uint16_encoding(node: ir.Node | None, op_type: str) -> _Encoding | None:
    found = model_file.read_encoding(node) if node and node.op_type == op_type else None
    return _Encoding(**found) if found and found.get("dtype") == "uint16" else None


def _is_worth_splitting(node: ir.Node) -> bool:
    if node.op_type != "MatMul" or not has_static_shapes(node):
        return False
    operands = graphs.get_input(node), graphs.get_input(node, 1)
    if any(value.is_initializer() or len(read_shape(value)) < 2 for value in operands):
        return False
    return all(math.prod(read_shape(value)) <= _MAX_VALUES for value in (*operands, *node.outputs))


def _split_second_input(graph: ir.Graph, matmul: ir.Node) -> None:
    """Rewrite a MatMul of a QDQ graph, if all that it reads and writes has 16 bits."""
    first, second = graphs.get_input(matmul), graphs.get_input(matmul, 1)
    readers = matmul.outputs[0].consumers()
    quantizer = readers[0] if len(readers) == 1 else None
    whole = _read_uint16_encoding(second.producer(), DEQUANTIZE)
    result = _read_uint16_encoding(quantizer, QUANTIZE)
    if not (quantizer and whole and result and _read_uint16_encoding(first.producer(), DEQUANTIZE)):
        return
    stem, domain = f"{ADDED}{matmul.name}", quantizer.domain

    def add(op_type: str, inputs: list[ir.Value], name: str) -> ir.Value:
        node = ir.node(op_type, inputs, name=f"{stem}/{name}")
        node.domain = domain if op_type in (QUANTIZE, DEQUANTIZE) else ""
        node.outputs[0].name = node.name
        graph.append(node)
        return node.outputs[0]

    def encode(value: ir.Value, encoding: _Encoding, name: str) -> ir.Value:
        scale = np.array(encoding.scale, np.float32)
        zero_point = np.array(encoding.zero_point, encoding.dtype)
        constants = [
            graphs.add_initializer(graph, f"{stem}/{name}/scale", scale),
            graphs.add_initializer(graph, f"{stem}/{name}/zero_point", zero_point),
        ]
        codes = add(QUANTIZE, [value, *constants], f"{name}/codes")
        return add(DEQUANTIZE, [codes, *constants], name)

    # The high byte keeps the input's own range: a symmetric one loses up to 16 dB on Hexagon v68.
    step, high_zero = whole.scale, round(whole.zero_point / _HIGH_BYTE_STEP)
    high = encode(second, _Encoding(step * _HIGH_BYTE_STEP, high_zero, "uint8"), "high")
    rest = add("Sub", [second, encode(high, whole, "high_uint16")], "rest")
    rest = encode(rest, _Encoding(step, _UINT16_MIDDLE, "uint16"), "low_uint16")
    low = encode(rest, _Encoding(step * _LOW_BYTE_STEP, _UINT8_MIDDLE, "uint8"), "low")
    # A product may have either sign where the sum has not, as before a folded Relu.
    signed = _Encoding(2 * result.scale, _UINT16_MIDDLE, "uint16")
    matmul.replace_input_with(1, high)
    products = [
        encode(matmul.outputs[0], signed, "high_product"),
        encode(add("MatMul", [first, low], "low_matmul"), signed, "low_product"),
    ]
    quantizer.replace_input_with(0, add("Add", products, "sum"))


def split_into_bytes(floats: ir.Graph, quantized: ir.Graph) -> None:
    """Rewrite the 16-bit MatMuls of two activations. The caller must sort `quantized` again."""
    names = {node.name for node in floats if _is_worth_splitting(node)}
    for matmul in [node for node in quantized if node.name in names]:
        _split_second_input(quantized, matmul)
