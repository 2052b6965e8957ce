"""This module reads what the workflow needs of a .tflite file, without LiteRT's packages."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from flatbuffers import flexbuffers, number_types
from flatbuffers.table import Table

from npu_assets.base.errors import BuildError
from npu_assets.boards.interface import BINARY, Interface
from npu_assets.qnn.metadata import Tensor

DISPATCH, DENSIFY = "DISPATCH_OP", 124
_TYPES = {
    0: "float32",
    1: "float16",
    2: "int32",
    3: "uint8",
    4: "int64",
    6: "bool",
    7: "int16",
    9: "int8",
    10: "float64",
    12: "uint64",
    15: "uint32",
    16: "uint16",
}
_QUANTIZED = ("uint8", "int8", "int16", "uint16")
_DAMAGE = (struct.error, LookupError, TypeError, ValueError, OverflowError, AssertionError)


class _Table:
    """A FlatBuffers table, whose fields go by their numbers in TensorFlow Lite's schema."""

    def __init__(self, data: bytes, position: int) -> None:
        self._data, self._table = data, Table(data, position)

    def _offset(self, field: int) -> int:
        return int(self._table.Offset(4 + 2 * field))

    def number(self, field: int, flags: type) -> int:
        return int(self._table.GetSlot(4 + 2 * field, 0, flags))

    def array(self, field: int, dtype: str) -> np.ndarray:
        if not (offset := self._offset(field)):
            return np.empty(0, dtype)
        size, start = self._table.VectorLen(offset), self._table.Vector(offset)
        return np.frombuffer(self._data, dtype, size, start)

    def text(self, field: int) -> str:
        return self.array(field, "u1").tobytes().decode()

    def child(self, field: int) -> "_Table | None":
        offset = self._offset(field)
        return (
            _Table(self._data, self._table.Indirect(self._table.Pos + offset)) if offset else None
        )

    def children(self, field: int) -> list["_Table"]:
        jumps = self.array(field, "<u4").tolist()
        start = self._table.Vector(self._offset(field)) if jumps else 0
        return [_Table(self._data, start + 4 * n + jump) for n, jump in enumerate(jumps)]


@dataclass(frozen=True)
class Dispatch:
    """A dispatch is a run of operators that was compiled to one graph of a context binary."""

    graph: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    binary: bytes

    def covers(self, model: Interface) -> bool:
        """Return whether this partition has exactly the model's inputs and outputs."""
        return (set(self.inputs), set(self.outputs)) == (set(model.inputs), set(model.outputs))


@dataclass(frozen=True)
class Model:
    """This summarises the first subgraph of a .tflite file."""

    interface: Interface
    operators: list[int | str]
    """A builtin operator's code, or a custom one's name."""
    dispatches: list[Dispatch]
    is_quantized: bool
    """Whether any activation is."""
    has_packed_weights: bool
    """Whether it is a float model with integer weights, as `Optimize.DEFAULT` makes."""
    is_dynamic: bool
    signatures: int
    aliases: dict[str, str]
    """From the name of an input's tensor to the name that the signature gives it."""
    names: list[str]
    """Those of all tensors, by index."""

    @property
    def signature_inputs(self) -> list[Tensor]:
        """These are the inputs by the names that people know: `x`, not `serving_default_x:0`."""
        return [
            tensor.model_copy(update={"name": self.aliases.get(tensor.name, tensor.name)})
            for tensor in self.interface.inputs
        ]

    @property
    def binary_names(self) -> dict[bytes, str]:
        """This names the file in a bundle for each context binary. Partitions may share one."""
        binaries = dict.fromkeys(dispatch.binary for dispatch in self.dispatches)
        if len(binaries) == 1:
            return dict.fromkeys(binaries, BINARY)
        return {binary: f"model_{number}.bin" for number, binary in enumerate(binaries)}


def _encoding(table: _Table) -> dict[str, float | int]:
    quantization = table.child(4)
    if _TYPES.get(table.number(1, number_types.Int8Flags)) not in _QUANTIZED or not quantization:
        return {}
    scale, zero = quantization.array(2, "<f4"), quantization.array(3, "<i8")
    if len(scale) != 1 or not scale[0]:
        return {}
    return {"scale": float(scale[0]), "zero_point": int(zero[0]) if len(zero) else 0}


