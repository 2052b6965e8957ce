"""One SQNR for a whole output hides its small channels, so slices get ratios of their own."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npu_runner.scoring.sqnr import to_decibels

Array = NDArray[Any]

_GAP, _SPAN, _FEW_SLICES = 4, 16, 32
_DEAD, _CONSTANT = 1e-6, 1e-10
_VALUES_FOR_SPREAD, _VALUES_FOR_ONE = 4, 32
_LOST_DB = 3.0
_MEAN_SCORE, _NOTABLE_SCORE = 0.1, 0.25
_RUNS_SHOWN = 6


def _format_ranges(indices: Array) -> str:
    indices = np.sort(indices)
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    words = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    if len(words) > _RUNS_SHOWN:
        words[_RUNS_SHOWN:] = ["…"]
    return ", ".join(words)


class SliceSums:
    """These are running sums over the samples, for each slice of an output along one axis."""

    def __init__(self, axis: int, size: int) -> None:
        self._axis = axis
        self._sums = np.zeros((5, size))
        self._low, self._high = np.zeros(size), np.zeros(size)

    def add(self, right: Array, noise: Array, counted: Array) -> None:
        """Add one sample's reference and squared error, both zero where not `counted`."""
        others = tuple(axis for axis in range(right.ndim) if axis != self._axis)
        terms = counted, right, np.square(right), noise, counted & (right == 0)
        self._sums += [term.sum(axis=others) for term in terms]
        self._low = np.minimum(self._low, right.min(axis=others))
        self._high = np.maximum(self._high, right.max(axis=others))

    def _group_slices(self) -> list[Array]:
        """Class scores, which are shares that are seldom high, stand apart at any size."""
        count, total, *_, zeros = self._sums
        are_shares = (self._low >= 0) & (self._high <= 1) & (count >= _VALUES_FOR_ONE)
        are_scores = are_shares & (total < _MEAN_SCORE * count) & (zeros < count / 2)
        if are_scores.all() or self._high[are_scores].max(initial=0) < _NOTABLE_SCORE:
            return self._group_by_size(np.arange(len(count)))
        return [np.flatnonzero(are_scores), *self._group_by_size(np.flatnonzero(~are_scores))]

    def _group_by_size(self, slices: Array) -> list[Array]:
        """Split slices into groups of like magnitude, such as a detector's boxes and its angles.

        Rare classes belong with the other shares, and dead channels with the rest of a layer.
        """
        count, zeros = self._sums[0], self._sums[4]
        peak = np.maximum(self._high, -self._low)
        order = slices[np.argsort(-peak[slices], kind="stable")]
        starts, top = [], peak[order[0]]
        for place in range(1, len(order)):
            before, own = peak[order[place - 1 : place + 1]]
            if own * _GAP < before or (len(order) <= _FEW_SLICES and own * _SPAN < top):
                starts.append(place)
                top = own
        first, *rest = np.split(order, starts)
        groups: dict[object, list[Array]] = {}
        is_rectified = zeros[first].sum() > 0.01 * count[first].sum()
        for number, part in enumerate((first, *rest)):
            is_dormant = is_rectified and zeros[part].sum() > 0.75 * count[part].sum()
            are_shares = self._low[part].min() >= 0 and self._high[part].max() <= 1
            if number and (is_dormant or peak[part[0]] <= _DEAD * peak[first[0]]):
                next(iter(groups.values())).append(part)
            else:
                groups.setdefault("shares" if are_shares else number, []).append(part)
        return [np.concatenate(group) for group in groups.values()]

    def measure(self, by_spread: bool) -> Iterator[tuple[float, str]]:
        """Yield each group's SQNR and place, then the same for any of its slices that are lost.

        With `by_spread`, the signal is the variation about the mean, where there is enough of it.
        """
        count, total, energy, noise, _ = self._sums
        means, has_own_mean = total / np.maximum(count, 1), count.max() >= _VALUES_FOR_SPREAD
        for part in self._group_slices():
            if not has_own_mean:
                means[part] = total[part].sum() / max(count[part].sum(), 1)
            spread = np.maximum(energy - means * (2 * total - means * count), 0)
            has_spread = by_spread and (has_own_mean or count[part].sum() >= _VALUES_FOR_ONE)
            varies = has_spread and spread[part].sum() > _CONSTANT * energy[part].sum()
            signal = (spread if varies else energy)[part]
            if signal.sum():
                yield to_decibels(signal.sum(), noise[part].sum()), self._describe_place(part)
                signal = np.maximum(signal, np.square(signal).sum() / signal.sum() / 4)
                lost = signal < noise[part] * 10 ** (_LOST_DB / 10)
                lost &= count[part] >= _VALUES_FOR_ONE
                if lost.any():
                    ratio = to_decibels(signal[lost].sum(), noise[part][lost].sum())
                    yield ratio, self._describe_place(part[lost])

    def _describe_place(self, slices: Array) -> str:
        if len(slices) == len(self._low):
            return "the spread"
        noun = "channels" if len(slices) > 1 else "channel"
        return f"{noun} {_format_ranges(slices)} along axis {self._axis}"
