"""A vision tower in float32, exactly as the checkpoint defines it, run a layer at a time."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from npu_assets.base.progress import track
from npu_assets.models.tensors import Floats
from npu_assets.models.transformer import Attention, Mlp, TensorReader
from npu_assets.models.transformer_reference import (
    activate,
    normalize,
    project,
    run_attention,
    run_mlp,
)
from npu_assets.vision.patches import Patches, cut_patches
from npu_assets.vision.towers.tower import Merger, Tower, TowerShape
from npu_runner.picture_input import Pixels

_HIDDEN = np.float32(1e30)


def _run_layer(
    shape: TowerShape, index: int, blocks: tuple[Attention, Mlp], hidden: Floats, patches: Patches
) -> Floats:
    rope = patches.make_rope_tables(shape) if shape.rope_theta else None
    mask = None
    if index in shape.windowed_layers:
        mask = patches.make_window_mask(shape.window_patches) * _HIDDEN
    return run_mlp(blocks[1], run_attention(blocks[0], hidden, rope, mask))


def _merge(merger: Merger, hidden: Floats) -> Floats:
    normed = normalize(hidden.reshape(-1, len(merger.norm.weight)), merger.norm)
    cells = normed.reshape(-1, merger.output.weight.shape[1])
    if merger.hidden:
        cells = activate(project(cells, merger.hidden), "gelu")
    return project(cells, merger.output)


def run_float_tower(checkpoint: Path, tower: Tower, tiles: Sequence[Pixels]) -> list[Floats]:
    """Return each tile's rows, as [tokens, levels, hidden size]."""
    tensors, shape = TensorReader(checkpoint), tower.shape
    embedding, table = tower.read_patch_embedding(tensors), tower.read_position_table(tensors)
    cut = [cut_patches(tile, tower) for tile in tiles]
    states = [project(patches.values, embedding) for patches in cut]
    if table is not None:
        states = [
            x + patches.stretch_positions(table) for x, patches in zip(states, cut, strict=True)
        ]
    deepstack: list[list[Floats]] = []
    for index in track(range(shape.layers), "Running the float tower"):
        blocks = tower.read_layer(tensors, index)
        states = [_run_layer(shape, index, blocks, *pair) for pair in zip(states, cut, strict=True)]
        if index in shape.deepstack_layers:
            merger = tower.read_merger(tensors, len(deepstack) + 1)
            deepstack.append([_merge(merger, hidden) for hidden in states])
    merger = tower.read_merger(tensors, 0)
    embedded = [_merge(merger, hidden) for hidden in states]
    return [np.stack(levels, axis=1) for levels in zip(embedded, *deepstack, strict=True)]
