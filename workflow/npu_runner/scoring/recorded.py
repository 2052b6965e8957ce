"""An ONNX or LiteRT model is scored on samples that were recorded with the reference's outputs."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from npu_runner.scoring.outputs import Array, Json
from npu_runner.scoring.score import Score

Run = Callable[[Sequence[Array]], Sequence[Array]]
"""Such a function runs a model on one sample. Inputs and outputs have their stored types."""

WHOLE = "model"
"""This names the samples of the whole model. Each NPU partition's have a name of their own."""


def _to_stored(values: Array, tensor: Json) -> Array:
    """Convert real values to the tensor's type and shape, quantising them if it has a scale."""
    if tensor["scale"]:
        limits = np.iinfo(tensor["dtype"])
        steps = np.rint(values.astype(np.float64) / tensor["scale"]) + tensor["zero_point"]
        values = steps.clip(limits.min, limits.max)
    return values.astype(tensor["dtype"]).reshape(tensor["shape"])


def _to_real(values: Array, tensor: Json) -> Array:
    """Dequantise values with the tensor's scale and zero point."""
    steps = values.astype(np.float64) - int(tensor["zero_point"])
    return steps * float(tensor["scale"] or 1)


def add_to_digest(digest: "hashlib._Hash", inputs: Iterable[Array]) -> None:
    """Add one sample's real values, whatever types the model takes them in."""
    for values in inputs:
        digest.update(values.astype("<f8").tobytes())


class Recorded:
    """This is a folder of samples with the reference's outputs.

    In each method, `model` is a manifest's description of a model's inputs and outputs.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.about = json.loads((folder / "recording.json").read_bytes())

    def load_sample(self, model: Json, data: str, number: int) -> tuple[list[Array], list[Array]]:
        """Return a recorded sample's inputs in the model's types, and its expected outputs."""
        with np.load(self.folder / f"{data}_{number}.npz") as arrays:
            inputs = [_to_stored(arrays[f"in_{n}"], t) for n, t in enumerate(model["inputs"])]
            return inputs, [arrays[f"out_{n}"] for n in range(len(model["outputs"]))]

    def digest_samples(self) -> str:
        """Return a digest of the inputs. Figures can be compared only where it is the same."""
        digest = hashlib.sha256()
        for number in range(self.about["samples"]):
            with np.load(self.folder / f"{WHOLE}_{number}.npz") as arrays:
                add_to_digest(digest, (arrays[key] for key in arrays if key.startswith("in_")))
        return digest.hexdigest()

    def _load_ties(self, number: int) -> dict[str, Array]:
        if not (path := self.folder / f"ties_{number}.npz").exists():
            return {}
        with np.load(path) as arrays:
            return dict(arrays)

    def score(
        self, run: Run, model: Json, data: str = WHOLE, first: Sequence[Array] = ()
    ) -> tuple[Score, Sequence[Array]]:
        """Score `run` on every sample. Also return its real outputs for the first of them.

        If those outputs are given as `first`, that sample is not run again.
        """
        gates, mask_input = self.about["gates"], self.about["mask_input"]
        if data != WHOLE:
            gates, mask_input = {"min_sqnr_db": gates["min_sqnr_db"]}, None
        score = Score([tensor["name"] for tensor in model["outputs"]], gates)
        groups = self.about.get("groups") or [""] * self.about["samples"]
        for number, group in enumerate(groups):
            inputs, wanted = self.load_sample(model, data, number)
            got = first
            if number or not first:
                got = [_to_real(*pair) for pair in zip(run(inputs), model["outputs"], strict=True)]
            mask = None
            if mask_input is not None:
                mask = _to_real(inputs[mask_input], model["inputs"][mask_input])
            ties = self._load_ties(number) if data == WHOLE else None
            score.add(wanted, got, mask, ties, group)
            first = first or got
        return score, first
