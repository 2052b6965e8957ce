"""Pictures enter a decoder as rows that take the place of their tokens' embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from npu_assets.models.rope import Tables
from npu_assets.models.tensors import Floats

CASES = "cases.json"
"""A folder of chats lists their tokens in this file. Chat n has its `ImageRows` in `<n>.npz`."""


@dataclass(frozen=True)
class ImageRows:
    """This holds all that the pictures of one token sequence add to it."""

    places: NDArray[np.intp]
    """The indices of the pictures' tokens."""
    rows: Floats
    """This is [places, levels, hidden size]. Level 0 is the embedding. DeepStack adds each further
    level i to the residual stream before layer i."""
    rope_positions: NDArray[np.int32]
    """The time, row and column of every slot of the context, for M-RoPE."""

    def save(self, path: Path) -> None:
        """Write the arrays to a .npz file."""
        np.savez(path, places=self.places, rows=self.rows, rope_positions=self.rope_positions)

    @classmethod
    def load(cls, path: Path) -> "ImageRows":
        """Read a file that `save` wrote."""
        with np.load(path) as arrays:
            return cls(**arrays)

    def embed(self, embedded: Floats) -> Floats:
        """Return a whole prompt's embeddings with the pictures' rows in their places."""
        result = embedded.copy()
        result[self.places] = self.rows[:, 0]
        return result

    def add_deepstack(self, hidden: Floats, layer: int) -> Floats:
        """Return a whole prompt's residual stream as it enters a layer."""
        if not 0 < layer < self.rows.shape[1]:
            return hidden
        result = hidden.copy()
        result[self.places] += self.rows[:, layer]
        return result

    def select_rope_rows(self, tables: Tables, axes: Sequence[int]) -> Tables:
        """Return tables in which each pair of channels goes by the position on its own axis."""
        positions = self.rope_positions[:, list(axes)]
        cos, sin = (np.take_along_axis(table, positions, axis=0) for table in tables)
        return cos, sin
