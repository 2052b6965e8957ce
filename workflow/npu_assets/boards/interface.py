"""These types describe a model's inputs and outputs, and the files of its bundle."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.bundle.manifest import MANIFEST, Manifest
from npu_assets.config.chips import Chip
from npu_assets.qnn.metadata import Graph, Metadata, Tensor

Array = NDArray[Any]
AS_IS = "as-is"
"""This is the precision of a model that came quantised."""
PREPARED = "prepared.json"
METADATA = "metadata.pb"
"""This file beside a prepared ONNX model has the source's metadata, which no compiler needs."""
BINARY = "model.bin"


class Interface(BaseModel):
    """An interface lists a model file's inputs and outputs, in the order of the source model."""

    file: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    def find_graph(self, binary: Metadata) -> Graph:
        """Return the model's graph in a binary that may hold it at several shapes."""
        shapes = {tensor.shape for tensor in self.inputs}
        fitting = (g for g in binary.graphs if all(t.shape in shapes for t in g.inputs))
        return next(fitting, binary.graphs[0])


class Offload(BaseModel):
    """An offload says how a model's operators are divided between the NPU and the CPU."""

    partitions: int = 1
    npu_operators: int | None = None
    cpu_operators: dict[str, int] = Field(default_factory=dict)
    """This counts them by type."""

    def describe_cpu_operators(self) -> str:
        """Describe the operators that fall back to the CPU, for a message."""
        count = sum(self.cpu_operators.values())
        total = "" if self.npu_operators is None else f" of {count + self.npu_operators}"
        kinds = ", ".join(f"{n} {kind}" for kind, n in sorted(self.cpu_operators.items()))
        return f"{count}{total} operators ({kinds})"


def _omit_if_empty() -> Any:
    return Field(default_factory=dict, exclude_if=lambda value: not value)


class Contents(BaseModel):
    """This is the `model` block of the manifest of an ONNX or LiteRT bundle."""

    portable: Interface
    """Any runtime can load this model."""
    compiled: Interface
    offload: Offload
    raised: dict[str, dict[str, str]] = _omit_if_empty()
    """For each precision above the base one, this maps its operators' names to their types."""
    operators: dict[str, int] = _omit_if_empty()
    """If some are raised, this counts the operators of each precision."""
    cast_ends: dict[str, str] = _omit_if_empty()
    """These are the types of the inputs and outputs that the CPU casts from or to float32."""


class Prepared(BaseModel):
    """This record describes the model that a prepare step leaves for the compiler."""

    precision: str
    model: Interface
    raised: dict[str, dict[str, str]] = _omit_if_empty()
    operators: dict[str, int] = _omit_if_empty()
    cast_ends: dict[str, str] = _omit_if_empty()
    whole_outputs: list[int] = Field(default_factory=list)
    """These are the indices of the outputs that may hold whole numbers."""


def read_prepared(folder: Path) -> Prepared:
    """Read prepared.json from the output folder of a prepare step."""
    return Prepared.model_validate(files.read_json(folder / PREPARED))


def parse_contents(manifest: Manifest) -> Contents:
    """Parse the `model` block of a manifest, and refuse one that is damaged."""
    try:
        return Contents.model_validate(manifest.model)
    except ValidationError as error:
        raise BuildError(f"The `model` block of {MANIFEST} is damaged.") from error


def is_quantized_here(precision: str) -> bool:
    """Return whether the build itself quantises the model, so that samples steer it."""
    return precision not in ("fp16", AS_IS)


def check_fp16(precision: str, chip: Chip) -> None:
    """Refuse fp16 for a chip whose NPU does not support it."""
    if precision == "fp16" and not chip.fp16:
        raise BuildError(
            f"A float model runs as fp16, which the NPU of {chip.name} does not have. Set"
            " `calibration` to quantise it, or choose a chip that has fp16."
        )


def to_real(values: Array, tensor: Tensor) -> Array:
    """Dequantise values with the tensor's scale and zero point, if it has them."""
    if tensor.scale is None:
        return values
    return ((values.astype(np.float64) - tensor.zero_point) * tensor.scale).astype(np.float32)


def to_stored(values: Array, tensor: Tensor) -> Array:
    """Convert real values to the tensor's type, quantising them if it has a scale."""
    if tensor.scale is None:
        return values.astype(tensor.dtype, copy=False)
    limits = np.iinfo(tensor.dtype)
    steps = np.rint(values.astype(np.float64) / tensor.scale) + tensor.zero_point
    stored: Array = steps.clip(limits.min, limits.max).astype(tensor.dtype)
    return stored


def describe_tensors(tensors: Sequence[Tensor]) -> str:
    """List the names, types and shapes of tensors, for a message."""
    return ", ".join(f"'{t.name}' ({t.dtype} {list(t.shape)})" for t in tensors)


def _to_c_name(name: str) -> str:
    return re.sub(r"\W", "_", name, flags=re.ASCII).lstrip("_")


def find_compiled_tensor(tensor: Tensor, compiled: Sequence[Tensor]) -> Tensor | None:
    """Find the binary's tensor for one of the model's.

    Qualcomm's converters make C names of them.
    """
    alike = [other for other in compiled if _to_c_name(other.name) == _to_c_name(tensor.name)]
    found = next((other for other in alike if other.name == tensor.name), next(iter(alike), None))
    if found and tensor.shape and found.shape != tensor.shape:
        raise BuildError(
            f"The compiler turned {describe_tensors([tensor])} into {describe_tensors([found])}."
            " Use `compiler: builtin`, which keeps the layout."
        )
    return found
