"""The folder that quantisation writes and graph writing reads.

config.json             the checkpoint's own
embedding.safetensors   `embedding` rows, each with a scale
layer_<n>.safetensors   a layer's matrices, biases, norm weights and activation ranges
head.safetensors        the `head` matrix and its activation ranges
layers.json             error and bit widths by layer, for the report
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from npu_assets.models.tensors import Floats
from npu_assets.quantize.bit_allocation import count_stored_bits

LARGEST_BLOCK_STEP = 16


@dataclass
class QuantizedMatrix:
    """This holds symmetric integer weights, [outputs, inputs], with a scale for each output.

    With `steps`, each block of inputs multiplies that scale by a whole number from 1 to 16: the
    NPU's low-power block quantisation (LPBQ).
    """

    codes: NDArray[np.int8]
    scales: Floats
    bits: int
    steps: NDArray[np.uint8] | None = None

    @property
    def block_scales(self) -> Floats:
        """The scales as [outputs, blocks]. Without steps, a whole row is one block."""
        return self.scales[:, None] * (1 if self.steps is None else self.steps)

    @property
    def stored_bits(self) -> int:
        """The size of the codes and scales together."""
        return count_stored_bits(self.codes.shape, self.bits, self.steps is not None)

    def dequantize(self) -> Floats:
        """Return the weights that the codes stand for."""
        scales = self.block_scales
        return (self.codes.reshape(*scales.shape, -1) * scales[..., None]).reshape(self.codes.shape)

    @classmethod
    def stack(cls, parts: Sequence["QuantizedMatrix"]) -> "QuantizedMatrix":
        """Join matrices along their outputs."""
        steps = [part.steps for part in parts if part.steps is not None]
        codes, scales = zip(*((part.codes, part.scales) for part in parts), strict=True)
        joined = np.concatenate(codes), np.concatenate(scales)
        return cls(*joined, parts[0].bits, np.concatenate(steps) if steps else None)

    def rows(self, rows: slice) -> "QuantizedMatrix":
        """Return some of the outputs."""
        steps = None if self.steps is None else self.steps[rows]
        return QuantizedMatrix(self.codes[rows], self.scales[rows], self.bits, steps)


@dataclass
class QuantizedLayer:
    """This holds the quantised tensors of a decoder layer, of the embedding or of the head.

    An activation's range is the largest magnitude that its encoding must hold.
    """

    matrices: dict[str, QuantizedMatrix] = field(default_factory=dict)
    biases: dict[str, Floats] = field(default_factory=dict)
    norm_weights: dict[str, Floats] = field(default_factory=dict)
    activation_ranges: dict[str, float] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        """Write the layer as one safetensors file."""
        tensors: dict[str, NDArray[np.generic]] = {}
        for name, matrix in self.matrices.items():
            tensors[f"codes.{name}"], tensors[f"scales.{name}"] = matrix.codes, matrix.scales
            tensors[f"bits.{name}"] = np.array(matrix.bits, np.uint8)
            if matrix.steps is not None:
                tensors[f"steps.{name}"] = matrix.steps
        groups: dict[str, Mapping[str, Floats | float]] = {
            "bias": self.biases,
            "norm_weight": self.norm_weights,
            "range": self.activation_ranges,
        }
        for kind, group in groups.items():
            tensors |= {f"{kind}.{name}": np.array(x, np.float32) for name, x in group.items()}
        save_file({name: np.asarray(x, order="C") for name, x in tensors.items()}, path)

    @classmethod
    def load(cls, path: Path) -> "QuantizedLayer":
        """Read a file that `save` wrote."""
        tensors, layer = load_file(path), cls()
        for key in sorted(tensors):
            kind, name = key.split(".")
            if kind == "codes":
                scales, bits = tensors[f"scales.{name}"], int(tensors[f"bits.{name}"])
                steps = tensors.get(f"steps.{name}")
                layer.matrices[name] = QuantizedMatrix(tensors[key], scales, bits, steps)
            elif kind == "range":
                layer.activation_ranges[name] = float(tensors[key])
            elif kind == "bias":
                layer.biases[name] = tensors[key]
            elif kind == "norm_weight":
                layer.norm_weights[name] = tensors[key]
        return layer


def read_activation_ranges(path: Path) -> dict[str, float]:
    """Return a saved layer's activation ranges, without reading its weights."""
    with safe_open(path, framework="numpy") as file:
        keys = [key for key in file.keys() if key.startswith("range.")]  # noqa: SIM118
        return {key.removeprefix("range."): float(file.get_tensor(key)) for key in keys}
