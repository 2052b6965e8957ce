"""How far a model's outputs are from the reference's. It travels with check_board.py."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
_FEW_DECISIONS, _SIGNIFICANCE = 32, 0.05
_LAST_BITS = 1e-6  # what the NPU's conversion to float32 adds
_LABEL_LIMITS = {"min_equal", "min_whole"}


def stored(values: Array, tensor: Json) -> Array:
    """Convert real values to the tensor's type and shape, quantising them if it has a scale."""
    if tensor["scale"]:
        limits = np.iinfo(tensor["dtype"])
        steps = np.rint(values.astype(np.float64) / tensor["scale"]) + tensor["zero_point"]
        values = steps.clip(limits.min, limits.max)
    return values.astype(tensor["dtype"]).reshape(tensor["shape"])


def real(values: Array, tensor: Json) -> Array:
    """Dequantise values with the tensor's scale and zero point."""
    steps = values.astype(np.float64) - int(tensor["zero_point"])
    return steps * float(tensor["scale"] or 1)


def decibels(signal: float, noise: float) -> float:
    """From 0, which is also what NaN gets, to 120."""
    if not noise:
        return _EXACT_DB
    ratio = signal / noise
    return min(10 * float(np.log10(ratio)), _EXACT_DB) if ratio > 1 else 0.0


class Finding(NamedTuple):
    """A finding compares one measured figure with its limit."""

    key: str
    value: float
    limit: float
    words: str
    is_met: bool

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


def _is_chance(count: int, share: float, limit: float) -> bool:
    """Whether a model that is just at the limit would often do this badly on so few decisions."""
    if count >= _FEW_DECISIONS:
        return False
    outcomes = range(round(share * count) + 1)
    odds = (math.comb(count, n) * limit**n * (1 - limit) ** (count - n) for n in outcomes)
    return sum(odds) > _SIGNIFICANCE


def _slices_at(shape: Sequence[int], axis: int, places: Sequence[int]) -> Array:
    chosen = np.zeros(shape, bool)
    np.moveaxis(chosen, axis, 0)[places] = True
    return chosen


class _Labels:
    """Counts of the labels that the reference gives, and of those that the model gives too."""

    def __init__(self, name: str, ranking_axis: int | None) -> None:
        self._name, self._ranking_axis = name, ranking_axis
        self._wanted, self._matched = Counter[float](), Counter[float]()
        self._equal = 0

    def add(self, right: Array, found: Array, counted: Array) -> None:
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

    def shares(self) -> Iterator[tuple[float, int, str]]:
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


def _tally(values: Array) -> Counter[float]:
    labels, counts = np.unique(values, return_counts=True)
    return Counter(dict(zip(labels.tolist(), counts.tolist(), strict=True)))


