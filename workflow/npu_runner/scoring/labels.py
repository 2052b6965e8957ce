"""Labels, such as class indices and masks, are right or wrong, so they are counted."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_VALUES_FOR_LABEL = 16


def _tally(values: Array) -> Counter[float]:
    labels, counts = np.unique(values, return_counts=True)
    return Counter(dict(zip(labels.tolist(), counts.tolist(), strict=True)))


class LabelCounts:
    """This counts the labels that the reference gives, and those that the model gives too."""

    def __init__(self, name: str, ranking_axis: int | None) -> None:
        self._name, self._ranking_axis = name, ranking_axis
        self._wanted, self._matched = Counter[float](), Counter[float]()
        self._equal = 0

    def add(self, right: Array, found: Array, counted: Array) -> None:
        """Count one sample's labels, at the places that are `counted`."""
        found = np.trunc(found)  # as an application's int() reads it
        equal = counted & (found == right)
        self._equal += int(equal.sum())
        self._wanted.update(_tally(right[counted]))
        if self._ranking_axis is None:
            self._matched.update(_tally(right[equal]))
            return
        length = right.shape[self._ranking_axis]
        rows = (
            np.moveaxis(a, self._ranking_axis, -1).reshape(-1, length)
            for a in (right, found, counted)
        )
        for wanted, given, kept in zip(*rows, strict=True):
            self._matched.update(_tally(wanted[kept]) & _tally(given[kept]))

    @property
    def equal(self) -> float:
        """The plain share of labels that are equal, place by place."""
        return self._equal / self._wanted.total() if self._wanted else 1.0

    def measure(self) -> Iterator[tuple[float, int, str]]:
        """Yield each share that must meet the limit, with its number of decisions, and in words."""
        if not (total := self._wanted.total()):
            return
        share, words = self._matched.total() / total, f"{self.equal:.1%} equal in '{self._name}'"
        if self._ranking_axis is not None:  # a near tie only swaps two places
            words += f", and {share:.1%} in any order"
        yield share, total, words
        # An empty mask agrees with a sparse one nearly everywhere.
        common = max(self._wanted, key=self._wanted.__getitem__)
        others = total - self._matched[common]
        if others >= _VALUES_FOR_LABEL and self._wanted[common] > total / 2:
            wrong = total - self._matched.total()
            share = 1 - wrong / max(others, total / 1000)
            yield share, others, f"{words}, but {share:.1%} apart from the value {common:g}"
        for label, count in self._wanted.items():
            if count >= _VALUES_FOR_LABEL and (kept := self._matched[label] / count) < 0.5:
                yield kept, count, f"{words}, but {kept:.0%} of the value {label:g}"
