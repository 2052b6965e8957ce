"""Fit the 4-bit frames to standard normal weights, and print the error that each leaves."""

import argparse
from dataclasses import replace

import numpy as np

from measure import print_table
from npu_assets.base import files
from npu_assets.models.tensors import Floats
from npu_assets.quantize.frames.frame import FRAMES, Frame
from npu_assets.quantize.frames.search import FrameSearch, Tile
from npu_assets.quantize.widths import TILE

# For each group, how many of a tile's inputs each offset moves. The first groups are the smallest,
# since the search has few paths to choose among there.
_LENGTHS = {
    2: range(TILE, 0, -2),
    4: (32, 29, 25, 21, 17, 13, 9, 5),
    8: (32, 27, 20, 12),
    16: (32, 24),
    32: (32,),
}
_STEPS = [thousandths / 1000 for thousandths in range(270, 350, 5)]
_ROUNDS, _BATCHES_A_ROUND, _BATCH = 4, 60, 1024
_OVERRELAXATION = 8
_SIGN_STARTS, _SIGN_FLIPS = 4000, 1000


def _round(frame: Frame, weights: Floats) -> tuple[Floats, Floats]:
    """Round weights [inputs, outputs] in steps, and return their offsets and errors."""
    feedback, importance = np.eye(TILE, dtype=np.float32), np.ones(TILE, np.float32)
    codes, errors = FrameSearch(frame).round(Tile(weights, 0 * weights, feedback, importance))
    return codes[TILE:], errors


def _measure_error(frame: Frame, weights: Floats) -> float:
    return float(np.square(frame.step * _round(frame, weights / frame.step)[1]).mean())


def _draw_frame(group: int, random: np.random.Generator) -> Frame:
    """An offset starts with large shifts in its own group, and small ones before that."""
    is_moved = np.arange(TILE) < np.array(_LENGTHS[group])[:, None]
    is_own = is_moved & (np.arange(len(is_moved))[:, None] == is_moved.sum(axis=0) - 1)
    sizes = np.where(is_own, 0.45, 0.2 / np.sqrt(len(is_moved))) * is_moved
    signed = sizes * random.uniform(0.6, 1.4, sizes.shape) * random.choice([-1, 1], sizes.shape)
    return Frame(signed.astype(np.float32), step=0.31)


def _fit_shifts(frame: Frame, random: np.random.Generator) -> Frame:
    """Alternate between rounding a fresh batch, and a least-squares step on the shifts."""
    for rate in np.linspace(_OVERRELAXATION, 1, _BATCHES_A_ROUND, dtype=np.float32):
        weights = random.standard_normal((TILE, _BATCH), np.float32)
        offsets, errors = _round(frame, weights / frame.step)
        change = offsets @ errors.T / np.square(offsets).sum(axis=1, keepdims=True)
        frame = replace(frame, shifts=frame.shifts + rate * change * (frame.shifts != 0))
    return frame


def _fit(group: int, sample: Floats, random: np.random.Generator) -> Frame:
    frame = _draw_frame(group, random)
    for _ in range(_ROUNDS):
        frame = _fit_shifts(frame, random)
        others = [replace(frame, step=step) for step in _STEPS]
        frame = min(others, key=lambda other: _measure_error(other, sample))
    return frame


def _flip_signs(frame: Frame, random: np.random.Generator) -> Frame:
    """Keep the frame's entries small, so that no outlier input makes a large sum.

    The sign of an input's shifts hardly changes the error.
    """
    terms = (frame.matrix[:, None, :TILE] * frame.shifts).reshape(-1, TILE).T
    signs = random.choice(np.array([-1, 1], np.float32), (_SIGN_STARTS, TILE))
    peaks = np.abs(signs @ terms).max(axis=1)
    for _ in range(_SIGN_FLIPS):
        tried = np.where(random.random(signs.shape) < 2 / TILE, -signs, signs)
        new_peaks = np.abs(tried @ terms).max(axis=1)
        is_better = new_peaks < peaks
        signs[is_better], peaks[is_better] = tried[is_better], new_peaks[is_better]
    return replace(frame, shifts=frame.shifts * signs[peaks.argmin()])


def _describe(frame: Frame) -> dict[str, object]:
    rows = (np.trim_zeros(row, "b") for row in frame.shifts)
    thousandths = [" ".join(f"{1000 * shift:.0f}" for shift in row) for row in rows]
    return {"step": frame.step, "thousandths": thousandths}


def main() -> None:
    """Run the fit."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--starts", type=int, default=2, help="random starts for each frame")
    parser.add_argument("--write", action="store_true", help=f"replace {FRAMES.name}")
    arguments = parser.parse_args()
    random = np.random.default_rng(0)
    sample, unseen = (random.standard_normal((TILE, n), np.float32) for n in (4096, 16384))
    frames = {}
    for group in _LENGTHS:
        fits = [_fit(group, sample, random) for _ in range(arguments.starts)]
        frames[group] = _flip_signs(min(fits, key=lambda f: _measure_error(f, sample)), random)
    rows = [
        (str(group), f"{_measure_error(frame, unseen):.5f}", f"{np.abs(frame.matrix).max():.2f}")
        for group, frame in frames.items()
    ]
    print_table(("Inputs to an offset", "Squared error", "Largest entry"), rows)
    if arguments.write:
        files.write_json(FRAMES, {str(group): _describe(frame) for group, frame in frames.items()})


if __name__ == "__main__":
    main()
