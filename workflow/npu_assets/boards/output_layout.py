"""This module locates an output's whole numbers and labels, from the recorded samples."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from npu_assets.boards.interface import Array
from npu_assets.boards.whole_numbers import Whole

LABEL_SPAN = 16
"""Whole numbers that spread further are quantities, such as pixels, unless a choice made them."""


class Layout(BaseModel):
    """A layout lists an output's slices of whole numbers, such as a column of class ids."""

    axis: int
    whole: list[int]
    labels: list[int]
    """These of the whole slices must be equal, and not merely near."""
    is_all_labels: bool
    ranking_axis: int | None = None
    """A TopK has put them in order along this axis."""


def _read_recorded(folder: Path, key: str) -> Iterator[Array]:
    for path in folder.glob("model_*.npz"):
        with np.load(path) as arrays:
            yield np.atleast_1d(arrays[key]).astype(np.float64)


def _list_other_axes(values: Array, axis: int) -> tuple[int, ...]:
    return tuple(other for other in range(values.ndim) if other != axis)


def _choose_axis(is_whole: Array, is_used: Array) -> int:
    """Return the axis whose whole slices hold most. Rows of padding are zeros, and hold nothing."""

    def count_held(axis: int) -> tuple[int, int]:
        slices = is_whole.all(axis=_list_other_axes(is_whole, axis), keepdims=True)
        return int((slices & is_used).sum()), -is_whole.shape[axis]

    return max(range(is_whole.ndim), key=count_held)


def _is_full_sort(folder: Path, key: str, axis: int) -> bool:
    """Return whether every index is always there, so that a check in any order could never fail."""
    rows = (np.sort(np.moveaxis(values, axis, -1)) for values in _read_recorded(folder, key))
    return all((each == np.arange(each.shape[-1])).all() for each in rows)


def find_layout(folder: Path, key: str, whole: Whole) -> Layout | None:
    """Find the slices of a recorded output that are whole in every sample, if any are."""
    first = next(_read_recorded(folder, key))
    is_whole, low, high = np.ones(first.shape, bool), first, first
    for values in _read_recorded(folder, key):
        is_whole &= values == np.rint(values)
        low, high = np.minimum(low, values), np.maximum(high, values)
    is_used = (low != 0) | (high != 0)
    axis = _choose_axis(is_whole, is_used)
    others = _list_other_axes(first, axis)
    are_whole = is_whole.all(axis=others)
    if not are_whole.all():
        are_whole &= is_used.any(axis=others)  # a dead channel is no label
    if not are_whole.any():
        return None
    spans = high.max(axis=others) - low.min(axis=others)
    if are_whole.all():
        spans = np.full_like(spans, high.max() - low.min())
    are_labels = are_whole & (whole.are_labels | (spans <= LABEL_SPAN))
    candidates = range(first.ndim) if are_whole.all() else others
    ranked = [other for other in candidates if first.shape[other] == whole.ranking_length]
    is_ranked = ranked and whole.ranking_length != 1 and not _is_full_sort(folder, key, ranked[-1])
    return Layout(
        axis=axis,
        whole=np.flatnonzero(are_whole).tolist(),
        labels=np.flatnonzero(are_labels).tolist(),
        is_all_labels=bool(are_labels.all()),
        ranking_axis=ranked[-1] if is_ranked else None,
    )
