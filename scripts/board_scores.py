"""How far a model's outputs are from the reference's. It travels with check_board.py."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Json = Mapping[str, Any]
Run = Callable[[Sequence[Array]], Sequence[Array]]

WHOLE = "model"
_EXACT_DB = 120.0
_GAP, _SPAN, _FEW_SLICES = 4, 16, 32
_DEAD, _CONSTANT = 1e-6, 1e-10
_VALUES_FOR_SPREAD, _VALUES_FOR_ONE, _VALUES_FOR_LABEL = 4, 32, 16
_LOST_DB = 3.0
_MEAN_SCORE, _NOTABLE_SCORE = 0.1, 0.25
_TOGETHER = 0.98
_RUNS_SHOWN = 6


def stored(values: Array, tensor: Json) -> Array:
    if tensor["scale"]:
        limits = np.iinfo(tensor["dtype"])
        steps = np.rint(values.astype(np.float64) / tensor["scale"]) + tensor["zero_point"]
        values = steps.clip(limits.min, limits.max)
    return values.astype(tensor["dtype"]).reshape(tensor["shape"])


def real(values: Array, tensor: Json) -> Array:
    steps = values.astype(np.float64) - int(tensor["zero_point"])
    return steps * float(tensor["scale"] or 1)


def decibels(signal: float, noise: float) -> float:
    """From 0, which is also what NaN gets, to 120."""
    if not noise:
        return _EXACT_DB
    ratio = signal / noise
    return min(10 * float(np.log10(ratio)), _EXACT_DB) if ratio > 1 else 0.0


class Finding(NamedTuple):
    key: str
    value: float
    limit: float
    words: str

    @property
    def strain(self) -> float:
        """The error over the most that is allowed."""
        if self.key.endswith("_db"):
            return float(10 ** ((self.limit - self.value) / 10))
        return (1 - self.value) / max(1 - self.limit, 1e-9)


def _listed(places: Array) -> str:
    runs = np.split(places := np.sort(places), np.flatnonzero(np.diff(places) > 1) + 1)
    words = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(words[:_RUNS_SHOWN]) + ", …" * (len(words) > _RUNS_SHOWN)


class _Slices:
    """Sums for each slice of an output along one axis."""

    def __init__(self, axis: int, size: int) -> None:
        self._axis = axis
        self._sums = np.zeros((5, size))
        self._low, self._high = np.zeros(size), np.zeros(size)

    def add(self, right: Array, noise: Array, counted: Array) -> None:
        """`right` and `noise` are zero where they do not count."""
        others = tuple(axis for axis in range(right.ndim) if axis != self._axis)
        terms = counted, right, np.square(right), noise, counted & (right == 0)
        self._sums += [term.sum(axis=others) for term in terms]
        self._low = np.minimum(self._low, right.min(axis=others))
        self._high = np.maximum(self._high, right.max(axis=others))

    def _parts(self) -> list[Array]:
        """Class scores, which are shares that are seldom high, stand apart at any size."""
        count, total, *_, zeros = self._sums
        are_shares = (self._low >= 0) & (self._high <= 1) & (count >= _VALUES_FOR_ONE)
        are_scores = are_shares & (total < _MEAN_SCORE * count) & (zeros < count / 2)
        if are_scores.all() or self._high[are_scores].max(initial=0) < _NOTABLE_SCORE:
            return self._by_size(np.arange(len(count)))
        return [np.flatnonzero(are_scores), *self._by_size(np.flatnonzero(~are_scores))]

    def _by_size(self, slices: Array) -> list[Array]:
        """In groups of like size, such as a detector's boxes and its angles.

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

    def ratios(self, by_spread: bool) -> Iterator[tuple[float, str]]:
        """Each part's ratio, then that of any single slices which are lost, with their places."""
        count, total, energy, noise, _ = self._sums
        means, has_own_mean = total / np.maximum(count, 1), count.max() >= _VALUES_FOR_SPREAD
        for part in self._parts():
            if not has_own_mean:
                means[part] = total[part].sum() / max(count[part].sum(), 1)
            spread = np.maximum(energy - means * (2 * total - means * count), 0)
            has_spread = by_spread and (has_own_mean or count[part].sum() >= _VALUES_FOR_ONE)
            varies = has_spread and spread[part].sum() > _CONSTANT * energy[part].sum()
            signal = (spread if varies else energy)[part]
            if signal.sum():
                yield decibels(signal.sum(), noise[part].sum()), self._place(part)
                signal = np.maximum(signal, np.square(signal).sum() / signal.sum() / 4)
                lost = signal < noise[part] * 10 ** (_LOST_DB / 10)
                if (lost := lost & (count[part] >= _VALUES_FOR_ONE)).any():
                    ratio = decibels(signal[lost].sum(), noise[part][lost].sum())
                    yield ratio, self._place(part[lost])

    def _place(self, slices: Array) -> str:
        if len(slices) == len(self._low):
            return "the spread"
        return f"channel{'s' * (len(slices) > 1)} {_listed(slices)} along axis {self._axis}"


