"""What a vision tower declares: its shape, its preprocessing, and how to read its weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from npu_assets.base import files
from npu_assets.models.tensors import Floats
from npu_assets.models.transformer import Attention, Linear, Mlp, Norm, TensorReader


@dataclass(frozen=True)
class TowerShape:
    """A tower cuts a picture into patches, and merges each square cell of them into one token."""

    width: int
    layers: int
    heads: int
    layer_weights: int
    patch_size: int
    merge: int
    """A cell is this many patches wide."""
    tokens: int
    """The most tokens that one run gives."""
    output_width: int
    tile_size: int | None = None
    """Every input is a square of this size. Without it, inputs have any shape that fits."""
    rope_theta: float | None = None
    window_patches: int = 0
    windowed_layers: frozenset[int] = frozenset()
    """In these layers a patch sees only its own square window, of `window_patches` a side."""
    deepstack_layers: tuple[int, ...] = ()
    """The streams after these layers also become tokens, which the decoder's first layers add."""

    @property
    def patches(self) -> int:
        """The number of rows in the tower's graphs."""
        return self.tokens * self.merge**2

    @property
    def cell_size(self) -> int:
        """The side of a cell, in pixels."""
        return self.patch_size * self.merge


@dataclass(frozen=True)
class Merger:
    """A merger normalises a cell's patches, and projects them to the decoder's width.

    The norm is of each patch, or of the whole cell if it has that size. GELU follows `hidden`.
    """

    norm: Norm
    hidden: Linear | None
    output: Linear


@dataclass(frozen=True)
class Normalization:
    """Pixels become (byte * rescale_factor - mean) / std."""

    rescale_factor: float
    mean: list[float]
    std: list[float]


class Tower(Protocol):
    """A tower is described by a checkpoint's small files. Only its `read_` methods need weights."""

    shape: TowerShape
    normalization: Normalization
    settings: dict[str, Any]
    """`npu_runner.picture_input` prepares pictures by these."""

    def read_patch_embedding(self, tensors: TensorReader) -> Linear:
        """Return the layer that takes a patch as its channels, rows and columns."""

    def read_position_table(self, tensors: TensorReader) -> Floats | None:
        """Return learnt positions, [side, side, width], which are stretched over the patches."""

    def read_layer(self, tensors: TensorReader, index: int) -> tuple[Attention, Mlp]:
        """Return the blocks of one layer."""

    def read_merger(self, tensors: TensorReader, level: int) -> Merger:
        """Return the merger of the last layer for level 0, and else a DeepStack merger."""


def read_processor(checkpoint: Path) -> dict[str, Any]:
    """Read the image processor's settings. `transformers` 5 nests them in the processor's."""
    nested, own = checkpoint / "processor_config.json", checkpoint / "preprocessor_config.json"
    if nested.is_file() and (settings := files.read_json(nested).get("image_processor")):
        return dict(settings)
    return files.read_json(own)


def read_normalization(processor: dict[str, Any], default: Normalization) -> Normalization:
    """Return what the image processor does to each byte."""
    factor = processor.get("rescale_factor", default.rescale_factor)
    if not processor.get("do_rescale", True):
        factor = 1
    if not processor.get("do_normalize", True):
        return Normalization(factor, [0], [1])
    mean, std = processor.get("image_mean", default.mean), processor.get("image_std", default.std)
    return Normalization(factor, mean, std)
