"""Choosing the scale of each row of a weight matrix. `importance` weighs the matrix's inputs."""

import numpy as np

from npu_assets.models.tensors import Floats
from npu_assets.quantize.arithmetic import split_into_tiles

_TINY = 1e-12
_CACHED_VALUES = 1 << 16
_ROW_CLIPS = (1.0, 0.88, 0.78, 0.7, 0.63, 0.57, 0.51, 0.45)
_NORMAL_SIXTH_MOMENT = 15


def _split_rows(weights: Floats) -> list[Floats]:
    rows_at_once = max(1, _CACHED_VALUES // weights.shape[1])
    return [weights[rows] for rows in split_into_tiles(len(weights), rows_at_once)]


def choose_int8_scales(weights: Floats) -> Floats:
    """Return the scales at which no weight is clipped."""
    scales: Floats = np.maximum(np.abs(weights).max(axis=1), _TINY) / 127
    return scales


def _search_int4_scales(weights: Floats, importance: Floats) -> Floats:
    unclipped = np.maximum(np.maximum(weights.max(axis=1) / 7, weights.min(axis=1) / -8), _TINY)
    candidates, errors = [unclipped * clip for clip in _ROW_CLIPS], []
    for scales in candidates:
        exact = weights / scales[:, None]
        exact -= np.rint(exact).clip(-8, 7)
        errors.append(np.square(exact, out=exact) @ importance * scales**2)
    best: Floats = np.choose(np.argmin(errors, axis=0), candidates)
    return best


def choose_int4_scales(weights: Floats, importance: Floats) -> Floats:
    """Return the scales with the least weighted error. They clip each row's rarest weights."""
    return np.concatenate([_search_int4_scales(rows, importance) for rows in _split_rows(weights)])


def _measure_spreads(weights: Floats, importance: Floats) -> Floats:
    peaks = np.maximum(np.abs(weights).max(axis=1), _TINY)
    squares = np.square(weights / peaks[:, None])
    moments = (squares * np.square(squares)) @ importance / importance.sum()
    spreads: Floats = peaks * np.sqrt(np.cbrt(moments / _NORMAL_SIXTH_MOMENT))
    return spreads


def choose_frame_scales(weights: Floats, importance: Floats, step: float) -> Floats:
    """Return `step` times each row's spread, for weights that are rotated in tiles.

    The spread is the RMS of normal weights. It comes from the sixth moment, so that it grows about
    as the best scale does where some tiles are larger than the rest.
    """
    spreads = np.concatenate([_measure_spreads(rows, importance) for rows in _split_rows(weights)])
    return np.maximum(step * spreads, _TINY)
