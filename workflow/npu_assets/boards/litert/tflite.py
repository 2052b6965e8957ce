"""This module reads what the workflow needs of a .tflite file, without LiteRT's packages.

So `verify` and `doctor` work where those were never installed.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tflite as schema
from flatbuffers import flexbuffers, number_types

from npu_assets.base.errors import BuildError
from npu_assets.boards.interface import BINARY, Interface
from npu_assets.boards.litert.associated_files import check_archive_is_whole
from npu_assets.qnn.metadata import Tensor

DISPATCH = "DISPATCH_OP"
DENSIFY: int = schema.BuiltinOperator.DENSIFY
_NUMERIC = (
    *("bool", "float16", "float32", "float64", "int8", "int16", "int32", "int64"),
    *("uint8", "uint16", "uint32", "uint64"),
)
_TYPES = {getattr(schema.TensorType, name.upper()): name for name in _NUMERIC}
_QUANTIZED = ("uint8", "int8", "int16", "uint16")
_DAMAGE = (struct.error, LookupError, TypeError, ValueError, OverflowError, AssertionError)
_BUILTIN_CODE_SLOT = 10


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
    """Each is a builtin operator's code, or a custom one's name."""
    dispatches: list[Dispatch]
    is_quantized: bool
    """This says whether any activation is quantised."""
    has_packed_weights: bool
    """This is true of a float model with integer weights, as `Optimize.DEFAULT` makes."""
    is_dynamic: bool
    signatures: int
    aliases: dict[str, str]
    """This maps the name of an input's tensor to the name that the signature gives it."""
    names: list[str]
    """These are the names of all tensors, by index."""

    @property
    def may_lack_shapes(self) -> bool:
        """This is true if it has a custom operator, and an output with no shape."""
        has_custom = any(isinstance(kind, str) for kind in self.operators)
        return has_custom and any(not tensor.shape for tensor in self.interface.outputs)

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


def _read_vector(read_item: Callable[[int], Any], length: int) -> list[Any]:
    return [read_item(index) for index in range(length)]


def _decode(text: bytes | None) -> str:
    return (text or b"").decode()


def _read_operator_code(code: schema.OperatorCode) -> int | str:
    # LiteRT takes the greater of the two fields. `BuiltinCode()` ignores the newer one below 127,
    # and a writer may have set only that.
    newer = code._tab.GetSlot(_BUILTIN_CODE_SLOT, 0, number_types.Int32Flags)
    return _decode(code.CustomCode()) or int(max(newer, code.DeprecatedBuiltinCode()))


def _read_encoding(tensor: schema.Tensor) -> dict[str, float | int]:
    quantization = tensor.Quantization()
    if _TYPES.get(tensor.Type()) not in _QUANTIZED or not quantization:
        return {}
    if quantization.ScaleLength() != 1 or not quantization.Scale(0):
        return {}
    zero_point = quantization.ZeroPoint(0) if quantization.ZeroPointLength() else 0
    return {"scale": quantization.Scale(0), "zero_point": zero_point}


def _has_scale(tensor: schema.Tensor) -> bool:
    quantization = tensor.Quantization()
    return bool(quantization and quantization.ScaleLength() and quantization.ScaleAsNumpy().any())


def _has_dynamic_shape(tensor: schema.Tensor) -> bool:
    """Return whether any axis but the batch is dynamic."""
    signature = _read_vector(tensor.ShapeSignature, tensor.ShapeSignatureLength())
    return any(size < 0 for size in signature[1:])


def _describe_tensor(tensor: schema.Tensor) -> Tensor:
    name = _decode(tensor.Name())
    if tensor.Type() not in _TYPES:
        raise BuildError(
            f"The model's '{name}' has a type that the NPU cannot handle. Convert the model with"
            " numeric tensors as inputs and outputs."
        )
    shape = _read_vector(tensor.Shape, tensor.ShapeLength())
    fields = {"name": name, "dtype": _TYPES[tensor.Type()], "shape": shape}
    return Tensor.model_validate(fields | _read_encoding(tensor))


def _list_inputs(owner: Any, tensors: list[Any]) -> list[Any]:
    """Return the input tensors of a subgraph or an operator, without omitted ones."""
    indices = _read_vector(owner.Inputs, owner.InputsLength())
    return [tensors[index] for index in indices if index >= 0]


def _list_outputs(owner: Any, tensors: list[Any]) -> list[Any]:
    indices = _read_vector(owner.Outputs, owner.OutputsLength())
    return [tensors[index] for index in indices if index >= 0]


def _read_dispatch(operator: schema.Operator, tensors: list[Any], data: bytes) -> Dispatch:
    options = flexbuffers.Loads(bytes(operator.CustomOptionsAsNumpy()))
    start, size = options["bytecode_offset"], options["bytecode_size"]
    if not 0 < size <= len(data) - start:
        raise ValueError("a context binary lies outside the file")
    return Dispatch(
        graph=options["name"],
        inputs=tuple(map(_describe_tensor, _list_inputs(operator, tensors))),
        outputs=tuple(map(_describe_tensor, _list_outputs(operator, tensors))),
        binary=data[start : start + size],
    )


def _read_aliases(root: schema.Model, names: list[str]) -> dict[str, str]:
    if not root.SignatureDefsLength():
        return {}
    signature = root.SignatureDefs(0)
    entries = _read_vector(signature.Inputs, signature.InputsLength())
    return {names[entry.TensorIndex()]: _decode(entry.Name()) for entry in entries}


def _parse(data: bytes, file: str) -> Model:
    root = schema.Model.GetRootAs(data)
    codes = _read_vector(root.OperatorCodes, root.OperatorCodesLength())
    graph = _read_vector(root.Subgraphs, root.SubgraphsLength())[0]
    tensors = _read_vector(graph.Tensors, graph.TensorsLength())
    operators = _read_vector(graph.Operators, graph.OperatorsLength())
    kinds = [_read_operator_code(codes[operator.OpcodeIndex()]) for operator in operators]
    inputs = tuple(map(_describe_tensor, _list_inputs(graph, tensors)))
    outputs = tuple(map(_describe_tensor, _list_outputs(graph, tensors)))
    if not (inputs and outputs and operators):
        raise ValueError("it has no inputs, outputs or operators")
    activations = (tensor for operator in operators for tensor in _list_outputs(operator, tensors))
    is_quantized = any(map(_read_encoding, activations))
    compiled = (op for op, kind in zip(operators, kinds, strict=True) if kind == DISPATCH)
    names = [_decode(tensor.Name()) for tensor in tensors]
    return Model(
        interface=Interface(file=file, inputs=inputs, outputs=outputs),
        operators=kinds,
        dispatches=[_read_dispatch(operator, tensors, data) for operator in compiled],
        is_quantized=is_quantized,
        has_packed_weights=not is_quantized and any(map(_has_scale, tensors)),
        is_dynamic=any(map(_has_dynamic_shape, _list_inputs(graph, tensors))),
        signatures=root.SignatureDefsLength(),
        aliases=_read_aliases(root, names),
        names=names,
    )


def read_tflite(path: Path) -> Model:
    """Parse a .tflite file, and refuse one that is damaged or of another format."""
    data = path.read_bytes()
    if data[4:8] != b"TFL3":
        hint = "Use `source: onnx`" if path.suffix == ".onnx" else "Correct `path`"
        if data.startswith(b"version https://git-lfs"):
            hint = "Run `git lfs pull`"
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
    check_archive_is_whole(path)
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
