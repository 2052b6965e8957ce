"""The record step for ONNX models: what the source model gives on the CPU."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from npu_assets.boards import recording
from npu_assets.boards.gates import RANDOM, Gates
from npu_assets.boards.interface import AS_IS
from npu_assets.boards.onnx import model_file
from npu_assets.boards.onnx.near_ties import NearTies
from npu_assets.boards.onnx.source import Opened, Source
from npu_assets.boards.samples import Sample


def save_samples(
    opened: Opened,
    session: Any,
    samples: Iterable[Sample],
    least_db: float,
    output: Path,
    skipped: Collection[str] = (),
    *,
    is_made_up: bool = False,
) -> int:
    """Return how many there were. The model's weights are in the folder above `output`."""
    near_ties, count = NearTies(opened.model, least_db, output.parent), 0
    output.mkdir()
    for count, sample in enumerate(samples, 1):
        results = model_file.run(session, sample, is_made_up=is_made_up)
        arrays = (*sample, *results)
        recording.save_sample(output, recording.WHOLE, count - 1, opened.interface, arrays, skipped)
        recording.save_ties(output, count - 1, results, near_ties(sample))
    return count


def record(
    *,
    folder: Path,
    source: Source,
    precision: str,
    evaluating: recording.Evaluating,
    gates: Gates,
    output: Path,
) -> None:
    """The reference is the user's own graph, so no fault of a rewrite can hide in it."""
    opened, session = source.opened(folder, output.parent)
    inputs, outputs = opened.interface.inputs, opened.interface.outputs
    as_is = model_file.is_quantized(opened.model)
    precision, (chosen, origin) = AS_IS if as_is else precision, evaluating.samples(inputs)
    least_db = gates.least_db(precision)
    done = recording.Recording(
        samples=save_samples(
            opened, session, chosen, least_db, output, gates.skipped, is_made_up=origin == RANDOM
        ),
        origin=origin,
        reference=f"the {'QDQ' if as_is else 'float'} model",
        gates=gates.completed(precision, outputs, output, origin),
        mask_input=gates.mask_index(inputs, outputs),
    )
    recording.write_recording(output, done)
