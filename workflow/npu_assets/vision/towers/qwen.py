"""The towers of Qwen2.5-VL and Qwen3-VL take a picture of any shape, with RoPE over its patches."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL.Image import Resampling

from npu_assets.models.tensors import TOWER, Floats
from npu_assets.models.transformer import (
    Attention,
    Linear,
    Mlp,
    Norm,
    TensorReader,
    read_activation,
    read_size,
)
from npu_assets.models.wrapped_decoders import DEEPSTACK_DEFAULT
from npu_assets.vision.towers.tower import (
    Merger,
    Normalization,
    TowerShape,
    read_normalization,
    read_processor,
)

TOKENS_A_TILE = 256

_MODEL, _EPSILON = f"{TOWER}visual", 1e-6
_SIZES = ("hidden_size", "intermediate_size", "depth", "num_heads", "patch_size")
_CLIP = Normalization(
    1 / 255, [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
)


class _QwenTower:
    defaults: ClassVar[dict[str, Any]]
    mlp_matrices: ClassVar[int]
    biased_patches: ClassVar[bool]

    def __init__(
        self, checkpoint: Path, config: dict[str, Any], output_width: int, image_tiles: int
    ) -> None:
        shared = {"num_heads": 16, "spatial_merge_size": 2, "temporal_patch_size": 2}
        path, vision = checkpoint / "config.json", shared | self.defaults | config["vision_config"]
        width, self._inner, layers, heads, patch_size = (read_size(vision, k, path) for k in _SIZES)
        self._vision, self._activation = vision, read_activation(vision, "hidden_act", path)
        merge, processor = read_size(vision, "spatial_merge_size", path), read_processor(checkpoint)
        cell, size = patch_size * merge, processor.get("size") or {}
        own_least = processor.get("min_pixels") or size["shortest_edge"]
        own_most = processor.get("max_pixels") or size["longest_edge"]
        most = max(min(own_most, image_tiles * TOKENS_A_TILE * cell**2), cell**2)
        shape = TowerShape(
            width=width,
            layers=layers,
            heads=heads,
            layer_weights=width * (4 * width + self.mlp_matrices * self._inner),
            patch_size=patch_size,
            merge=merge,
            tokens=most // cell**2,
            output_width=output_width,
            rope_theta=float((vision.get("rope_parameters") or {}).get("rope_theta", 1e4)),
        )
        self.shape = self._complete_shape(shape)
        self.normalization = read_normalization(processor, _CLIP)
        self.settings: dict[str, Any] = {
            "cell_size": cell,
            "min_pixels": min(own_least, most),
            "max_pixels": most,
            "resample": int(processor.get("resample", Resampling.BICUBIC)),
        }

    def _complete_shape(self, shape: TowerShape) -> TowerShape:
        raise NotImplementedError

    def read_patch_embedding(self, tensors: TensorReader) -> Linear:
        """Return the layer that takes one patch. A picture is repeated as frames, which add up."""
        width, size, frames = (
            self.shape.width,
            self.shape.patch_size,
            self._vision["temporal_patch_size"],
        )
        module = f"{_MODEL}.patch_embed.proj"
        read = tensors.read_linear(module, width, 3, frames, size, size, biased=self.biased_patches)
        return Linear(
            read.weight.reshape(width, 3, frames, -1).sum(axis=2).reshape(width, -1), read.bias
        )

    def _read_attention(self, tensors: TensorReader, layer: str, norm: Norm) -> Attention:
        width = self.shape.width
        fused = tensors.read_linear(f"{layer}.attn.qkv", 3 * width, width)
        query, key, value = map(Linear, np.split(fused.weight, 3), np.split(fused.bias, 3))
        output = tensors.read_linear(f"{layer}.attn.proj", width, width)
        return Attention(norm, query, key, value, output, self.shape.heads)

    def _read_merger(self, tensors: TensorReader, norm: Norm, hidden: str, output: str) -> Merger:
        joined = self.shape.width * self.shape.merge**2
        first = tensors.read_linear(hidden, joined, joined)
        return Merger(norm, first, tensors.read_linear(output, self.shape.output_width, joined))


class Qwen25Tower(_QwenTower):
    """This tower has RMSNorms and gated MLPs, and most of its layers attend within windows."""

    defaults: ClassVar[dict[str, Any]] = {
        **dict(zip(_SIZES, (3584, 3420, 32, 16, 14), strict=True)),
        "hidden_act": "silu",
        "window_size": 112,
        "fullatt_block_indexes": (7, 15, 23, 31),
    }
    mlp_matrices, biased_patches = 3, False

    def _complete_shape(self, shape: TowerShape) -> TowerShape:
        windowed = frozenset(range(shape.layers)).difference(self._vision["fullatt_block_indexes"])
        window_patches = self._vision["window_size"] // shape.cell_size * shape.merge
        return replace(shape, window_patches=window_patches, windowed_layers=windowed)

    def read_position_table(self, tensors: TensorReader) -> None:
        """Return nothing, since RoPE alone gives the positions."""

    def read_layer(self, tensors: TensorReader, index: int) -> tuple[Attention, Mlp]:
        """Return the blocks of one layer."""
        layer, width = f"{_MODEL}.blocks.{index}", self.shape.width
        first, second = (tensors.read_rms_norm(f"{layer}.norm{n}", width, _EPSILON) for n in (1, 2))
        gate, up = (
            tensors.read_linear(f"{layer}.mlp.{n}_proj", self._inner, width) for n in ("gate", "up")
        )
        down = tensors.read_linear(f"{layer}.mlp.down_proj", width, self._inner)
        mlp = Mlp(second, up, down, self._activation, gate)
        return self._read_attention(tensors, layer, first), mlp

    def read_merger(self, tensors: TensorReader, level: int) -> Merger:
        """Return the one merger."""
        module = f"{_MODEL}.merger"
        norm = tensors.read_rms_norm(f"{module}.ln_q", self.shape.width, _EPSILON)
        return self._read_merger(tensors, norm, f"{module}.mlp.0", f"{module}.mlp.2")


class Qwen3Tower(_QwenTower):
    """This tower has learnt positions besides RoPE, and DeepStack mergers after some layers."""

    defaults: ClassVar[dict[str, Any]] = {
        **dict(zip(_SIZES, (1152, 4304, 27, 16, 16), strict=True)),
        "hidden_act": "gelu_pytorch_tanh",
        "num_position_embeddings": 2304,
        "deepstack_visual_indexes": DEEPSTACK_DEFAULT,
    }
    mlp_matrices, biased_patches = 2, True

    def _complete_shape(self, shape: TowerShape) -> TowerShape:
        layers = tuple(self._vision["deepstack_visual_indexes"])
        if list(layers) != sorted(set(layers).intersection(range(shape.layers))):
            raise ValueError(f"deepstack_visual_indexes {list(layers)} are not layers, in order")
        return replace(shape, deepstack_layers=layers)

    def read_position_table(self, tensors: TensorReader) -> Floats:
        """Return the square table that is stretched over any picture."""
        count = self._vision["num_position_embeddings"]
        table = tensors.read(f"{_MODEL}.pos_embed.weight", count, self.shape.width)
        return table.reshape(math.isqrt(count), -1, self.shape.width)

    def read_layer(self, tensors: TensorReader, index: int) -> tuple[Attention, Mlp]:
        """Return the blocks of one layer."""
        layer, width = f"{_MODEL}.blocks.{index}", self.shape.width
        first, second = (
            tensors.read_layer_norm(f"{layer}.norm{n}", width, _EPSILON) for n in (1, 2)
        )
        up = tensors.read_linear(f"{layer}.mlp.linear_fc1", self._inner, width)
        down = tensors.read_linear(f"{layer}.mlp.linear_fc2", width, self._inner)
        return self._read_attention(tensors, layer, first), Mlp(second, up, down, self._activation)

    def read_merger(self, tensors: TensorReader, level: int) -> Merger:
        """Return the last merger for level 0. A DeepStack merger normalises a cell as a whole."""
        module, size = f"{_MODEL}.merger", self.shape.width
        if level:
            module, size = f"{_MODEL}.deepstack_merger_list.{level - 1}", size * self.shape.merge**2
        norm = tensors.read_layer_norm(f"{module}.norm", size, _EPSILON)
        return self._read_merger(tensors, norm, f"{module}.linear_fc1", f"{module}.linear_fc2")
