"""SmolVLM and Idefics3 have a SigLIP tower over square tiles, and a pixel shuffle behind it."""

import math
from pathlib import Path
from typing import Any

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
from npu_assets.vision.towers.tower import (
    Merger,
    Normalization,
    TowerShape,
    read_normalization,
    read_processor,
)

_MODEL = f"{TOWER}vision_model"
_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
_NORMALIZATION = Normalization(1 / 255, [0.5] * 3, [0.5] * 3)


class Idefics3Tower:
    """With `image_tiles` under 4, this tower sees only the whole picture."""

    def __init__(
        self, checkpoint: Path, config: dict[str, Any], output_width: int, image_tiles: int
    ) -> None:
        path, vision = checkpoint / "config.json", _DEFAULTS | config["vision_config"]
        width, self._inner, layers, heads, size, patch_size = (
            read_size(vision, key, path) for key in list(_DEFAULTS)[:6]
        )
        self._activation = read_activation(vision, "hidden_act", path)
        self._epsilon, self._side = float(vision["layer_norm_eps"]), size // patch_size
        merge = read_size({"scale_factor": 2} | config, "scale_factor", path)
        processor = read_processor(checkpoint)
        if processor["max_image_size"]["longest_edge"] != size or self._side % merge:
            raise ValueError(f"max_image_size and scale_factor do not suit tiles of {size} pixels")
        self.shape = TowerShape(
            width=width,
            layers=layers,
            heads=heads,
            layer_weights=width * (4 * width + 2 * self._inner),
            patch_size=patch_size,
            merge=merge,
            tokens=(self._side // merge) ** 2,
            output_width=output_width,
            tile_size=size,
        )
        self.normalization = read_normalization(processor, _NORMALIZATION)
        own_edge = processor["size"]["longest_edge"]
        split_edge = min(own_edge, math.isqrt(image_tiles) * size)
        self.settings: dict[str, Any] = {
            "tile_size": size,
            "tokens_a_tile": self.shape.tokens,
            "splits": split_edge > size,
            "longest_edge": split_edge if split_edge > size else own_edge,
            "resample": int(processor.get("resample", Resampling.LANCZOS)),
        }

    def read_patch_embedding(self, tensors: TensorReader) -> Linear:
        """Return the layer that takes a patch as its channels, rows and columns."""
        module, size = f"{_MODEL}.embeddings.patch_embedding", self.shape.patch_size
        return tensors.read_linear(module, self.shape.width, 3, size, size)

    def read_position_table(self, tensors: TensorReader) -> Floats:
        """Return a learnt position for each patch of a tile."""
        name = f"{_MODEL}.embeddings.position_embedding.weight"
        return tensors.read(name, self._side**2, self.shape.width).reshape(
            self._side, self._side, -1
        )

    def read_layer(self, tensors: TensorReader, index: int) -> tuple[Attention, Mlp]:
        """Return the blocks of one layer."""
        layer, width = f"{_MODEL}.encoder.layers.{index}", self.shape.width
        query, key, value, output = (
            tensors.read_linear(f"{layer}.self_attn.{name}_proj", width, width)
            for name in ("q", "k", "v", "out")
        )
        first, second = (self._read_norm(tensors, f"{layer}.layer_norm{n}") for n in (1, 2))
        up = tensors.read_linear(f"{layer}.mlp.fc1", self._inner, width)
        down = tensors.read_linear(f"{layer}.mlp.fc2", width, self._inner)
        attention = Attention(first, query, key, value, output, self.shape.heads)
        return attention, Mlp(second, up, down, self._activation)

    def read_merger(self, tensors: TensorReader, level: int) -> Merger:
        """Return the last norm with the connector."""
        module, shape = f"{TOWER}connector.modality_projection.proj", self.shape
        sizes = shape.output_width, shape.width * shape.merge**2
        output = tensors.read_linear(module, *sizes, biased=False)
        return Merger(self._read_norm(tensors, f"{_MODEL}.post_layernorm"), None, output)

    def _read_norm(self, tensors: TensorReader, module: str) -> Norm:
        return tensors.read_layer_norm(module, self.shape.width, self._epsilon)
