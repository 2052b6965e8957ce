"""This module records the calibration samples that `precision: auto` searches on."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from npu_assets.boards import recording
from npu_assets.boards.evaluation import EMULATED_SAMPLES, GroupedSample, Reference
from npu_assets.boards.onnx.record import open_reference
from npu_assets.boards.onnx.source import Source
from npu_assets.boards.sample_split import CalibrationSettings, spread_evenly
from npu_assets.boards.samples import Sample
from npu_runner.scoring.recorded import Recorded

_RANKING_SAMPLES, _HOLDING_SAMPLES = 4, 64


class Trials(NamedTuple):
    """Trials are three folders of samples."""

    ranking: Recorded
    """Each operator's sensitivity is measured on these very few."""
    holding: Recorded
    """The limits must hold on these many, on the CPU."""
    emulating: Recorded
    """They must hold on these few, on the emulator."""


def _group_by_energy(reference: Reference, samples: Iterable[Sample]) -> list[str]:
    """Split the samples at their median output energy, so that strong ones hide no error."""
    energies = [
        sum(np.square(np.nan_to_num(values), dtype=float).sum() for values in reference.run(sample))
        for sample in samples
    ]
    median = np.median(energies)
    return ["weak outputs" if energy < median else "strong outputs" for energy in energies]


def record_trials(
    source: Source,
    folder: Path,
    calibrating: CalibrationSettings,
    about: recording.Recording,
    scratch: Path,
) -> Trials:
    """Record the float model on samples that calibration saw, with the limits of `about`."""
    reference, _ = open_reference(source, folder, about.gates, "auto", scratch)
    split = calibrating.split(reference.inputs, "auto")
    pairs = zip(reference.model.outputs, about.gates.outputs, strict=True)
    skipped = [tensor.name for tensor, limits in pairs if not limits]

    def pick(count: int) -> Iterable[Sample]:
        return split.calibration.pick(spread_evenly(split.steering, count))

    def save(name: str, samples: Iterable[GroupedSample]) -> Recorded:
        groups = recording.save_samples(reference, samples, scratch / name, skipped)
        own = about.model_copy(update={"samples": len(groups), "groups": groups})
        recording.write_recording(scratch / name, own)
        return Recorded(scratch / name)

    groups_by_energy = _group_by_energy(reference, pick(_HOLDING_SAMPLES))
    return Trials(
        ranking=save("ranking", (("", sample) for sample in pick(_RANKING_SAMPLES))),
        holding=save("holding", zip(groups_by_energy, pick(_HOLDING_SAMPLES), strict=True)),
        emulating=save("emulating", (("", sample) for sample in pick(EMULATED_SAMPLES))),
    )