def _tensor(table: _Table) -> Tensor:
    name, code = table.text(3), table.number(1, number_types.Int8Flags)
    if code not in _TYPES:
        raise BuildError(
            f"The model's '{name}' has a type that the NPU cannot handle. Convert the model with"
            " numeric tensors as inputs and outputs."
        )
    known = {"name": name, "dtype": _TYPES[code], "shape": table.array(0, "<i4").tolist()}
    return Tensor.model_validate(known | _encoding(table))


def _parse(data: bytes, file: str) -> Model:
    root = _Table(data, struct.unpack_from("<I", data)[0])
    codes: list[int | str] = [
        code.text(1)
        or max(code.number(0, number_types.Int8Flags), code.number(3, number_types.Int32Flags))
        for code in root.children(1)
    ]
    graph = root.children(2)[0]
    tensors, operators = graph.children(0), graph.children(3)
    kinds = [codes[operator.number(0, number_types.Uint32Flags)] for operator in operators]

    def listed(table: _Table, field: int) -> Iterator[_Table]:
        return (tensors[index] for index in table.array(field, "<i4").tolist() if index >= 0)

    def sides(table: _Table) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        return tuple(map(_tensor, listed(table, 1))), tuple(map(_tensor, listed(table, 2)))

    def dispatch(operator: _Table) -> Dispatch:
        options = flexbuffers.Loads(operator.array(5, "u1").tobytes())
        start, size = options["bytecode_offset"], options["bytecode_size"]
        if not 0 < size <= len(data) - start:
            raise ValueError("a context binary lies outside the file")
        return Dispatch(options["name"], *sides(operator), data[start : start + size])

    inputs, outputs = sides(graph)
    if not (inputs and outputs and operators):
        raise ValueError("it has no inputs, outputs or operators")
    signatures = root.children(7)
    is_quantized = any(_encoding(t) for operator in operators for t in listed(operator, 2))
    scales = (own.array(2, "<f4") for tensor in tensors if (own := tensor.child(4)))
    return Model(
        interface=Interface(file=file, inputs=inputs, outputs=outputs),
        operators=kinds,
        dispatches=[dispatch(op) for op, k in zip(operators, kinds, strict=True) if k == DISPATCH],
        is_quantized=is_quantized,
        has_packed_weights=not is_quantized and any(scale.any() for scale in scales),
        is_dynamic=any((tensor.array(7, "<i4")[1:] < 0).any() for tensor in listed(graph, 1)),
        signatures=len(signatures),
        aliases={
            tensors[entry.number(1, number_types.Uint32Flags)].text(3): entry.text(0)
            for signature in signatures[:1]
            for entry in signature.children(0)
        },
        names=[tensor.text(3) for tensor in tensors],
    )


def read_tflite(path: Path) -> Model:
    """Parse a .tflite file, and refuse one that is damaged or of another format."""
    data = path.read_bytes()
    if data[4:8] != b"TFL3":
        hint = "Use `source: onnx`" if path.suffix == ".onnx" else "Correct `path`"
        hint = "Run `git lfs pull`" if data.startswith(b"version https://git-lfs") else hint
        raise BuildError(f"{path.name} is not a LiteRT model. {hint}.")
    try:
        return _parse(data, path.name)
    except _DAMAGE as error:
        raise BuildError(
            f"{path.name} is not a whole LiteRT model. Copy or download it again."
        ) from error


def read_source(path: Path) -> Model:
    """Read a user's model, and refuse one that cannot be compiled and validated."""
    model = read_tflite(path)
    if model.dispatches:
        raise BuildError(f"{path.name} is already compiled. Give the model that it came from.")
    if model.is_dynamic:
        raise BuildError(
            f"{path.name} has dynamic shapes besides its batch size, and the NPU needs static"
            " ones. Convert it again with fixed input sizes."
        )
    if model.signatures > 1:
        raise BuildError(
            f"{path.name} has {model.signatures} signatures, and only one could be validated."
            " Convert each to a model of its own."
        )
    return model
