"""A folder of samples with the reference's results, which scripts/check_board.py reads."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.formats import read_versioned
from npu_assets.boards.interface import AS_IS, Array, Interface, described, to_real
from npu_assets.boards.samples import Sample, Samples, held_out, random_samples
from npu_assets.config.boards import Preprocessing
from npu_assets.qnn.metadata import Tensor

RECORDING = "recording.json"
WHOLE = "model"
"""The name of the data for the whole model, as against that for one partition."""

_MIN_SQNR_DB = {"w8a8": 15.0, "w8a16": 20.0, "fp16": 30.0, AS_IS: 20.0}
_MIN_TOP1 = 0.75
_CLASSIFIER = re.compile("logit|prob|class|softmax|predict", re.IGNORECASE)


def _is_classifier(outputs: Sequence[Tensor], folder: Path) -> bool:
    """An embedding has the same shape, so a name, ImageNet's size or a sum of one must tell."""
    first = outputs[0]
    if len(outputs) > 1 or len(first.shape) != 2 or first.shape[1] < 2:
        return False
    with np.load(folder / f"{WHOLE}_0.npz") as arrays:
        rows = arrays["out_0"]
    are_shares = (rows >= 0).all() and np.allclose(rows.sum(axis=1), 1, atol=0.05)
    return bool(_CLASSIFIER.search(first.name) or first.shape[1] in (1000, 1001) or are_shares)


class Gates(BaseModel):
    min_sqnr_db: float | None = None
    min_cosine: float | None = None
    min_top1: float | None = None
    padding_mask: str | None = None

    def mask_index(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> int | None:
        if self.padding_mask is None:
            return None
        for number, mask in enumerate(inputs):
            fits = any(out.shape[:-1][: len(mask.shape)] == mask.shape for out in outputs)
            if mask.name == self.padding_mask and fits:
                return number
        raise BuildError(
            f"validation.padding_mask names '{self.padding_mask}', which is no input with the"
            f" leading axes of an output. The model takes {described(inputs)} and gives"
            f" {described(outputs)}. Correct or remove it."
        )

    def completed(self, precision: str, outputs: Sequence[Tensor], folder: Path) -> "Gates":
        """With defaults for what the entry leaves open. `folder` holds the recorded samples."""
        top1 = _MIN_TOP1 if _is_classifier(outputs, folder) else None
        return Gates(
            min_sqnr_db=self.min_sqnr_db or _MIN_SQNR_DB[precision],
            min_cosine=self.min_cosine,
            min_top1=top1 if self.min_top1 is None else self.min_top1 or None,
            padding_mask=self.padding_mask,
        )


class Partition(BaseModel):
    """One of a LiteRT model's context binaries, to be run through ONNX Runtime."""

    binary: str
    graph: str
    wrapper: Interface
    """A model in this folder that runs it."""
    data: str


class Recording(BaseModel):
    """`<data>_<sample>.npz` holds real values as in_0, in_1, ..., out_0, ..."""

    format_version: int = 1
    samples: int
    origin: str
    reference: str
    gates: Gates
    mask_input: int | None = None
    partitions: list[Partition] = Field(default_factory=list)


def read_recording(folder: Path) -> Recording:
    return read_versioned(folder / RECORDING, Recording, "Run the build again.")


def write_recording(folder: Path, recording: Recording) -> None:
    files.write_json(folder / RECORDING, recording.model_dump(mode="json"))


class Evaluating(NamedTuple):
    limit: int
    data: Path | None = None
    calibration: Path | None = None
    preprocessing: Preprocessing | None = None

    def samples(self, inputs: Sequence[Tensor]) -> tuple[Iterator[Sample], str]:
        """The samples to judge a model on, and what to call them."""
        if not (path := self.data or self.calibration):
            return random_samples(inputs, self.limit), "random samples"
        samples = Samples(path, inputs, self.preprocessing)
        if self.data:
            return islice(samples, self.limit), "samples of validation.data"
        if kept := held_out(len(samples)):
            chosen = (sample for number, sample in enumerate(samples) if number in kept)
            return islice(chosen, min(self.limit, len(kept))), "samples held out from calibration"
        return islice(samples, self.limit), "calibration samples (too few to hold any out)"


def save_sample(
    folder: Path, data: str, number: int, model: Interface, arrays: Iterable[Array]
) -> None:
    """`arrays` are the inputs and then the outputs of `model`, in its own types."""
    keys = [f"in_{n}" for n in range(len(model.inputs))]
    keys += [f"out_{n}" for n in range(len(model.outputs))]
    real = {}
    for key, tensor, array in zip(keys, (*model.inputs, *model.outputs), arrays, strict=True):
        if array.shape != tensor.shape:
            raise BuildError(
                f"The shape of '{tensor.name}' changes with the data, and the NPU needs static"
                " shapes. Export the model without the step that changes it."
            )
        if not np.isfinite(array).all():
            raise BuildError(
                f"The source model gives NaN or infinity in '{tensor.name}' for evaluation sample"
                f" {number}, so there is nothing to compare with. Check the weights and the data."
            )
        real[key] = to_real(array, tensor)
    np.savez(folder / f"{data}_{number}.npz", allow_pickle=False, **real)
