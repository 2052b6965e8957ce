"""Writing quantised ONNX graphs, in which every operator stands between DQ and Q nodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from npu_assets.models.tensors import Floats
from npu_assets.quantize.arithmetic import copy_transposed
from npu_assets.quantize.frames.frame import read_frame
from npu_assets.quantize.quantized import QuantizedMatrix
from npu_assets.quantize.rounding import round_to_int8

_IR_VERSION, _OPSET = 10, 21
_INLINE_BYTES = 1024
_ALIGNMENT = 64


@dataclass(frozen=True)
class Encoding:
    """An encoding is an affine quantisation, in which real = (stored - zero_point) * scale."""

    scale: float
    zero_point: int
    dtype: type[np.uint8] | type[np.uint16] | type[np.float16] = np.uint16

    @property
    def onnx_type(self) -> int:
        """ONNX's number for the stored type."""
        return helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))

    def encode(self, values: Floats) -> NDArray[Any]:
        """Round real values to the stored type, and saturate them."""
        if self == FLOAT16:
            return values.astype(np.float16)
        stored = np.rint(values / np.float32(self.scale)) + self.zero_point
        return np.asarray(np.clip(stored, 0, 256 ** np.dtype(self.dtype).itemsize - 1), self.dtype)


def uint16_encoding(max_abs: float) -> Encoding:
    """Return the symmetric 16-bit encoding of [-max_abs, max_abs]."""
    return Encoding(max_abs / 32767, 32768)


def uint8_encoding(max_abs: float) -> Encoding:
    """Return the symmetric 8-bit encoding of [-max_abs, max_abs]."""
    return Encoding(max_abs / 127, 128, np.uint8)


UNIT_INTERVAL = Encoding(1 / 65536, 0)
CLOSED_UNIT_INTERVAL = Encoding(1 / 65535, 0)
"""This holds 1 exactly, so a product with it can leave a value as it is."""
SIGNED_UNIT_INTERVAL = uint16_encoding(1.01)
FLOAT16 = Encoding(1, 0, np.float16)
"""A tensor with this encoding is not quantised, and gets no DQ or Q node."""


@dataclass(frozen=True)
class Tensor:
    """This is an integer tensor of a graph, with its encoding."""

    name: str
    encoding: Encoding


