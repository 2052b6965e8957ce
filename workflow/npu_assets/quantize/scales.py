"""Choosing the scale of each row of a weight matrix. `importance` weighs the matrix's inputs."""

import numpy as np

from npu_assets.models.tensors import Floats
from npu_assets.quantize.arithmetic import round_and_saturate, split_into_tiles
from npu_assets.quantize.frames.frame import Frame
from npu_assets.quantize.widths import ROUNDING_ERROR, Width

_TINY = 1e-12
_CACHED_VALUES = 1 << 16
_ROW_CLIPS = (1.0, 0.88, 0.78, 0.7, 0.63, 0.57, 0.51, 0.45)
_NORMAL_SIXTH_MOMENT = 15
_HEAVY_TAILS = 1.15  # a row whose spread is over this many times its RMS tries wider scales
_WIDENINGS = (1.0, 1.2, 1.45, 1.75, 2.1)
_LARGEST_CODE = 7.5  # halfway between 7 and 8, the largest codes of the two signs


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
        exact -= round_and_saturate(exact, 4)
        errors.append(np.square(exact, out=exact) @ importance * scales**2)
    best: Floats = np.choose(np.argmin(errors, axis=0), candidates)
    return best


def choose_int4_scales(weights: Floats, importance: Floats) -> Floats:
    """Return the scales with the least weighted error. They clip each row's rarest weights."""
    return np.concatenate([_search_int4_scales(rows, importance) for rows in _split_rows(weights)])


def _measure_spreads(weights: Floats, shares: Floats) -> Floats:
    peaks = np.maximum(np.abs(weights).max(axis=1), _TINY)
    squares = np.square(weights / peaks[:, None])
    moments = np.maximum((squares * np.square(squares)) @ shares / _NORMAL_SIXTH_MOMENT, _TINY)
    spreads: Floats = peaks * np.exp(np.log(moments) / 6)  # `cbrt` differs between C libraries
    return spreads


def _widen_for_outliers(weights: Floats, shares: Floats, scales: Floats, frame: Frame) -> Floats:
    """Return the multiple of each scale that best trades the frame's noise against clipping."""
    noise = ROUNDING_ERROR[Width(4, frame.group)] / frame.step**2
    candidates, errors = [scales * factor for factor in _WIDENINGS], []
    for wider in candidates:
        clipped = np.maximum(np.abs(weights) - _LARGEST_CODE * wider[:, None], 0)
        errors.append(np.square(clipped) @ shares + noise * np.square(wider))
    best: Floats = np.choose(np.argmin(errors, axis=0), candidates)
    return best


def _fit_frame_scales(weights: Floats, shares: Floats, frame: Frame) -> Floats:
    spreads = _measure_spreads(weights, shares)
    scales: Floats = np.maximum(frame.step * spreads, _TINY)
    is_heavy = spreads > _HEAVY_TAILS * np.sqrt(np.square(weights) @ shares)
    scales[is_heavy] = _widen_for_outliers(weights[is_heavy], shares, scales[is_heavy], frame)
    return scales


def choose_frame_scales(weights: Floats, importance: Floats, frame: Frame) -> Floats:
    """Return the scales of weights that are rotated in tiles: the frame's step times their spread.

    The spread of normal weights is their RMS. It comes from the sixth moment, so that it grows
    about as the best scale does where some tiles are larger than the rest.
    """
    shares = importance / importance.sum()
    return np.concatenate([_fit_frame_scales(rows, shares, frame) for rows in _split_rows(weights)])