class _Output:
    def __init__(self, name: str, limits: Json) -> None:
        self.name, self.limits = name, limits
        self.energy, self.cosine, self.agreed = np.zeros(2), 1.0, list[bool]()
        self._slices: dict[int, _Slices] = {}
        self._labels, self._matched = Counter[float](), Counter[float]()

    def add(self, right: Array, found: Array, mask: Array | None) -> None:
        counted = np.ones(right.shape, bool)
        if mask is not None and right.shape[:-1][: mask.ndim] == mask.shape:
            counted[mask == 0] = False
        right, found = np.where(counted, right, 0), np.where(counted, found, 0)
        noise = np.nan_to_num(np.square(found - right), nan=np.inf, posinf=np.inf)
        self.energy += np.square(right).sum(), noise.sum()
        if self.limits.get("min_slice_sqnr_db"):
            for axis in [axis for axis, size in enumerate(right.shape) if size > 1] or [0]:
                slices = self._slices.setdefault(axis, _Slices(axis, right.shape[axis]))
                slices.add(right, noise, counted)
        if self.limits.get("min_equal"):
            for tally, chosen in ((self._labels, counted), (self._matched, counted & (noise == 0))):
                tally.update(dict(zip(*np.unique(right[chosen], return_counts=True), strict=True)))
        right, found = (values[counted[..., 0]] for values in (right, found))
        norms = np.linalg.norm(right, axis=1), np.linalg.norm(found, axis=1)
        cosines = np.nan_to_num((right * found).sum(axis=1) / norms[0] / norms[1])
        self.cosine = float(cosines[norms[0] > 0].min(initial=self.cosine))
        best = np.take_along_axis(right, found.argmax(axis=1)[:, None], axis=1)
        self.agreed += (best[:, 0] == right.max(axis=1)).tolist()

    def _equal(self) -> tuple[float, str]:
        """Agreeing on the commonest value earns nothing, or an empty mask would pass."""
        total, common = self._labels.total(), max(self._labels, key=self._labels.__getitem__)
        wrong = total - self._matched.total()
        share = 1 - wrong / max(total - self._matched[common], total / 1000)
        for label, count in self._labels.items():
            kept = self._matched[label] / count
            if count >= _VALUES_FOR_LABEL and kept < min(share, 0.5):
                return float(kept), f"{kept:.0%} of the value {label:g} kept in '{self.name}'"
        return float(share), f"{share:.1%} equal in '{self.name}'"

    def findings(self, by_spread: bool) -> Iterator[Finding]:
        ratio, top1 = decibels(*self.energy), float(np.mean(self.agreed or [False]))
        found = {
            "min_sqnr_db": (ratio, f"{ratio:.1f} dB on '{self.name}'"),
            "min_cosine": (self.cosine, f"cosine {self.cosine:.4f}"),
            "min_top1": (top1, f"top-1 agreement {top1:.2f}"),
        }
        if parts := [part for slices in self._slices.values() for part in slices.ratios(by_spread)]:
            worst, place = min(parts, key=lambda part: part[0])
            found["min_slice_sqnr_db"] = worst, f"{worst:.1f} dB on {place} of '{self.name}'"
        if self._labels:
            found["min_equal"] = self._equal()
        for key, (value, words) in found.items():
            if limit := self.limits.get(key):
                yield Finding(key, value, limit, f"{words} ({key} is {limit:g})")


def _nearest(right: Array, others: Array, found: Array) -> Array:
    """Values that a choice moves together, as a box's corners, are taken from one alternative."""
    moved = others != right
    rows = tuple(
        axis
        for axis, size in enumerate(right.shape)
        if moved.sum() >= _TOGETHER * size * moved.any(axis + 1).sum()
    )

    def distance(values: Array) -> Array:
        return np.asarray(np.square(values - found).sum(axis=rows, keepdims=True))

    for other in others:
        right = np.where(distance(other) < distance(right), other, right)
    return right


