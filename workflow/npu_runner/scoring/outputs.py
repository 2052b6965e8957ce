"""One output of an ONNX or LiteRT model is measured against the reference, and held to limits."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_runner.scoring.labels import LabelCounts
from npu_runner.scoring.slices import SliceSums
from npu_runner.scoring.sqnr import to_decibels

Array = NDArray[Any]
Json = Mapping[str, Any]

LABEL_LIMITS = {"min_equal", "min_whole"}

_TOGETHER = 0.98
_FEW_DECISIONS, _SIGNIFICANCE = 32, 0.05
_LAST_BITS = 1e-6  # what the NPU's conversion to float32 adds


class Finding(NamedTuple):
    """A finding compares one measured figure with its limit."""

    key: str
    value: float
    limit: float
    words: str
    is_met: bool

    @property
    def error_ratio(self) -> float:
        """The error as a share of the most that the limit allows."""
        if self.key.endswith("_db"):
            return float(10 ** ((self.limit - self.value) / 10))
        return (1 - self.value) / max(1 - self.limit, 1e-9)


def _is_chance(count: int, share: float, limit: float) -> bool:
    """Tell whether a model just at the limit would often do this badly on so few decisions."""
    if count >= _FEW_DECISIONS:
        return False
    outcomes = range(round(share * count) + 1)
    odds = (math.comb(count, n) * limit**n * (1 - limit) ** (count - n) for n in outcomes)
    return sum(odds) > _SIGNIFICANCE


def _mask_slices(shape: Sequence[int], axis: int, places: Sequence[int]) -> Array:
    chosen = np.zeros(shape, bool)
    np.moveaxis(chosen, axis, 0)[places] = True
    return chosen


def _take_nearest_tie(right: Array, others: Array, found: Array) -> Array:
    """Values that a choice moves together, as a box's corners, are taken from one alternative."""
    moved = others != right
    rows = tuple(
        axis
        for axis, size in enumerate(right.shape)
        if moved.sum() >= _TOGETHER * size * moved.any(axis + 1).sum()
    )

    def measure_distance(values: Array) -> Array:
        return np.asarray(np.square(values - found).sum(axis=rows, keepdims=True))

    for other in others:
        right = np.where(measure_distance(other) < measure_distance(right), other, right)
    return right


class OutputScore:
    """This gathers one output's errors over the samples.

    `layout` says which slices are whole numbers, and which of those are labels.
    """

    def __init__(self, name: str, limits: Json, layout: Json | None) -> None:
        self.name, self.limits, self._layout = name, limits, layout
        self.cosine = 1.0
        """The lowest cosine similarity of any row."""
        self._energy = np.zeros(2)  # of the signal, and of the noise
        self._agreed: list[bool] = []
        self.labels = LabelCounts(name, layout["ranking_axis"] if layout else None)
        self._slices: dict[int, SliceSums] = {}
        self._whole = self._meant_whole = 0

    def _mask_labels(self, shape: Sequence[int]) -> Array:
        if not self._layout:
            return np.ones(shape, bool)
        places = self._layout["labels"] or self._layout["whole"]
        return _mask_slices(shape, self._layout["axis"], places)

    def _count_whole(self, right: Array, found: Array) -> None:
        assert self._layout
        meant = _mask_slices(right.shape, self._layout["axis"], self._layout["whole"])
        values = found[meant & (right == np.rint(right))]
        self._meant_whole += values.size
        self._whole += int(np.isclose(values, np.trunc(values), rtol=_LAST_BITS).sum())

    def add(self, right: Array, found: Array, mask: Array | None, ties: Array | None) -> None:
        """Add one sample. `mask` is zero at padding, and `ties` stacks other right answers."""
        counted = np.ones(right.shape, bool)
        if mask is not None and right.shape[:-1][: mask.ndim] == mask.shape:
            counted[mask == 0] = False
        if self.limits.get("min_whole"):
            self._count_whole(right, found)
        if self.limits.get("min_equal"):
            are_labels = self._mask_labels(right.shape)
            self.labels.add(right, found, counted & are_labels)
            if self.limits.keys() <= LABEL_LIMITS:
                return
        if ties is not None:
            right = _take_nearest_tie(right, ties.reshape(-1, *right.shape), found)
        if self.limits.get("min_equal") and not are_labels.all():
            found = np.where(are_labels, right, found)  # a wrong label is counted, and is no noise
        self._add_numbers(np.where(counted, right, 0), np.where(counted, found, 0), counted)

    def _add_numbers(self, right: Array, found: Array, counted: Array) -> None:
        noise = np.nan_to_num(np.square(found - right), nan=np.inf, posinf=np.inf)
        self._energy += np.square(right).sum(), noise.sum()
        if self.limits.get("min_slice_sqnr_db"):
            for axis in [axis for axis, size in enumerate(right.shape) if size > 1] or [0]:
                slices = self._slices.setdefault(axis, SliceSums(axis, right.shape[axis]))
                slices.add(right, noise, counted)
        right, found = (values[counted[..., 0]] for values in (right, found))
        norms = np.linalg.norm(right, axis=1), np.linalg.norm(found, axis=1)
        cosines = np.nan_to_num((right * found).sum(axis=1) / norms[0] / norms[1])
        self.cosine = float(cosines[norms[0] > 0].min(initial=self.cosine))
        best = np.take_along_axis(right, found.argmax(axis=1)[:, None], axis=1)
        self._agreed += (best[:, 0] == right.max(axis=1)).tolist()

    @property
    def sqnr_db(self) -> float:
        """The SQNR of the whole output."""
        return to_decibels(*self._energy)

    @property
    def top1(self) -> float:
        """The share of rows whose largest value is where the reference's is."""
        return float(np.mean(self._agreed or [False]))

    def _measure(self, by_spread: bool) -> Iterator[tuple[str, float, int | None, str]]:
        """Yield each limit's key, the value, the number of decisions in a share, and words."""
        ratio = self.sqnr_db
        yield "min_sqnr_db", ratio, None, f"{ratio:.1f} dB on '{self.name}'"
        yield "min_cosine", self.cosine, None, f"cosine {self.cosine:.4f}"
        yield "min_top1", self.top1, len(self._agreed), f"top-1 agreement {self.top1:.2f}"
        parts = [part for slices in self._slices.values() for part in slices.measure(by_spread)]
        if parts:
            worst, place = min(parts, key=lambda part: part[0])
            yield "min_slice_sqnr_db", worst, None, f"{worst:.1f} dB on {place} of '{self.name}'"
        if shares := list(self.labels.measure()):
            missed = (each for each in shares if each[0] < self.limits["min_equal"])
            yield "min_equal", *next(missed, shares[0])
        if self._meant_whole:
            share = self._whole / self._meant_whole
            words = f"{share:.1%} of the whole numbers in '{self.name}' whole"
            yield "min_whole", share, None, words

    def judge(self, by_spread: bool, is_excerpt: bool, group: str) -> Iterator[Finding]:
        """Yield a finding for each limit. On an excerpt, a miss that may be chance is excused."""
        for key, value, decisions, words in self._measure(by_spread):
            if not (limit := self.limits.get(key)):
                continue
            is_met, note = value >= limit, f"{key} is {limit:g}"
            if not is_met and is_excerpt and decisions and _is_chance(decisions, value, limit):
                is_met, note = True, f"{note}; on only {decisions}, this may be chance"
            if group:
                words += f" for {group}"
            if key != "min_whole":
                words += f" ({note})"
            yield Finding(key, value, limit, words, is_met)
