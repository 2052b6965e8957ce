"""Choosing the scale of each row of a weight matrix."""

import numpy as np

from npu_assets.models.tensors import Floats
from npu_assets.quantize.arithmetic import split_into_tiles

_TINY = 1e-12
_CACHED_VALUES = 1 << 16
_NEWTON_STEPS = 4
_FIRST_GUESS = 0.3  # times a row's RMS. Normal weights end near it, and heavier tails above it
_INT4_REACH = 7.5


def choose_int8_scales(weights: Floats) -> Floats:
    """Return the scales at which no weight is clipped."""
    scales: Floats = np.maximum(np.abs(weights).max(axis=1), _TINY) / 127
    return scales


def _balance(weights: Floats, importance: Floats, noise: float, reach: float) -> Floats:
    """Minimise noise * scale² + (|weight| - reach * scale)₊², which is convex, over each row."""
    sizes, total = np.abs(weights), importance.sum()
    scales: Floats = _FIRST_GUESS * np.sqrt(np.square(sizes) @ importance / total)
    for _ in range(_NEWTON_STEPS):
        is_clipped = (sizes > reach * scales[:, None]).astype(np.float32)
        curvature = noise * total + reach**2 * (is_clipped @ importance)
        scales = reach * ((is_clipped * sizes) @ importance) / curvature
    return np.maximum(scales, _TINY)


def choose_int4_scales(
    weights: Floats, importance: Floats, group: int = 0, reach: float = _INT4_REACH
) -> Floats:
    """Return the scales that balance each row's rounding noise against its clipping.

    `importance` weighs the inputs. A frame's offset divides the cell of its `group` by 16.
    """
    noise = 16 ** (-2 / group) / 12 if group else 1 / 12
    chunks = split_into_tiles(len(weights), max(1, _CACHED_VALUES // weights.shape[1]))
    return np.concatenate([_balance(weights[rows], importance, noise, reach) for rows in chunks])
