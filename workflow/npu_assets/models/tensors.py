"""Tensors in memory-mapped weight files, under the names that a plain decoder gives them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy the name bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from npu_assets.base.errors import BuildError
from npu_assets.models.torch_file import TensorView, list_views

Floats = NDArray[np.float32]

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"
TOWER = "tower."
"""The names of a vision tower's tensors start with this."""
ALL = slice(None)

_FLOAT_TYPES = ("BF16", "F16", "F32")
_TEXT_MODEL = re.compile(r"^(model\.)?(language|text)_model\.(model\.)?")
_TOWER = re.compile(r"(?:model\.)?((?:vision_model|connector|visual)\..*)")
_INNER_MODULES = ("layers.", "embed_tokens.", "norm.", "embedding_norm.")
_NO_WEIGHTS = re.compile(
    r"(model\.)?(vision_tower|multi_modal_projector|mtp)\..*|.*rotary_emb\.inv_freq"
)


def canonicalize_name(name: str) -> str | None:
    """Return the name that a plain decoder gives this tensor.

    Gemma 3's vision half, layers for multi-token prediction, and tables that are computed give
    `None`.
    """
    if _NO_WEIGHTS.fullmatch(name):
        return None
    if in_tower := _TOWER.fullmatch(name):
        return TOWER + in_tower[1]
    name = _TEXT_MODEL.sub("", name)
    return f"model.{name}" if name.startswith(_INNER_MODULES) else name


@contextmanager
def _open_safetensors(path: Path) -> Iterator[Any]:
    """Each read maps the file afresh, so that pages already used leave the process."""
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except SafetensorError as error:
        raise BuildError(
            f"The weight file {path} is truncated or corrupt ({error}). Download it again."
        ) from error


@dataclass(frozen=True)
class Stored:
    """This is a tensor in a weight file, whose values are read only when asked for."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    view: TensorView | None = None
    """A tensor in one of PyTorch's own files lies here."""

    def __str__(self) -> str:
        return f"{self.name} in {self.file}"

    @property
    def is_float(self) -> bool:
        """Whether it holds the weights themselves, and not a quantised form of them."""
        return self.dtype in _FLOAT_TYPES

    def require_float(self) -> None:
        """Refuse a tensor that is already quantised."""
        if not self.is_float:
            raise BuildError(f"{self} is {self.dtype}. Use a bf16, fp16 or fp32 checkpoint.")

    def _load(self, rows: slice | tuple[slice, slice]) -> Any:
        if self.view:
            return self.view.map(self.file)[rows]
        with _open_safetensors(self.file) as file:
            return file.get_tensor(self.name) if rows == ALL else file.get_slice(self.name)[rows]

    def read(self, rows: slice | tuple[slice, slice] = ALL) -> Floats:
        """Return rows in float32, and refuse them if any value is not finite."""
        self.require_float()
        values: Floats = self._load(rows).astype(np.float32, order="C")
        if not np.isfinite(values).all():
            raise BuildError(f"{self} holds NaN or infinite values.")
        return values


def list_stored_tensors(path: Path) -> list[Stored]:
    """List a file's tensors without reading their values."""
    if path.suffix == ".bin":
        views = list_views(path).items()
        return [Stored(path, name, tuple(view.shape), view.dtype, view) for name, view in views]
    with _open_safetensors(path) as file:
        slices = ((name, file.get_slice(name)) for name in file.keys())  # noqa: SIM118
        return [Stored(path, name, tuple(s.get_shape()), s.get_dtype()) for name, s in slices]
