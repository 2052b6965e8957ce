"""A beam search chooses the offsets and codes of a frame's tile, for many outputs at once.

The frame is a tree code: a group's grid depends on its own offset and on all chosen before it.
Keeping eight paths through that tree leaves 13% less error at 4.5 bits than keeping the best one.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_assets.models.tensors import Floats
from npu_assets.quantize.arithmetic import round_and_saturate
from npu_assets.quantize.frames.frame import Frame
from npu_assets.quantize.widths import TILE

_PATHS = 8  # at most 16, which is one for each offset
_OFFSETS = np.arange(-8, 8, dtype=np.float32)
# The tables reach this many steps from zero, with this many rows to a step.
_TABLE_STEPS, _TABLE_ROWS_A_STEP = 16, 16
_TABLE_MIDDLE = _TABLE_STEPS * _TABLE_ROWS_A_STEP
# A key holds a candidate's cost above its path and its offset, so keys sort by cost and never tie.
_PATH_SHIFT, _COST_SHIFT, _FIELD_MASK = 4, 8, 15
# With these, the sum over a whole tile stays under a third of what a key can hold.
_COST_UNITS, _LARGEST_COST = 512, 1000

Keys = NDArray[np.int32]


class Tile(NamedTuple):
    """A tile is GPTQ's problem for 32 rotated inputs, with weights in steps."""

    weights: Floats
    """They are [inputs, outputs]."""
    owed: Floats
    """What each weight has to make up for the errors of later tiles."""
    feedback: Floats
    """How much of each later input's error an input makes up for."""
    importance: Floats
    """What an error of each input still costs after that."""


def _encode_costs(costs: Floats) -> Keys:
    return (np.minimum(costs, _LARGEST_COST) * _COST_UNITS).astype(np.int32) << _COST_SHIFT


def _tabulate_errors(shifts: Floats) -> Keys:
    """Return the squared error [inputs, targets, offsets] that rounding to nearest leaves."""
    rows = np.arange(-_TABLE_MIDDLE, _TABLE_MIDDLE, dtype=np.float32)
    targets = (rows + 0.5) / _TABLE_ROWS_A_STEP
    shifted = targets[:, None] - shifts[:, None, None] * _OFFSETS
    tables = _encode_costs(np.square(shifted - round_and_saturate(shifted, 4)))
    tables[0] += np.arange(len(_OFFSETS), dtype=np.int32)
    return tables


class FrameSearch:
    """This rounds tiles into one frame.

    Tables estimate the cost of all 16 offsets after every path, which is several times as quick as
    rounding with each. Only the candidates that are kept are rounded, input by input.
    """

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        pairs = zip(frame.shifts, frame.spans, strict=True)
        self._tables = [_tabulate_errors(shifts[span]) for shifts, span in pairs]

    def _choose_candidates(
        self, number: int, targets: Floats, costs: Floats
    ) -> tuple[NDArray[np.intp], Floats]:
        """Return the parent path and the offset of each new path, from [paths, outputs] old ones.

        As in Viterbi's algorithm, only the best parent of each offset competes.
        """
        paths, outputs = costs.shape
        rows = (targets * _TABLE_ROWS_A_STEP + _TABLE_MIDDLE).astype(np.intp)
        parents = _encode_costs(costs) | np.arange(paths, dtype=np.int32)[:, None] << _PATH_SHIFT
        keys = parents.repeat(len(_OFFSETS)).reshape(paths * outputs, -1)
        for table, own_rows in zip(self._tables[number], rows, strict=True):
            keys += table.take(own_rows, axis=0, mode="clip")
        best = np.sort(keys.reshape(paths, outputs, -1).min(axis=0))[:, :_PATHS].T.copy()
        parent_columns = (best >> _PATH_SHIFT & _FIELD_MASK) * outputs + np.arange(outputs)
        return parent_columns.ravel(), _OFFSETS.take(best.ravel() & _FIELD_MASK)

    def round(self, tile: Tile) -> tuple[Floats, Floats]:
        """Return the codes and then the offsets, as [inputs of the frame, outputs], and the errors.

        Like GPTQ, this goes from the last input to the first.
        """
        shifts, outputs = self.frame.shifts, tile.weights.shape[1]
        # A column is one output's path: the weights' errors so far, and then the offsets.
        paths = np.zeros((TILE + len(shifts), outputs), np.float32)
        effects = np.hstack([tile.feedback, -shifts.T])
        costs = np.zeros((1, outputs), np.float32)
        for number, span in enumerate(self.frame.spans):
            known, own = slice(span.stop, TILE + number), TILE + number
            size = span.stop - span.start
            targets = (effects[span, known] @ paths[known]).reshape(size, -1, outputs)
            targets += (tile.weights[span] + tile.owed[span])[:, None]
            costs -= costs.min(axis=0)
            parents, offsets = self._choose_candidates(
                number, targets.reshape(size, -1), costs / tile.importance[span].mean()
            )
            earlier, paths = paths, np.empty((len(paths), len(parents)), np.float32)
            earlier[known].take(parents, axis=1, out=paths[known], mode="clip")
            paths[own] = offsets
            residuals = _round_group(tile, span, shifts[: number + 1], paths)
            added = tile.importance[span] @ np.square(residuals, out=residuals)
            costs = (costs.take(parents) + added).reshape(-1, outputs)
        best = paths.take(costs.argmin(axis=0) * outputs + np.arange(outputs), axis=1)
        errors, offsets = best[:TILE], best[TILE:]
        codes = np.rint(tile.weights - errors - shifts.T @ offsets)
        return np.vstack([codes, offsets]), errors


def _round_group(tile: Tile, span: slice, shifts: Floats, paths: Floats) -> Floats:
    """Write the errors of a group into `paths`, and return what rounding left of each target."""
    size, outputs = span.stop - span.start, tile.weights.shape[1]
    offsets, later = paths[TILE : TILE + len(shifts)], slice(span.stop, TILE)
    moved = (shifts[:, span].T @ offsets).reshape(size, -1, outputs)
    np.subtract(tile.weights[span, None], moved, out=paths[span].reshape(moved.shape))
    targets = paths[span] + tile.feedback[span, later] @ paths[later]
    targets.reshape(moved.shape)[...] += tile.owed[span, None]
    for i in reversed(range(span.start, span.stop)):
        done, target = slice(i + 1, span.stop), targets[i - span.start]
        target += tile.feedback[i, done] @ paths[done]
        code = round_and_saturate(target, 4)
        paths[i] -= code
        target -= code
    return targets
