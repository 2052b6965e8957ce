"""The folder that quantisation writes and graph writing reads.

config.json             the checkpoint's own
embedding.safetensors   `embedding` rows, each with a scale
layer_<n>.safetensors   a layer's matrices, biases, norm weights, parameters and ranges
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
from npu_assets.quantize.frames.frame import read_frame
from npu_assets.quantize.widths import Width


@dataclass
class QuantizedMatrix:
    """This holds symmetric integer weights, [outputs, inputs], with a scale for each output.

    With a `group`, the inputs are those that its frame makes, which are more than the model's.
    """

    codes: NDArray[np.int8]
    scales: Floats
    bits: int
    group: int = 0

    @property
    def width(self) -> Width:
        """The form in which the matrix is stored."""
        return Width(self.bits, self.group)

    @property
    def stored_bits(self) -> int:
        """The size of the codes and scales together."""
        return self.codes.size * self.bits + 8 * self.scales.nbytes

    def dequantize(self) -> Floats:
        """Return the weights that the codes stand for, on the model's own inputs."""
        weights: Floats = self.codes * self.scales[:, None]
        if not self.group:
            return weights
        frame = read_frame(self.group).matrix
        return (weights.reshape(-1, frame.shape[1]) @ frame.T).reshape(len(weights), -1)

    @classmethod
    def stack(cls, parts: Sequence["QuantizedMatrix"]) -> "QuantizedMatrix":
        """Join matrices along their outputs."""
        codes, scales = zip(*((part.codes, part.scales) for part in parts), strict=True)
        return cls(np.concatenate(codes), np.concatenate(scales), *parts[0].width)

    def rows(self, rows: slice) -> "QuantizedMatrix":
        """Return some of the outputs."""
        return QuantizedMatrix(self.codes[rows], self.scales[rows], *self.width)


@dataclass
class QuantizedLayer:
    """This holds the quantised tensors of a decoder layer, of the embedding or of the head.

    An activation's range is the largest magnitude that its encoding must hold.
    """

    matrices: dict[str, QuantizedMatrix] = field(default_factory=dict)
    biases: dict[str, Floats] = field(default_factory=dict)
    norm_weights: dict[str, Floats] = field(default_factory=dict)
    activation_ranges: dict[str, float] = field(default_factory=dict)
    parameters: dict[str, Floats] = field(default_factory=dict)

    @property
    def groups(self) -> dict[str, int]:
        """The group of each matrix's frame, which is 0 without one."""
        return {name: matrix.group for name, matrix in self.matrices.items()}

    def save(self, path: Path) -> None:
        """Write the layer as one safetensors file."""
        tensors: dict[str, NDArray[np.generic]] = {}
        for name, matrix in self.matrices.items():
            tensors[f"codes.{name}"], tensors[f"scales.{name}"] = matrix.codes, matrix.scales
            tensors[f"width.{name}"] = np.array(matrix.width, np.uint8)
        groups: dict[str, Mapping[str, Floats | float]] = {
            "bias": self.biases,
            "norm_weight": self.norm_weights,
            "parameter": self.parameters,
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
                scales, width = tensors[f"scales.{name}"], tensors[f"width.{name}"].tolist()
                layer.matrices[name] = QuantizedMatrix(tensors[key], scales, *width)
            elif kind == "range":
                layer.activation_ranges[name] = float(tensors[key])
            elif kind == "bias":
                layer.biases[name] = tensors[key]
            elif kind == "norm_weight":
                layer.norm_weights[name] = tensors[key]
            elif kind == "parameter":
                layer.parameters[name] = tensors[key]
        return layer


def read_activation_ranges(path: Path) -> dict[str, float]:
    """Return a saved layer's activation ranges, without reading its weights."""
    with safe_open(path, framework="numpy") as file:
        keys = [key for key in file.keys() if key.startswith("range.")]  # noqa: SIM118
        return {key.removeprefix("range."): float(file.get_tensor(key)) for key in keys}
