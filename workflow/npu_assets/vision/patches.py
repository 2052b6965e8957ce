"""A picture becomes a tower's inputs here, in NumPy. `wrapper.py` does the same in ONNX.

Patches are ordered cell by cell, so that a merger joins consecutive rows.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from npu_assets.models.rope import Tables
from npu_assets.models.tensors import Floats
from npu_assets.vision.towers.tower import Tower, TowerShape
from npu_runner.picture_input import Pixels


@dataclass(frozen=True)
class Patches:
    """These are a picture's patches, with the row and the column of each."""

    values: Floats
    rows: NDArray[np.intp]
    columns: NDArray[np.intp]

    def stretch_positions(self, table: Floats) -> Floats:
        """Stretch a square table bilinearly over the patches, and return each one's row."""

        def weigh(indices: NDArray[np.intp]) -> Floats:
            places = indices * (len(table) - 1) / max(indices.max(), 1)
            distances = np.abs(places[:, None] - np.arange(len(table)))
            return np.asarray(np.maximum(1 - distances, 0), np.float32)

        weights = weigh(self.rows)[:, :, None] * weigh(self.columns)[:, None, :]
        result: Floats = weights.reshape(len(weights), -1) @ table.reshape(len(table) ** 2, -1)
        return result

    def make_rope_tables(self, shape: TowerShape) -> Tables:
        """Return cosines and sines. Half the pairs turn with the row, and half with the column."""
        cos, sin = (
            np.concatenate([table[self.rows], table[self.columns]], axis=1)
            for table in make_axis_tables(shape)
        )
        return cos, sin

    def make_window_mask(self, side: int) -> Floats:
        """Return 0 for two patches of one window, and -1 for any others."""
        windows = self.rows // side * len(self.rows) + self.columns // side
        return np.asarray(windows[:, None] == windows, np.float32) - 1


def make_axis_tables(shape: TowerShape) -> Tables:
    """Return the cosines and sines of every position along one side of a picture."""
    pairs = shape.width // shape.heads // 4
    frequencies = [(shape.rope_theta or 1) ** (-pair / pairs) for pair in range(pairs)]
    phases = np.exp(1j * np.outer(np.arange(shape.patches), frequencies))
    return phases.real.astype(np.float32), phases.imag.astype(np.float32)


def cut_patches(pixels: Pixels, tower: Tower) -> Patches:
    """Normalise a picture, and cut it into patches. Pixels beyond the last whole cell are left."""
    shape, normalization = tower.shape, tower.normalization
    down, across = (side // shape.cell_size for side in pixels.shape[:2])
    kept = pixels[: down * shape.cell_size, : across * shape.cell_size]
    values = (kept * normalization.rescale_factor - normalization.mean) / normalization.std
    merge, size = shape.merge, shape.patch_size
    by_cell = values.reshape(down, merge, size, across, merge, size, 3).transpose(
        0, 3, 1, 4, 6, 2, 5
    )
    cell_row, cell_column, row, column = np.indices((down, across, merge, merge)).reshape(4, -1)
    flat = np.asarray(by_cell.reshape(len(row), -1), np.float32)
    return Patches(flat, cell_row * merge + row, cell_column * merge + column)
