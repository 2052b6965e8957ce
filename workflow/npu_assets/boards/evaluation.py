"""This module chooses the samples that an ONNX or LiteRT model is evaluated on."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.boards import random_inputs
from npu_assets.boards.gates import RANDOM
from npu_assets.boards.interface import Array, Interface, is_quantized_here
from npu_assets.boards.made_samples import ABOUT, CALIBRATION, EVALUATION
from npu_assets.boards.ranges import Range, read_peaks
from npu_assets.boards.sample_split import SampleSplit, split_samples, spread_evenly
from npu_assets.boards.samples import Sample, Samples
from npu_assets.config.boards import Preprocessing
from npu_assets.qnn.metadata import Tensor

EMULATED_SAMPLES = 8
_EMULATED_CLASSIFICATIONS = 32
_PIXEL_PEAK = 128

GroupedSample = tuple[str, Sample]
"""This is a sample, after the name of the group that it is judged with."""


class Reference(NamedTuple):
    """A reference runs the user's own model on the CPU, to give the expected outputs."""

    model: Interface
    inputs: Sequence[Tensor]
    """These have the names that samples use."""
    run: Callable[[Sample], list[Array]]
    near_ties: Callable[[Sample], Mapping[int, Array]] = lambda _: {}
    """This gives a stack of the values that each output could take in a near tie."""


def _is_defined(reference: Reference, sample: Sample, skipped: Collection[str]) -> bool:
    try:
        pairs = zip(reference.model.outputs, reference.run(sample), strict=True)
    except BuildError:
        return False
    return all(tensor.name in skipped or np.isfinite(values).all() for tensor, values in pairs)


def _guess_input_range(peak: float) -> Range:
    """Return the input range that a calibrated peak suggests. Centred pixels end near 150."""
    if peak <= _PIXEL_PEAK:
        return random_inputs.UNIT
    return 0.0, min(peak, random_inputs.PIXELS[1])


def _gives_one_vector(model: Interface) -> bool:
    return all(math.prod(tensor.shape[:-1]) == 1 for tensor in model.outputs)


class EvaluationSettings(NamedTuple):
    """These settings say where an entry's evaluation samples come from."""

    limit: int | None
    """At most this many samples run on the emulator and on devices."""
    data: Path | None = None
    calibration: Path | None = None
    preprocessing: Preprocessing | None = None
    ranges: Path | None = None
    origin: str | None = None
    """These words name the samples, if a rule made them."""

    def with_made_samples(self, folder: Path | None) -> "EvaluationSettings":
        """Take the samples that a rule has made in `folder`, if there is one."""
        if not folder:
            return self
        origin = files.read_json(folder / ABOUT)["origin"]
        return self._replace(
            calibration=folder / CALIBRATION, data=folder / EVALUATION, origin=origin
        )

    def split(self, inputs: Sequence[Tensor], precision: str) -> SampleSplit | None:
        """Return which samples steered the build and which are fresh, or None if there are none."""
        split = self._split_files(inputs, precision)
        return split._replace(origin=self.origin) if split and self.origin else split

    def _split_files(self, inputs: Sequence[Tensor], precision: str) -> SampleSplit | None:
        if self.calibration and is_quantized_here(precision):
            split = split_samples(self.calibration, self.data, inputs, self.preprocessing)
            if self.ranges and not self.data:  # which samples an earlier build saw is not known
                return split._replace(origin="calibration samples, which may have set `ranges`")
            return split
        if not (path := self.data or self.calibration):
            return None
        samples = Samples(path, inputs, self.preprocessing)
        origin = "samples of validation.data" if self.data else "samples that calibrated nothing"
        return SampleSplit(samples, [], samples, range(len(samples)), origin)

    def _draw_random(
        self, reference: Reference, precision: str, skipped: Collection[str]
    ) -> Iterator[GroupedSample]:
        count = self.limit or EMULATED_SAMPLES
        if self.ranges and is_quantized_here(precision):  # they show what the inputs are like
            peaks = read_peaks(self.ranges)
            spans = [
                _guess_input_range(peaks.get(tensor.name, 0)) for tensor in reference.model.inputs
            ]
            yield from (("", s) for s in random_inputs.draw_samples(reference.inputs, count, spans))
            return
        is_any_defined = False
        for group, sample in random_inputs.draw_in_usual_ranges(reference.inputs, count):
            if _is_defined(reference, sample, skipped):  # or else no user can feed it that
                is_any_defined = True
                yield group, sample
        if not is_any_defined:  # recording this one will name the fault
            yield "", next(random_inputs.draw_samples(reference.inputs, 1))

    def choose_for_devices(
        self, reference: Reference, precision: str, skipped: Collection[str]
    ) -> tuple[Iterator[GroupedSample], str]:
        """Return the samples for the emulator and for devices, and what to call them."""
        if not (split := self.split(reference.inputs, precision)):
            return self._draw_random(reference, precision, skipped), RANDOM
        if self.data or not split.steering:  # or else calibration has said it
            split.evaluation.say_what_is_left_out()
        # Where nothing was quantised, no run on the CPU can add to the emulator's few decisions.
        needs_more = not is_quantized_here(precision) and _gives_one_vector(reference.model)
        count = self.limit or (_EMULATED_CLASSIFICATIONS if needs_more else EMULATED_SAMPLES)
        chosen = split.evaluation.pick(spread_evenly(split.judged, count))
        return (("", sample) for sample in chosen), split.origin
