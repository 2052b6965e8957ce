"""This module splits samples into a calibration set and an evaluation set that share none."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from npu_assets.base import progress
from npu_assets.base.errors import BuildError
from npu_assets.boards.made_samples import CALIBRATION, EVALUATION
from npu_assets.boards.samples import Sample, Samples
from npu_assets.config.boards import Preprocessing
from npu_assets.qnn.metadata import Tensor

_MAX_HELD_OUT, _MAX_FOR_ROUNDING = 1000, 256


def spread_evenly(numbers: Sequence[int], count: int) -> list[int]:
    """Choose at most `count`, from all over, since files are often sorted by class."""
    count = min(count, len(numbers))
    return [numbers[(2 * place + 1) * len(numbers) // (2 * count)] for place in range(count)]


def choose_held_out(count: int) -> list[int]:
    """Return which of `count` calibration samples are kept for evaluation: a quarter."""
    kept = max(count // 4, 1) if count > 1 else 0
    return spread_evenly(range(count), min(kept, _MAX_HELD_OUT))


class SampleSplit(NamedTuple):
    """A split separates the samples that steer a build from the fresh ones that evaluate it."""

    calibration: Samples
    steering: Sequence[int]
    evaluation: Samples
    fresh: Sequence[int]
    origin: str
    """Reports call the evaluation samples by these words."""

    @property
    def judged(self) -> Sequence[int]:
        """These are the fresh samples, or the only one that there is."""
        return self.fresh or self.steering


def _number_distinct(samples: Samples) -> dict[bytes, int]:
    """Map the digest of each distinct sample to the number of its first copy."""
    numbers: dict[bytes, int] = {}
    for number, sample in enumerate(samples):
        content = b"".join(array.tobytes() for array in sample)
        numbers.setdefault(hashlib.sha256(content).digest(), number)
    return numbers


def _list_unshared(numbers: Mapping[bytes, int], others: Mapping[bytes, int]) -> list[int]:
    return [number for digest, number in numbers.items() if digest not in others]


def split_samples(
    calibration: Path,
    data: Path | None,
    inputs: Sequence[Tensor],
    preprocessing: Preprocessing | None,
) -> SampleSplit:
    """Divide the samples by their content, so that each counts once, and on one side."""
    samples = Samples(calibration, inputs, preprocessing)
    own = _number_distinct(samples)
    distinct = list(own.values())
    if data:
        evaluation, origin = Samples(data, inputs, preprocessing), "samples of validation.data"
        given = _number_distinct(evaluation)
        if steering := _list_unshared(own, given):
            return SampleSplit(samples, steering, evaluation, list(given.values()), origin)
        if fresh := _list_unshared(given, own):
            return SampleSplit(samples, distinct, evaluation, fresh, origin)
    if fresh := [distinct[place] for place in choose_held_out(len(distinct))]:
        steering = sorted(set(distinct).difference(fresh))
        return SampleSplit(samples, steering, samples, fresh, "samples held out from calibration")
    origin = "calibration samples (too few to hold any out)"
    return SampleSplit(samples, distinct, samples, [], origin)


class CalibrationSettings(NamedTuple):
    """These settings name an entry's calibration samples, or the ranges that they once gave."""

    calibration: Path | None = None
    preprocessing: Preprocessing | None = None
    data: Path | None = None
    """These are the evaluation samples, which must steer nothing."""
    ranges: Path | None = None

    def with_made_samples(self, folder: Path | None) -> "CalibrationSettings":
        """Take the samples that a rule has made in `folder`, if there is one."""
        if not folder:
            return self
        return self._replace(calibration=folder / CALIBRATION, data=folder / EVALUATION)

    def split(self, inputs: Sequence[Tensor], precision: str) -> SampleSplit:
        """Return which samples may steer the build."""
        if not self.calibration:
            raise BuildError(
                f"A float model needs samples to be quantised to {precision}. Set `calibration` to"
                " a .npz file, a folder of .npy files or a folder of images."
            )
        return split_samples(self.calibration, self.data, inputs, self.preprocessing)

    def read_samples(self, inputs: Sequence[Tensor], precision: str) -> Iterator[Sample]:
        """Return the samples to calibrate on, one at a time."""
        split = self.split(inputs, precision)
        split.calibration.say_what_is_left_out()
        steps = progress.track(split.steering, "calibrating")
        chosen = split.calibration.pick(split.steering)
        return (sample for _, sample in zip(steps, chosen, strict=True))

    def read_for_rounding(
        self, inputs: Sequence[Tensor], precision: str
    ) -> tuple[Iterator[Sample], int]:
        """Return the samples that the weights' rounding is chosen on, and their number."""
        split = self.split(inputs, precision)
        chosen = spread_evenly(split.steering, _MAX_FOR_ROUNDING)
        return split.calibration.pick(chosen), len(chosen)
