"""A recording holds samples with the reference's outputs, for npu_runner's board checks."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.formats import read_versioned
from npu_assets.boards.evaluation import GroupedSample, Reference
from npu_assets.boards.gates import Gates
from npu_assets.boards.interface import Array, Interface, to_real, to_stored
from npu_assets.boards.samples import Sample
from npu_assets.qnn.metadata import Tensor

RECORDING = "recording.json"
WHOLE = "model"
"""This names the data for the whole model, as against that for one partition."""

_TIE_STEPS, _TIE_STEP_DB = 16, 2
_MASK_GAP = 16


class Partition(BaseModel):
    """A partition is one graph of a LiteRT model's binaries, run through ONNX Runtime."""

    binary: str
    graph: str
    wrapper: Interface
    """This model in the recording's folder runs it."""
    data: str


class Recording(BaseModel):
    """A recording describes a folder of samples and the limits that they must meet.

    `<data>_<sample>.npz` holds real values as in_0, in_1, ..., out_0, ...

    `ties_<sample>.npz` has a stack of other values for each output that a choice makes.
    """

    format_version: int = 1
    samples: int
    groups: list[str] = Field(default_factory=list)
    """This gives the group of each sample. Every group must meet the limits by itself."""
    origin: str
    reference: str
    gates: Gates
    mask_input: int | None = None
    partitions: list[Partition] = Field(default_factory=list)


def read_recording(folder: Path) -> Recording:
    """Read recording.json from a folder of recorded samples."""
    return read_versioned(folder / RECORDING, Recording, "Run the build again.")


def write_recording(folder: Path, recording: Recording) -> None:
    """Write recording.json beside the samples that it describes."""
    files.write_json(folder / RECORDING, recording.model_dump(mode="json"))


def save_sample(
    folder: Path,
    data: str,
    number: int,
    model: Interface,
    arrays: Iterable[Array],
    skipped: Collection[str] = (),
) -> None:
    """Save one sample as real values, and refuse a changed shape, NaN or infinity.

    `arrays` are the inputs and then the outputs of `model`, in its own types.
    """
    keys = [f"in_{n}" for n in range(len(model.inputs))]
    keys += [f"out_{n}" for n in range(len(model.outputs))]
    real = {}
    for key, tensor, array in zip(keys, (*model.inputs, *model.outputs), arrays, strict=True):
        if array.shape != tensor.shape:
            raise BuildError(
                f"The shape of '{tensor.name}' changes with the data, and the NPU needs static"
                " shapes. Export the model without the step that changes it."
            )
        if not (tensor.name in skipped or np.isfinite(array).all()):
            raise BuildError(
                f"The source model gives NaN or infinity in '{tensor.name}' for evaluation sample"
                f" {number}, so there is nothing to compare with. Check the weights and the data,"
                " or `skip` it under validation.outputs."
            )
        real[key] = to_real(array, tensor)
    np.savez(folder / f"{data}_{number}.npz", allow_pickle=False, **real)


def save_samples(
    reference: Reference, samples: Iterable[GroupedSample], folder: Path, skipped: Collection[str]
) -> list[str]:
    """Record what the reference gives for each sample, and return their groups."""
    folder.mkdir(exist_ok=True)
    groups = []
    for number, (group, sample) in enumerate(samples):
        results = reference.run(sample)
        save_sample(folder, WHOLE, number, reference.model, (*sample, *results), skipped)
        save_ties(folder, number, results, reference.near_ties(sample))
        groups.append(group)
    return groups


def read_inputs(folder: Path, number: int, inputs: Sequence[Tensor]) -> Sample:
    """Return a recorded sample in the types of these inputs."""
    with np.load(folder / f"{WHOLE}_{number}.npz") as arrays:
        return [to_stored(arrays[f"in_{n}"], tensor) for n, tensor in enumerate(inputs)]


def _measure_spread(scores: Array) -> float:
    """Return the scores' standard deviation, without the gap between masked and other scores."""
    values = np.sort(scores[np.isfinite(scores)].astype(float), axis=None)
    if values.size > 2:
        low, high = np.split(values, [np.diff(values).argmax() + 1])
        if high[0] - low[-1] > _MASK_GAP * max(np.ptp(low), np.ptp(high)):
            return float(max(low.std(), high.std()))
    return float(values.std()) if values.size else 0


def draw_tie_noise(scores: Sequence[Array], least_db: float) -> Iterator[list[Array]]:
    """Yield noise for each array of scores, in both signs, from the SQNR limit downwards."""
    generator = np.random.default_rng(0)
    spreads = list(map(_measure_spread, scores))
    for step in range(_TIE_STEPS):
        share = 10 ** (-(least_db + step * _TIE_STEP_DB) / 20)
        noise = [
            np.asarray(generator.normal(0, share * spread, values.shape), values.dtype)
            for values, spread in zip(scores, spreads, strict=True)
        ]
        yield noise
        yield [np.asarray(-values) for values in noise]


def save_ties(
    folder: Path, number: int, outputs: Sequence[Array], stacks: Mapping[int, Array]
) -> None:
    """Save the other values that a sample's outputs could take in a near tie, if any."""
    changed: dict[str, Any] = {
        f"out_{n}": stack
        for n, stack in stacks.items()
        if stack.dtype.kind != "f" or (stack != outputs[n]).any()
    }
    if changed:
        np.savez_compressed(folder / f"ties_{number}.npz", **changed)