class Score:
    """How far outputs are from the reference's, over all samples.

    `gates` has `outputs`, the limits of each, or else a `min_sqnr_db` for all.
    """

    def __init__(self, names: Sequence[str], gates: Json) -> None:
        limits = gates.get("outputs") or [{"min_sqnr_db": gates["min_sqnr_db"]}] * len(names)
        self._outputs = [_Output(*pair) for pair in zip(names, limits, strict=True)]
        self._gates = gates

    def add(
        self,
        wanted: Sequence[Array],
        got: Sequence[Array],
        mask: Array | None = None,
        ties: Mapping[str, Array] | None = None,
    ) -> None:
        """`ties` has as `out_<n>` a stack of what near ties would make of an output."""
        for n, (output, right, found) in enumerate(zip(self._outputs, wanted, got, strict=True)):
            if output.limits:
                with np.errstate(all="ignore"):
                    found = found.astype(np.float64).reshape(right.shape)
                    right = right.astype(np.float64)
                    if ties and f"out_{n}" in ties:
                        right = _nearest(right, ties[f"out_{n}"], found)
                    output.add(np.atleast_1d(right), np.atleast_1d(found), mask)

    @property
    def sqnr_db(self) -> dict[str, float]:
        return {o.name: decibels(*o.energy) for o in self._outputs if o.limits.get("min_sqnr_db")}

    def _findings(self) -> list[tuple[str, Finding]]:
        by_spread = self._gates.get("by_spread", True)
        with np.errstate(all="ignore"):
            return [(o.name, found) for o in self._outputs for found in o.findings(by_spread)]

    def strains(self) -> list[float]:
        return [found.strain for _, found in self._findings()]

    def judge(self) -> tuple[list[str], str, dict[str, Any]]:
        """The faults, the nearest miss of each kind in words, and the figures."""
        findings, worst = self._findings(), dict[str, Finding]()
        for _, found in findings:
            worst[found.key] = max(worst.get(found.key, found), found, key=lambda f: f.strain)
        judged = [output for output in self._outputs if output.limits.keys() - {"min_equal"}]
        metrics = {
            "sqnr_db": self.sqnr_db,
            "slice_sqnr_db": {n: f.value for n, f in findings if f.key == "min_slice_sqnr_db"},
            "equal": {n: f.value for n, f in findings if f.key == "min_equal"},
            "cosine": min((output.cosine for output in judged), default=None),
            "top1": float(np.mean(judged[0].agreed or [False])) if judged else None,
            **self._gates,
        }
        faults = [found.words for _, found in findings if found.value < found.limit]
        return faults, ", ".join(found.words for found in worst.values()), metrics


class Recorded:
    """A folder of samples with the reference's results. `model` lists inputs and outputs."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.about = folder, json.loads((folder / "recording.json").read_bytes())

    def sample(self, model: Json, data: str, number: int) -> tuple[list[Array], list[Array]]:
        with np.load(self.folder / f"{data}_{number}.npz") as arrays:
            inputs = [stored(arrays[f"in_{n}"], t) for n, t in enumerate(model["inputs"])]
            return inputs, [arrays[f"out_{n}"] for n in range(len(model["outputs"]))]

    def samples_sha256(self) -> str:
        """Return a digest of the inputs. Figures can be compared only where it is the same."""
        digest = hashlib.sha256()
        for number in range(self.about["samples"]):
            with np.load(self.folder / f"{WHOLE}_{number}.npz") as arrays:
                for key in (key for key in arrays if key.startswith("in_")):
                    digest.update(arrays[key].astype("<f8").tobytes())
        return digest.hexdigest()

    def _ties(self, number: int) -> dict[str, Array]:
        if not (path := self.folder / f"ties_{number}.npz").exists():
            return {}
        with np.load(path) as arrays:
            return dict(arrays)

    def score(
        self, run: Run, model: Json, data: str = WHOLE, first: Sequence[Array] = ()
    ) -> tuple[Score, Sequence[Array]]:
        """`first` and the second result are the real outputs for the first sample."""
        gates, at = self.about["gates"], self.about["mask_input"]
        if data != WHOLE:
            gates, at = {"min_sqnr_db": gates["min_sqnr_db"]}, None
        score = Score([tensor["name"] for tensor in model["outputs"]], gates)
        for number in range(self.about["samples"]):
            inputs, wanted = self.sample(model, data, number)
            got = first
            if number or not first:
                got = [real(*pair) for pair in zip(run(inputs), model["outputs"], strict=True)]
            mask = None if at is None else real(inputs[at], model["inputs"][at])
            score.add(wanted, got, mask, self._ties(number) if data == WHOLE else None)
            first = first or got
        return score, first
