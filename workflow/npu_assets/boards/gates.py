"""Gates are the accuracy limits, such as a minimum SQNR, that each output must meet."""

import re
from collections.abc import Collection, Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np
from pydantic import BaseModel, Field

from npu_assets.base.errors import BuildError, did_you_mean
from npu_assets.boards.interface import AS_IS, describe_tensors, is_quantized_here
from npu_assets.boards.output_layout import Layout, find_layout
from npu_assets.boards.whole_numbers import Whole
from npu_assets.qnn.metadata import Tensor

_MIN_SQNR_DB = {"w8a8": 15.0, "w8a16": 20.0, "auto": 20.0, "fp16": 30.0, AS_IS: 20.0}
_MIN_SLICE_SQNR_DB, _MIN_TOP1, _MIN_EQUAL = 10.0, 0.9, 0.9
_CLASSIFIER = re.compile("logit|prob|class|softmax|predict", re.IGNORECASE)
RANDOM = "random samples"


def _is_classifier(outputs: Sequence[Tensor], folder: Path) -> bool:
    """Return whether the model's only output looks like class scores.

    An embedding has the same shape, so a name, ImageNet's size or a sum of one must tell.
    """
    first = outputs[0]
    if len(outputs) > 1 or len(first.shape) != 2 or first.shape[1] < 2 or is_integer_tensor(first):
        return False
    with np.load(folder / "model_0.npz") as arrays:
        rows = arrays["out_0"]
    are_shares = (rows >= 0).all() and np.allclose(rows.sum(axis=1), 1, atol=0.05)
    return bool(_CLASSIFIER.search(first.name) or first.shape[1] in (1000, 1001) or are_shares)


def is_integer_tensor(tensor: Tensor) -> bool:
    """Return whether a tensor holds plain integers or booleans, and not quantised values."""
    return tensor.scale is None and np.dtype(tensor.dtype).kind in "iub"


def _find_layouts(
    outputs: Sequence[Tensor], traced: Sequence[Whole | None], folder: Path
) -> list[Layout | None]:
    """Locate the whole numbers in each output.

    `traced` is what the graph says of each output. An integer one is whole in any case.
    """
    tied, layouts = find_tied_outputs(folder), []
    for number, (tensor, whole) in enumerate(zip_longest(outputs, traced)):
        key = f"out_{number}"
        if is_integer_tensor(tensor) and not whole:
            whole = Whole(are_labels=key in tied)
        layouts.append(find_layout(folder, key, whole) if whole else None)
    return layouts


def find_tied_outputs(folder: Path) -> set[str]:
    """Return the keys of the recorded outputs that a near tie could change."""
    keys = set()
    for path in folder.glob("ties_*.npz"):
        with np.load(path) as arrays:
            keys.update(arrays)
    return keys


