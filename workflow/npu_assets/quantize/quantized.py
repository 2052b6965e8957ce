"""The folder that quantisation writes and graph writing reads.

config.json             the checkpoint's own
embedding.safetensors   `embedding` rows, each with a scale
layer_<n>.safetensors   a layer's matrices, biases, head-norm gains and activation limits
head.safetensors        the `head` matrix and its limits
layers.json             error and bit widths by layer, for the report
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from npu_assets.models.tensors import Floats
from npu_assets.quantize.bit_allocation import stored_bits

LARGEST_BLOCK_STEP = 16
# Opens the names of the matrices and activations of an MLP's spike branch (see limits.py).
SPIKE = "spike_"
# The same for the loudest channels of a norm that ends a branch.
LOUD = "loud_"


@dataclass
class Matrix:
    """Symmetric integer weights [outputs, inputs], with a scale for each output.

    With `steps`, each block of inputs multiplies that scale by a whole number from 1 to 16: the
    NPU's low-power block quantisation (LPBQ).
    """

    codes: NDArray[np.int8]
    scales: Floats
    bits: int
    steps: NDArray[np.uint8] | None = None

    @property
    def block_scales(self) -> Floats:
        """[outputs, blocks]; a whole row is one block where there are no steps."""
        return self.scales[:, None] * (1 if self.steps is None else self.steps)

    @property
    def stored_bits(self) -> int:
        return stored_bits(self.codes.shape, self.bits, self.steps is not None)

    def values(self) -> Floats:
        scales = self.block_scales
        return (self.codes.reshape(*scales.shape, -1) * scales[..., None]).reshape(self.codes.shape)

    @classmethod
    def stacked(cls, parts: Sequence["Matrix"]) -> "Matrix":
        steps = [part.steps for part in parts if part.steps is not None]
        codes, scales = zip(*((part.codes, part.scales) for part in parts), strict=True)
        joined = np.concatenate(codes), np.concatenate(scales)
        return cls(*joined, parts[0].bits, np.concatenate(steps) if steps else None)

    def rows(self, rows: slice) -> "Matrix":
        steps = None if self.steps is None else self.steps[rows]
        return Matrix(self.codes[rows], self.scales[rows], self.bits, steps)


@dataclass
class Piece:
    """One file. A limit is the largest magnitude that an activation's encoding must hold."""

    matrices: dict[str, Matrix] = field(default_factory=dict)
    biases: dict[str, Floats] = field(default_factory=dict)
    gains: dict[str, Floats] = field(default_factory=dict)
    limits: dict[str, float] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        tensors: dict[str, NDArray[np.generic]] = {}
        for name, matrix in self.matrices.items():
            tensors[f"codes.{name}"], tensors[f"scales.{name}"] = matrix.codes, matrix.scales
            tensors[f"bits.{name}"] = np.array(matrix.bits, np.uint8)
            if matrix.steps is not None:
                tensors[f"steps.{name}"] = matrix.steps
        for kind, group in (("bias", self.biases), ("gain", self.gains), ("limit", self.limits)):
            tensors |= {f"{kind}.{name}": np.array(x, np.float32) for name, x in group.items()}
        save_file({name: np.asarray(x, order="C") for name, x in tensors.items()}, path)

    @classmethod
    def load(cls, path: Path) -> "Piece":
        tensors, piece = load_file(path), cls()
        for key in sorted(tensors):
            kind, name = key.split(".")
            if kind == "codes":
                scales, bits = tensors[f"scales.{name}"], int(tensors[f"bits.{name}"])
                steps = tensors.get(f"steps.{name}")
                piece.matrices[name] = Matrix(tensors[key], scales, bits, steps)
            elif kind == "limit":
                piece.limits[name] = float(tensors[key])
            elif kind in ("bias", "gain"):
                (piece.biases if kind == "bias" else piece.gains)[name] = tensors[key]
        return piece


def read_limits(path: Path) -> dict[str, float]:
    """A piece's limits, without reading its weights."""
    with safe_open(path, framework="numpy") as file:
        keys = [key for key in file.keys() if key.startswith("limit.")]  # noqa: SIM118
        return {key.removeprefix("limit."): float(file.get_tensor(key)) for key in keys}
