"""Frame quantisation: a few extra inputs that let 4-bit weights land between their own steps.

A matrix's inputs are rotated in tiles of 32, which makes its weights nearly Gaussian. Each group of
rotated inputs then gets one more: a fixed weighted sum of that group and of all before it in the
tile. That input's 4-bit weight, the offset, shifts the grids of all the weights in its sum.

The NPU sees a plain matrix with a scale for each output. For the same bytes its error is up to a
third below that of block scales, which choose among only three or four useful steps with each byte.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np

from npu_assets.base import files
from npu_assets.models.tensors import Floats
from npu_assets.quantize.rotation import rotate
from npu_assets.quantize.widths import TILE

FRAMED = "_framed"
"""After a matrix's name, this names the activation that its frame makes."""
FRAMES = Path(__file__).with_suffix(".json")
"""`benchmarks/fit_frames.py` fits the frames in this file to standard normal weights."""


@dataclass(frozen=True, eq=False)
class Frame:
    """A frame says how the offsets of a tile move its weights' grids."""

    shifts: Floats
    """How many steps each unit of an offset adds to each weight, as [offsets, inputs]."""
    step: float
    """The best scale for standard normal weights."""

    @property
    def group(self) -> int:
        """The mean number of inputs to an offset."""
        return TILE // len(self.shifts)

    @cached_property
    def spans(self) -> list[slice]:
        """For each offset, the inputs that no later offset moves. They start at the tile's end."""
        stops = [len(np.trim_zeros(row, "b")) for row in self.shifts]
        return [slice(start, stop) for stop, start in pairwise([*stops, 0])]

    @cached_property
    def matrix(self) -> Floats:
        """The matrix that takes a tile of inputs to its rotated inputs and its offsets' sums."""
        rotation = rotate(np.eye(TILE, dtype=np.float32))
        sums = (rotation[:, None] * self.shifts).sum(axis=2)  # BLAS's last bits vary by host
        return np.hstack([rotation, sums])

    @property
    def gain(self) -> float:
        """A bound on the frame's outputs, in times the norm of its inputs."""
        return float(np.linalg.norm(self.matrix, axis=0).max())

    def apply(self, x: Floats) -> Floats:
        """Return the inputs that the NPU's matrix gets, from the model's own [tokens, channels]."""
        return (x.reshape(-1, TILE) @ self.matrix).reshape(len(x), -1)


@cache
def read_frame(group: int) -> Frame:
    """Return the frame that has an offset for every `group` inputs."""
    stored = files.read_json(FRAMES)[str(group)]
    rows = [np.array(row.split(), np.float32) for row in stored["thousandths"]]
    shifts = np.stack([np.pad(row, (0, TILE - len(row))) for row in rows]) / np.float32(1000)
    return Frame(shifts, stored["step"])