class Gates(BaseModel):
    """Gates hold an entry's accuracy limits and, once completed, those of each output."""

    min_sqnr_db: float | None = None
    min_slice_sqnr_db: float | None = None
    min_cosine: float | None = None
    min_top1: float | None = None
    min_equal: float | None = None
    padding_mask: str | None = None
    by_name: dict[str, dict[str, float]] = Field(default_factory=dict, exclude=True)
    """This is the entry's `validation.outputs`."""
    outputs: list[dict[str, float]] = Field(default_factory=list)
    """`fill_defaults` puts each output's limits here. One with none is left out."""
    layouts: list[Layout | None] = Field(default_factory=list)
    """`fill_defaults` records here where each output has whole numbers."""
    is_excerpt: bool = False
    """This says that the samples are a few of those that are judged, or stand in for real ones.

    A share of few decisions then fails only if chance cannot explain how low it is.
    """
    by_spread: bool = True
    """A slice's error counts against its spread, or for random samples against its size."""

    @property
    def skipped(self) -> list[str]:
        """These are the names of the outputs that the entry leaves out of validation."""
        return [name for name, limits in self.by_name.items() if not limits]

    def find_mask_input(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> int | None:
        """Return the index of the input that `padding_mask` names, or None if it is not set."""
        if self.padding_mask is None:
            return None
        for number, mask in enumerate(inputs):
            fits = any(out.shape[:-1][: len(mask.shape)] == mask.shape for out in outputs)
            if mask.name == self.padding_mask and fits:
                return number
        raise BuildError(
            f"validation.padding_mask names '{self.padding_mask}', which is no input with the"
            f" leading axes of an output. The model takes {describe_tensors(inputs)} and gives"
            f" {describe_tensors(outputs)}. Correct or remove it."
        )

    def check_names(self, outputs: Sequence[Tensor], with_whole: Collection[str] = ()) -> None:
        """Refuse per-output limits that name no output, do not suit it, or check nothing."""
        names = [tensor.name for tensor in outputs]
        if unknown := [name for name in self.by_name if name not in names]:
            name = unknown[0]
            raise BuildError(
                f"validation.outputs names '{name}', which the model does not give."
                f"{did_you_mean(name, names)} It gives {describe_tensors(outputs)}."
            )
        for tensor in outputs:
            has_whole = is_integer_tensor(tensor) or tensor.name in with_whole
            if self.by_name.get(tensor.name, {}).get("min_equal") and not has_whole:
                raise BuildError(
                    f"validation.outputs gives '{tensor.name}' a min_equal, which is for whole"
                    f" numbers. It is {tensor.dtype}, so give it min_sqnr_db or min_cosine."
                )
        if not any(self.by_name.get(name, True) for name in names):
            raise BuildError(
                "validation.outputs leaves nothing to check. Give one output a limit, or set"
                " `validation.emulator: false`."
            )

    def get_min_sqnr_db(self, precision: str) -> float:
        """Return the minimum SQNR in dB: the entry's own, or the default for the precision."""
        return self.min_sqnr_db or _MIN_SQNR_DB[precision]

    def fill_defaults(
        self,
        precision: str,
        outputs: Sequence[Tensor],
        folder: Path,
        origin: str = "",
        traced: Sequence[Whole | None] = (),
    ) -> "Gates":
        """Return a copy with defaults for what the entry leaves open.

        `folder` holds the recorded samples.
        """
        layouts = _find_layouts(outputs, traced, folder)
        self.check_names(outputs, [t.name for t, own in zip(outputs, layouts, strict=True) if own])
        least = self.get_min_sqnr_db(precision)
        defaults = {
            "min_sqnr_db": least,
            "min_slice_sqnr_db": min(_MIN_SLICE_SQNR_DB, least / 2),
            "min_top1": _MIN_TOP1 if _is_classifier(outputs, folder) else None,
            "min_equal": _MIN_EQUAL,
        }
        given = self.model_dump(include={*defaults, "min_cosine"}, exclude_none=True)
        common = {key: limit or None for key, limit in (defaults | given).items()}

        def choose_limits(number: int, tensor: Tensor) -> dict[str, float]:
            if tensor.name in self.by_name:
                return {**self.by_name[tensor.name]}
            chosen = common | {"min_equal": None}
            if number > 0:
                chosen["min_top1"] = None
            layout = layouts[number]
            if layout and layout.labels and common["min_equal"]:
                chosen = {} if layout.is_all_labels else chosen
                chosen["min_equal"] = common["min_equal"]
            if layout and not is_integer_tensor(tensor):
                chosen["min_whole"] = 1
            return {key: limit for key, limit in chosen.items() if limit}

        return self.model_copy(
            update={
                **common,
                "outputs": [choose_limits(*pair) for pair in enumerate(outputs)],
                "layouts": layouts,
                "is_excerpt": origin == RANDOM
                or (self.is_excerpt and is_quantized_here(precision)),
                "by_spread": origin != RANDOM,
            }
        )
