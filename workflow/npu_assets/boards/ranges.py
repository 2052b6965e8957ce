"""Activation ranges are measured on samples, or read from an earlier bundle."""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, FiniteFloat

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.formats import read_versioned
from npu_assets.boards.interface import Array

RANGES = "ranges.json"
Range = tuple[float, float]
Level = Literal["w8a8", "w8a16", "fp16", "cpu"]

# By precision: how far a range is stretched, and the significant bits that it is rounded to.
# Sixteen bits lose nothing that matters to headroom, and clipping an unseen outlier ruins a result.
_WIDENING = {"w8a8": (1.0, 6), "auto": (1.0, 6), "w8a16": (1.5, 3)}
# Keeps the grid's steps away from round numbers such as 1 and 6, where activations saturate.
_SLACK = 0.9993
_TAIL_SIGMAS = 4.5  # far out, since a few dozen peaks often understate the spread
_FEWEST_PEAKS, _MOST_HEADROOM = 4, 8.0
_REMEDY = "Take it from a bundle of this model and precision, or remove `ranges`."


class Rounding(BaseModel):
    """A rounding says how one matrix departs from the nearest 8-bit weights, as packed arrays."""

    steps: str = ""
    """This is added to the nearest codes."""
    bias_shift: str = ""


class Calibration(BaseModel):
    """A calibration holds the activation ranges, raised operators and roundings of ranges.json."""

    format_version: int = 1
    precision: str
    ranges: dict[str, tuple[FiniteFloat, FiniteFloat]]
    mask_floor: float | None = Field(default=None, lt=0, allow_inf_nan=False)
    """An attention mask adds this to the score of a masked position."""
    raised: dict[str, Level] = Field(default_factory=dict, exclude_if=lambda names: not names)
    """These operators have more than the base precision."""
    rounding: dict[str, Rounding] = Field(default_factory=dict, exclude_if=lambda found: not found)
    """The keys are digests of the float weights. Any other matrix is rounded to nearest."""


def estimate_headroom(peaks: Sequence[float]) -> float:
    """Estimate by what factor unseen samples will exceed the greatest of these peaks.

    Their logarithms are taken to be normal, and the upper half gives their spread. So peaks that
    are all alike, as in most vision models, get next to no headroom.
    """
    if len(peaks) < _FEWEST_PEAKS or not (median := statistics.median(peaks)):
        return 1.0
    sigmas_seen = statistics.NormalDist().inv_cdf(1 - 0.5 / len(peaks))
    exponent = max(_TAIL_SIGMAS / sigmas_seen - 1, 0)
    return float(min((max(peaks) / median) ** exponent, _MOST_HEADROOM))


def widen_range(low: float, high: float, precision: str, headroom: float = 1.0) -> Range:
    """Add headroom to a range and round it outwards.

    The last bits, which differ between CPUs, then seldom matter.
    """
    stretch, bits = _WIDENING[precision]
    stretch *= headroom
    low, high = (value * stretch * _SLACK for value in (min(low, 0.0), max(high, 0.0)))
    step = 2.0 ** (math.frexp(max(-low, high))[1] - bits)
    noise = step / 4096
    return math.floor((low + noise) / step) * step, math.ceil((high - noise) / step) * step


def measure_ranges(runs: Iterable[Iterable[tuple[str, Array]]], precision: str) -> dict[str, Range]:
    """Return each activation's min-max range over all samples, with headroom.

    `runs` gives, for each sample, the float tensors in the order of their computation.
    """
    found: dict[str, Range] = {}
    peaks: defaultdict[str, list[float]] = defaultdict(list)
    for tensors in runs:
        for name, values in tensors:
            low, high = float(values.min(initial=0)), float(values.max(initial=0))
            if not (math.isfinite(low) and math.isfinite(high)):
                raise BuildError(
                    f"The float model computes NaN or infinity in '{name}' on the calibration"
                    " data, which cannot be quantised. Check the weights and the preprocessing."
                )
            before = found.get(name, (low, high))
            found[name] = min(before[0], low), max(before[1], high)
            peaks[name].append(max(-low, high))
    # `auto` must meet its limit on unseen samples, and can pay for headroom with more bits.
    tails = {name: estimate_headroom(peaks[name]) if precision == "auto" else 1.0 for name in found}
    return {name: widen_range(*found[name], precision, tails[name]) for name in sorted(found)}


def write_ranges(folder: Path, calibration: Calibration) -> None:
    """Write the calibration to ranges.json in the folder."""
    files.write_json(folder / RANGES, calibration.model_dump())


def read_peaks(path: Path) -> dict[str, float]:
    """Return about the greatest value of each tensor that calibration saw."""
    stored = read_versioned(path, Calibration, _REMEDY)
    stretch, _ = _WIDENING.get(stored.precision, (1.0, 0))
    return {name: high / stretch for name, (_, high) in stored.ranges.items()}


def read_ranges(path: Path, names: Collection[str], precision: str) -> Calibration:
    """Read the named tensors' ranges, and refuse a file for another model or precision."""
    stored = read_versioned(path, Calibration, _REMEDY)
    if stored.precision != precision:
        raise BuildError(f"{path} is for {stored.precision}, not {precision}. {_REMEDY}")
    for name in names:
        if name not in stored.ranges or stored.ranges[name][0] > stored.ranges[name][1]:
            raise BuildError(f"{path} has no range for the tensor '{name}'. {_REMEDY}")
    return stored.model_copy(update={"ranges": {n: stored.ranges[n] for n in sorted(names)}})
