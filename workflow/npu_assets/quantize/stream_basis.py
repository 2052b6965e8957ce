"""A rotation of a plain transformer's residual stream, which spreads its outlier channels.

Unlike a language model's, it leaves the vector of all ones where it is. So it keeps each row's mean
as well as its length, and commutes with a LayerNorm that has no weights.
"""

from functools import cache

import numpy as np

from npu_assets.models.tensors import Floats
from npu_assets.models.transformer import Linear, Norm
from npu_assets.quantize.rotation import rotate


@cache
def _find_mirror(width: int) -> Floats:
    """Return the unit normal of the reflection that takes the rotated ones back to themselves."""
    ones = np.ones(width, np.float32)
    normal = rotate(ones) - ones
    return np.asarray(normal / np.linalg.norm(normal), np.float32)


def rotate_rows(x: Floats, width: int) -> Floats:
    """Rotate each run of `width` values in the last axis."""
    mirror = _find_mirror(width)
    rows = rotate(x.reshape(-1, width))
    return np.asarray(rows - 2 * np.outer(rows @ mirror, mirror)).reshape(x.shape)


def rotate_writer(linear: Linear, width: int) -> Linear:
    """Return the layer that writes the same to the rotated stream."""
    return Linear(rotate_rows(linear.weight.T, width).T, rotate_rows(linear.bias, width))


def rotate_reader(norm: Norm, linear: Linear, width: int) -> Linear:
    """Return the layer that reads the same from the rotated stream, behind a norm with no weights.

    It may read several normalised rows side by side.
    """
    rows_read = linear.weight.shape[1] // len(norm.weight)
    gain, shift = np.tile(norm.weight, rows_read), np.tile(norm.bias, rows_read)
    return Linear(rotate_rows(linear.weight * gain, width), linear.bias + linear.weight @ shift)