class _Output:
    """`layout` says which slices are whole numbers, and which of those are labels."""

    def __init__(self, name: str, limits: Json, layout: Json | None) -> None:
        self.name, self.limits, self._layout = name, limits, layout
        self.energy, self.cosine, self.agreed = np.zeros(2), 1.0, list[bool]()
        self.labels = _Labels(name, layout["ranking_axis"] if layout else None)
        self._slices: dict[int, _Slices] = {}
        self._whole = self._meant_whole = 0

    def _label_places(self, shape: Sequence[int]) -> Array:
        if not self._layout:
            return np.ones(shape, bool)
        places = self._layout["labels"] or self._layout["whole"]
        return _slices_at(shape, self._layout["axis"], places)

    def _count_whole(self, right: Array, found: Array) -> None:
        assert self._layout
        meant = _slices_at(right.shape, self._layout["axis"], self._layout["whole"])
        values = found[meant & (right == np.rint(right))]
        self._meant_whole += values.size
        self._whole += int(np.isclose(values, np.trunc(values), rtol=_LAST_BITS).sum())

    def add(self, right: Array, found: Array, mask: Array | None, ties: Array | None) -> None:
        counted = np.ones(right.shape, bool)
        if mask is not None and right.shape[:-1][: mask.ndim] == mask.shape:
            counted[mask == 0] = False
        if self.limits.get("min_whole"):
            self._count_whole(right, found)
        if self.limits.get("min_equal"):
            are_labels = self._label_places(right.shape)
            self.labels.add(right, found, counted & are_labels)
            if self.limits.keys() <= _LABEL_LIMITS:
                return
        if ties is not None:
            right = _nearest(right, ties.reshape(-1, *right.shape), found)
        if self.limits.get("min_equal") and not are_labels.all():
            found = np.where(are_labels, right, found)  # a wrong label is counted, and is no noise
        self._add_numbers(np.where(counted, right, 0), np.where(counted, found, 0), counted)

    def _add_numbers(self, right: Array, found: Array, counted: Array) -> None:
        noise = np.nan_to_num(np.square(found - right), nan=np.inf, posinf=np.inf)
        self.energy += np.square(right).sum(), noise.sum()
        if self.limits.get("min_slice_sqnr_db"):
            for axis in [axis for axis, size in enumerate(right.shape) if size > 1] or [0]:
                slices = self._slices.setdefault(axis, _Slices(axis, right.shape[axis]))
                slices.add(right, noise, counted)
        right, found = (values[counted[..., 0]] for values in (right, found))
        norms = np.linalg.norm(right, axis=1), np.linalg.norm(found, axis=1)
        cosines = np.nan_to_num((right * found).sum(axis=1) / norms[0] / norms[1])
        self.cosine = float(cosines[norms[0] > 0].min(initial=self.cosine))
        best = np.take_along_axis(right, found.argmax(axis=1)[:, None], axis=1)
        self.agreed += (best[:, 0] == right.max(axis=1)).tolist()

    @property
    def top1(self) -> float:
        return float(np.mean(self.agreed or [False]))

    def _measures(self, by_spread: bool) -> Iterator[tuple[str, float, int | None, str]]:
        """Yield each limit's key, the value, the number of decisions in a share, and words."""
        ratio = decibels(*self.energy)
        yield "min_sqnr_db", ratio, None, f"{ratio:.1f} dB on '{self.name}'"
        yield "min_cosine", self.cosine, None, f"cosine {self.cosine:.4f}"
        yield "min_top1", self.top1, len(self.agreed), f"top-1 agreement {self.top1:.2f}"
        if parts := [part for slices in self._slices.values() for part in slices.ratios(by_spread)]:
            worst, place = min(parts, key=lambda part: part[0])
            yield "min_slice_sqnr_db", worst, None, f"{worst:.1f} dB on {place} of '{self.name}'"
        if shares := list(self.labels.shares()):
            missed = (each for each in shares if each[0] < self.limits["min_equal"])
            yield "min_equal", *next(missed, shares[0])
        if self._meant_whole:
            share = self._whole / self._meant_whole
            yield (
                "min_whole",
                share,
                None,
                f"{share:.1%} of the whole numbers in '{self.name}' whole",
            )

    def findings(self, by_spread: bool, is_excerpt: bool, group: str) -> Iterator[Finding]:
        for key, value, decisions, words in self._measures(by_spread):
            if not (limit := self.limits.get(key)):
                continue
            is_met, note = value >= limit, f"{key} is {limit:g}"
            if not is_met and is_excerpt and decisions and _is_chance(decisions, value, limit):
                is_met, note = True, f"{note}; on only {decisions}, this may be chance"
            words += f" for {group}" if group else ""
            yield Finding(
                key, value, limit, words if key == "min_whole" else f"{words} ({note})", is_met
            )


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
    """How far outputs are from the reference's, over all samples of each group.

    `gates` has `outputs`, the limits of each, or else a `min_sqnr_db` for all.
    """

    def __init__(self, names: Sequence[str], gates: Json) -> None:
        limits = gates.get("outputs") or [{"min_sqnr_db": gates["min_sqnr_db"]}] * len(names)
        layouts = gates.get("layouts") or [None] * len(names)
        self._described = list(zip(names, limits, layouts, strict=True))
        self._groups: dict[str, list[_Output]] = {}
        self._gates = gates

    def add(
        self,
        wanted: Sequence[Array],
        got: Sequence[Array],
        mask: Array | None = None,
        ties: Mapping[str, Array] | None = None,
        group: str = "",
    ) -> None:
        """`ties` has as `out_<n>` a stack of what near ties would make of an output's numbers."""
        if group not in self._groups:
            self._groups[group] = [_Output(*each) for each in self._described]
        triples = zip(self._groups[group], wanted, got, strict=True)
        for number, (output, right, found) in enumerate(triples):
            if output.limits:
                with np.errstate(all="ignore"):
                    right = np.atleast_1d(right).astype(np.float64)
                    found = found.astype(np.float64).reshape(right.shape)
                    output.add(right, found, mask, (ties or {}).get(f"out_{number}"))

    def _worst(self, key: str, measure: Callable[[_Output], float]) -> dict[str, float]:
        """For each output that has this limit, the value of its worst group."""
        columns = zip(*self._groups.values(), strict=True)
        return {c[0].name: min(map(measure, c)) for c in columns if c[0].limits.get(key)}

    def _findings(self) -> list[tuple[str, str, Finding]]:
        """Return each finding after its group and the name of its output."""
        how = self._gates.get("by_spread", True), self._gates.get("is_excerpt", False)
        with np.errstate(all="ignore"):
            return [
                (group, output.name, found)
                for group, outputs in self._groups.items()
                for output in outputs
                for found in output.findings(*how, group)
            ]

    def strains(self) -> list[float]:
        """Return each finding's error as a share of what its limit allows."""
        return [found.strain for *_, found in self._findings()]

    def is_any_group_right(self) -> bool:
        """Whether the samples of some group meet every limit."""
        failed = {group for group, _, found in self._findings() if not found.is_met}
        return bool(self._groups.keys() - failed)

    def judge(self) -> tuple[list[str], str, dict[str, Any]]:
        """The faults, the nearest miss of each kind in words, and the figures."""
        findings, worst, slices = self._findings(), dict[str, Finding](), dict[str, float]()
        for _, name, found in findings:
            worst[found.key] = max(worst.get(found.key, found), found, key=lambda f: f.strain)
            if found.key == "min_slice_sqnr_db":
                slices[name] = min(slices.get(name, found.value), found.value)
        judged = [
            o for each in self._groups.values() for o in each if o.limits.keys() - _LABEL_LIMITS
        ]
        metrics = {
            "sqnr_db": self._worst("min_sqnr_db", lambda output: decibels(*output.energy)),
            "slice_sqnr_db": slices,
            "equal": self._worst("min_equal", lambda output: output.labels.equal),
            "counts_near_ties": False,
            "cosine": min((output.cosine for output in judged), default=None),
            "top1": min((o.top1 for o in judged if o.name == judged[0].name), default=None),
            **self._gates,
        }
        faults = [found.words for *_, found in findings if not found.is_met]
        return faults, ", ".join(found.words for found in worst.values()), metrics