class InitializerStore:
    """A store holds initializers by name, with the large ones in a file that graphs share."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.tensors: dict[str, TensorProto] = {}

    def add(self, name: str, values: NDArray[Any], *, is_int4: bool = False) -> str:
        """Store `values`, unless the name is taken, and return the name."""
        if name in self.tensors:
            return name
        kind = TensorProto.INT4 if is_int4 else helper.np_dtype_to_tensor_dtype(values.dtype)
        tensor = self.tensors[name] = TensorProto(name=name, dims=values.shape, data_type=kind)
        if values.ndim == 2 and not values.flags.c_contiguous:
            values = copy_transposed(values.T)
        data: NDArray[Any] = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        if is_int4:
            data = np.pad(data, (0, len(data) % 2))
            data = (data[::2] & 15) | (data[1::2] << 4)
        if len(data) <= _INLINE_BYTES:
            tensor.raw_data = data.tobytes()
            return name
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        place = {"location": Path(self._file.name).name, "offset": self._file.tell()}
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in (place | {"length": len(data)}).items():
            tensor.external_data.add(key=key, value=str(value))
        self._file.write(data.data)
        return name


class Graph:
    """This builds a QDQ graph. Its inner names begin with its own, to keep graphs apart."""

    def __init__(self, name: str, store: InitializerStore) -> None:
        self._name, self._store = name, store
        self._proto = onnx.GraphProto(name=name)
        self._dequantized: dict[str, str] = {}
        self._constants: dict[str, str] = {}
        self._framed: dict[tuple[Tensor, int, Encoding], Tensor] = {}

    def _node(self, kind: str, inputs: Sequence[str], output: str = "", **attributes: Any) -> str:
        name = f"{self._name}_{len(self._proto.node)}"
        node = helper.make_node(kind, inputs, [output or name], f"{name}_{kind}", **attributes)
        self._proto.node.append(node)
        return output or name

    def _small_constant(self, values: NDArray[Any]) -> str:
        key = f"{values.dtype.str}{values.shape}{values.tobytes().hex()}"
        if key not in self._constants:
            self._constants[key] = f"{self._name}_constant_{len(self._constants)}"
            self._proto.initializer.append(numpy_helper.from_array(values, self._constants[key]))
        return self._constants[key]

    def _parameters(self, encoding: Encoding) -> list[str]:
        scale = np.array(encoding.scale, np.float32)
        return [
            self._small_constant(scale),
            self._small_constant(np.array(encoding.zero_point, encoding.dtype)),
        ]

    def _dequantize(self, x: Tensor | str) -> str:
        if isinstance(x, str):
            return x
        if x.encoding == FLOAT16:
            return x.name
        if x.name not in self._dequantized:
            inputs = [x.name, *self._parameters(x.encoding)]
            self._dequantized[x.name] = self._node("DequantizeLinear", inputs)
        return self._dequantized[x.name]

    def _quantize(self, value: str, encoding: Encoding, name: str = "") -> Tensor:
        if encoding == FLOAT16:
            return Tensor(value, encoding)
        inputs = [value, *self._parameters(encoding)]
        return Tensor(self._node("QuantizeLinear", inputs, name), encoding)

    def integer_input(self, name: str, shape: Sequence[int]) -> str:
        """Declare an int32 input, and return its name."""
        self._proto.input.append(helper.make_tensor_value_info(name, TensorProto.INT32, shape))
        return name

    def input(self, name: str, shape: Sequence[int], encoding: Encoding) -> Tensor:
        """Declare a quantised input, unless it is declared already."""
        if all(value.name != name for value in self._proto.input):
            self._proto.input.append(helper.make_tensor_value_info(name, encoding.onnx_type, shape))
        return Tensor(name, encoding)

    def output(self, x: Tensor, name: str, shape: Sequence[int]) -> None:
        """Give `x` a public name. It must not be used afterwards."""
        for node in reversed(self._proto.node):
            if node.output[0] == x.name:
                node.output[0] = name
                break
            if node.input[0] == x.name:
                node.input[0] = name
        self._proto.output.append(helper.make_tensor_value_info(name, x.encoding.onnx_type, shape))

    def integers(self, *values: int) -> str:
        """Return the name of an int64 constant, such as a shape."""
        return self._small_constant(np.array(values, np.int64))

    def constant(self, name: str, stored: NDArray[Any], encoding: Encoding) -> Tensor:
        """Add a constant that is already encoded."""
        return Tensor(self._store.add(name, stored), encoding)

    def real_constant(self, name: str, values: Floats, encoding: Encoding | None = None) -> Tensor:
        """Add a constant, by default in the symmetric 16-bit encoding that just holds it."""
        encoding = encoding or uint16_encoding(max(float(np.abs(values).max()), 1e-6))
        return self.constant(name, encoding.encode(values), encoding)

    def number(self, value: float) -> Tensor:
        """Add a constant that holds one number exactly."""
        encoding = uint16_encoding(abs(value) or 1)
        return self.real_constant(f"number_{value}", np.array([value], np.float32), encoding)

    def weights(self, name: str, matrix: QuantizedMatrix) -> str:
        """Add a matrix as the second input of a MatMul, and return its dequantised name."""
        # Without an explicit zero point, the NPU reads 4-bit weights wrongly and says nothing.
        zeros = np.zeros(matrix.scales.shape, np.int8)
        is_int4 = matrix.bits == 4
        inputs = [
            self._store.add(name, matrix.codes.T, is_int4=is_int4),
            self._store.add(f"{name}_scale", matrix.scales),
            self._store.add(f"{name}_zero_point", zeros, is_int4=is_int4),
        ]
        return self._node("DequantizeLinear", inputs, "", axis=1)

    def apply_frame(self, x: Tensor, group: int, window: int, encoding: Encoding) -> Tensor:
        """Return the inputs of a matrix whose frame has this `group`. Matrices share them."""
        key = x, group, encoding
        if key not in self._framed:
            frame = read_frame(group).matrix
            weights = self.weights(f"frame_{group}", round_to_int8(frame.T))
            framed = self.op("MatMul", [self.reshape(x, 1, -1, len(frame)), weights], encoding)
            self._framed[key] = self.reshape(framed, 1, window, -1)
        return self._framed[key]

    def op(
        self, kind: str, inputs: Sequence[Tensor | str], encoding: Encoding, **attributes: Any
    ) -> Tensor:
        """Add an operator, between DQ nodes for its inputs and a Q node for its output."""
        value = self._node(kind, [self._dequantize(x) for x in inputs], **attributes)
        return self._quantize(value, encoding)

    def convert(self, x: Tensor, encoding: Encoding) -> Tensor:
        """Requantise to another encoding."""
        return self._quantize(self._dequantize(x), encoding)

    def rms_norm(
        self, x: Tensor, size: int, epsilon: float, encoding: Encoding, weight: float = 1
    ) -> Tensor:
        """Add an RMSNorm, with one weight for all channels, over a last axis of this size."""
        name = f"ones_{size}" if weight == 1 else f"ones_{size}_times_{weight}"
        ones = self.constant(
            name, np.full(size, 255, np.uint8), Encoding(weight / 255, 0, np.uint8)
        )
        operator = "SimplifiedLayerNormalization"
        return self.op(operator, [x, ones], encoding, axis=-1, epsilon=float(epsilon))

    def reshape(self, x: Tensor, *shape: int) -> Tensor:
        """Add a Reshape."""
        return self.op("Reshape", [x, self.integers(*shape)], x.encoding)

    def transpose(self, x: Tensor, *order: int) -> Tensor:
        """Add a Transpose."""
        return self.op("Transpose", [x], x.encoding, perm=order)

    def slice(self, x: Tensor, axis: int, start: int, stop: int) -> Tensor:
        """Add a Slice of one axis."""
        return self.op("Slice", [x, *map(self.integers, (start, stop, axis))], x.encoding)

    def split(self, x: Tensor, axis: int, length: int, parts: int) -> list[Tensor]:
        """Cut an axis of this length into equal slices."""
        size = length // parts
        if parts == 1:
            return [x]
        return [self.slice(x, axis, start, start + size) for start in range(0, length, size)]

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        """Add a Concat, unless there is only one part."""
        if len(parts) == 1:
            return parts[0]
        return self.op("Concat", parts, parts[0].encoding, axis=axis)

    def save(self, path: Path) -> None:
        """Write the model, with the inputs and initializers that it uses."""
        used = {name for node in self._proto.node for name in node.input}
        inputs = [value for value in self._proto.input if value.name in used]
        self._proto.ClearField("input")
        self._proto.input.extend(inputs)
        self._proto.initializer.extend(t for n, t in self._store.tensors.items() if n in used)
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(self._proto, opset_imports=opsets, ir_version=_IR_VERSION)
        path.write_bytes(model.SerializeToString())
