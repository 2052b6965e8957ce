"""This step calibrates a vision tower on pictures, and writes it as a chain of NPU graphs."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from npu_assets.base.isolation import isolated
from npu_assets.base.progress import Meter
from npu_assets.graphs.quantizing_ops import QuantizingOps
from npu_assets.graphs.transformer_blocks import emit_attention, emit_mlp, group_encoder_layers
from npu_assets.graphs.transformer_ops import Value
from npu_assets.models.tensors import Floats
from npu_assets.models.transformer import Linear, TensorReader
from npu_assets.qnn.tensor_names import TOWER_CHAIN
from npu_assets.quantize.arithmetic import Workers, pin_kernels
from npu_assets.quantize.rotation import rotate
from npu_assets.vision import tensor_names as names
from npu_assets.vision.patches import Patches, cut_patches
from npu_assets.vision.towers import read_tower
from npu_assets.vision.towers.tower import Tower

_UNIT_RANGE = [np.ones((1, 1), np.float32)]


class _Writer:
    def __init__(
        self, tower: Tower, tensors: TensorReader, ops: QuantizingOps, pictures: list[Patches]
    ) -> None:
        self._tower, self._shape, self._tensors = tower, tower.shape, tensors
        self._ops, self._pictures = ops, pictures

    def _emit_embedding(self) -> Value:
        ops, shape, pictures = self._ops, self._shape, self._pictures
        samples = [picture.values for picture in pictures]
        patches = ops.input(names.PATCHES, shape.patches, 3 * shape.patch_size**2, samples)
        hidden = ops.linear(
            patches, ops.rebase_writer(self._tower.read_patch_embedding(self._tensors))
        )
        if (table := self._tower.read_position_table(self._tensors)) is None:
            return hidden
        rebased = ops.rebase(table)
        if shape.tile_size:  # ONNX Runtime cannot load a binary whose input folds to a constant
            return ops.add_constant(hidden, pictures[0].stretch_positions(rebased))
        declared = ops.input(names.POSITIONS, shape.patches, shape.width, [rebased])
        samples = [picture.stretch_positions(rebased) for picture in pictures]
        return ops.add(hidden, replace(declared, samples=samples))

    def _declare_table(self, name: str, samples: list[Floats]) -> Value:
        declared = self._ops.input(name, self._shape.patches, samples[0].shape[1], _UNIT_RANGE)
        return replace(declared, samples=samples)

    def _declare_rope(self) -> tuple[Value, Value] | None:
        if not self._shape.rope_theta:
            return None
        cos, sin = zip(
            *(each.make_rope_tables(self._shape) for each in self._pictures), strict=True
        )
        return self._declare_table(names.COS, list(cos)), self._declare_table(names.SIN, list(sin))

    def _declare_mask(self, index: int) -> Value | None:
        """A picture with fewer patches than the graph has rows must not see the other rows."""
        shape, name, side = self._shape, names.PICTURE_MASK, self._shape.patches
        if shape.tile_size:
            return None
        if index in shape.windowed_layers:
            name, side = names.WINDOW_MASK, shape.window_patches
        samples = [picture.make_window_mask(side) for picture in self._pictures]
        return self._ops.input_mask(name, shape.patches, shape.patches, samples)

    def _emit_merger(self, hidden: Value, level: int) -> None:
        """The output is in the basis of the decoder's rotated residual stream."""
        ops, merger = self._ops, self._tower.read_merger(self._tensors, level)
        normed_rows = len(merger.norm.weight) // self._shape.width
        normed = ops.normalize(ops.join_rows(hidden, normed_rows), merger.norm)
        cells = ops.join_rows(normed, self._shape.merge**2 // normed_rows)
        output = Linear(rotate(merger.output.weight.T).T, rotate(merger.output.bias))
        if merger.hidden:
            inner = ops.linear(cells, ops.rebase_reader(merger.norm, merger.hidden))
            features = ops.linear(ops.activate(inner, "gelu"), output)
        else:
            features = ops.linear(cells, ops.rebase_reader(merger.norm, output))
        ops.output(features, names.name_features(level))

    def _emit_layer(self, hidden: Value, index: int) -> Value:
        attention, mlp = self._tower.read_layer(self._tensors, index)
        rope, mask = self._declare_rope(), self._declare_mask(index)
        hidden = emit_mlp(self._ops, mlp, emit_attention(self._ops, attention, hidden, rope, mask))
        if index in self._shape.deepstack_layers:
            self._emit_merger(hidden, self._shape.deepstack_layers.index(index) + 1)
        return hidden

    def write(self, layers_per_part: int | None) -> None:
        ops, shape = self._ops, self._shape
        hidden, meter = None, Meter("Quantising the tower", shape.layers)
        groups = group_encoder_layers(shape.layers, shape.layer_weights, layers_per_part)
        for number, layers in enumerate(groups, 1):
            with ops.write_part(f"{TOWER_CHAIN}_{number}"):
                if hidden is None:
                    hidden = self._emit_embedding()
                else:
                    hidden = ops.take_over(hidden, f"tower_hidden_{layers.start}")
                for index in layers:
                    hidden = self._emit_layer(hidden, index)
                    meter.reach(index + 1)
                if layers.stop < shape.layers:
                    ops.output(hidden, f"tower_hidden_{layers.stop}")
                else:
                    self._emit_merger(hidden, 0)


def _write(
    checkpoint: Path,
    chats: Path,
    image_tiles: int,
    layers_per_part: int | None,
    threads: int,
    folder: Path,
) -> None:
    tower, tensors = read_tower(checkpoint, image_tiles), TensorReader(checkpoint)
    with np.load(chats / names.CALIBRATION_TILES) as tiles:
        pictures = [cut_patches(tiles[name], tower) for name in tiles]
    ops = QuantizingOps(folder, tower.shape.width, Workers(threads))
    _Writer(tower, tensors, ops, pictures).write(layers_per_part)
    if not tower.shape.tile_size and (table := tower.read_position_table(tensors)) is not None:
        np.save(folder / names.POSITION_TABLE, ops.rebase(table))


def write_graphs(
    *,
    checkpoint: Path,
    chats: Path,
    image_tiles: int,
    layers_per_part: int | None = None,
    threads: int = 1,
    output: Path,
) -> None:
    """Write the tower's graphs at w8a16, calibrated on the pictures of `chats`."""
    output.mkdir()
    job = partial(_write, checkpoint, chats, image_tiles, layers_per_part, threads, output)
    isolated(job, "Quantising the tower", env=pin_kernels())