def add_to_digest(digest: "hashlib._Hash", inputs: Iterable[Array]) -> None:
    """Add one sample's real values, whatever types the model takes them in."""
    for values in inputs:
        digest.update(values.astype("<f8").tobytes())


class Recorded:
    """A folder of samples with the reference's results. `model` lists inputs and outputs."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.about = folder, json.loads((folder / "recording.json").read_bytes())

    def sample(self, model: Json, data: str, number: int) -> tuple[list[Array], list[Array]]:
        """Return a recorded sample's inputs in the model's types, and its expected outputs."""
        with np.load(self.folder / f"{data}_{number}.npz") as arrays:
            inputs = [stored(arrays[f"in_{n}"], t) for n, t in enumerate(model["inputs"])]
            return inputs, [arrays[f"out_{n}"] for n in range(len(model["outputs"]))]

    def samples_sha256(self) -> str:
        """Return a digest of the inputs. Figures can be compared only where it is the same."""
        digest = hashlib.sha256()
        for number in range(self.about["samples"]):
            with np.load(self.folder / f"{WHOLE}_{number}.npz") as arrays:
                add_to_digest(digest, (arrays[key] for key in arrays if key.startswith("in_")))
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
        groups = self.about.get("groups") or [""] * self.about["samples"]
        for number, group in enumerate(groups):
            inputs, wanted = self.sample(model, data, number)
            got = first
            if number or not first:
                got = [real(*pair) for pair in zip(run(inputs), model["outputs"], strict=True)]
            mask = None if at is None else real(inputs[at], model["inputs"][at])
            score.add(wanted, got, mask, self._ties(number) if data == WHOLE else None, group)
            first = first or got
        return score, first
