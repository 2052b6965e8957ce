"""tower.onnx takes a tile's bytes, runs the tower's graphs, and gives rows for the decoder.

Its CPU nodes do in ONNX what `patches.py` does in NumPy, and pad the patches to the graphs' size.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from onnx import TensorProto

from npu_assets.base.onnx_graph import Builder
from npu_assets.qnn.metadata import Tensor
from npu_assets.qnn.tensor_names import TOWER_CHAIN
from npu_assets.runtimes.chains import Chain, list_tensors, load, store
from npu_assets.vision import tensor_names as names
from npu_assets.vision.patches import make_axis_tables
from npu_assets.vision.towers.tower import Tower
from npu_runner.sessions.genai_config import IMAGE_ROWS


class _Inputs:
    """This adds the nodes that make each input of the graphs."""

    def __init__(self, builder: Builder, tower: Tower) -> None:
        self._op, self._tower, self._shape = builder.op, tower, tower.shape
        op, shape = builder.op, tower.shape
        sides = (shape.tile_size or "height", shape.tile_size or "width")
        self._pixels = builder.input(names.PIXELS, "uint8", (*sides, 3))
        self._cells = op("Div", op("Shape", self._pixels, end=2), shape.cell_size)
        self._down, self._across = (op("Gather", self._cells, [axis]) for axis in (0, 1))
        self.tokens = op("Mul", self._down, self._across)
        cell, row, column = np.indices((shape.tokens, shape.merge, shape.merge)).reshape(3, -1)
        self._is_real = op("Less", cell, self.tokens)
        self._rows = op("Add", op("Mul", op("Div", cell, self._across), shape.merge), row)
        self._columns = op("Add", op("Mul", op("Mod", cell, self._across), shape.merge), column)

    def make_patches(self) -> str:
        op, shape, normalization = self._op, self._shape, self._tower.normalization
        kept = op("Slice", self._pixels, [0, 0], op("Mul", self._cells, shape.cell_size))
        std = np.array(normalization.std, np.float32)
        scaled = op(
            "Mul", op("Cast", kept, to=TensorProto.FLOAT), normalization.rescale_factor / std
        )
        values = op("Sub", scaled, np.array(normalization.mean, np.float32) / std)
        within = [shape.merge, shape.patch_size]
        cut = op(
            "Reshape", values, op("Concat", self._down, within, self._across, [*within, 3], axis=0)
        )
        by_cell = op("Transpose", cut, perm=(0, 3, 1, 4, 6, 2, 5))
        patches = op("Reshape", by_cell, [1, -1, 3 * shape.patch_size**2])
        return op(
            "Gather", patches, op("Where", self._is_real, np.arange(shape.patches), 0), axis=1
        )

    def stretch_positions(self, graphs: Path) -> str:
        op, shape = self._op, self._shape
        table = np.load(graphs / names.POSITION_TABLE).transpose(2, 0, 1)[None]
        sides = op("Mul", self._cells, shape.merge)
        bilinear = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
        sizes = op("Concat", [1, shape.width], sides, axis=0)
        stretched = op(
            "Reshape", op("Resize", table, "", "", sizes, **bilinear), [1, shape.width, -1]
        )
        places = op("Add", op("Mul", self._rows, op("Gather", sides, [1])), self._columns)
        rows = op("Transpose", stretched, perm=(0, 2, 1))
        return op("Gather", rows, op("Where", self._is_real, places, 0), axis=1)

    def look_up_rope(self, which: int) -> str:
        op, table = self._op, make_axis_tables(self._shape)[which]
        halves = (op("Gather", table, places) for places in (self._rows, self._columns))
        return op("Unsqueeze", op("Concat", *halves, axis=1), [0])

    def make_mask(self, side: int) -> str:
        op = self._op
        by_row = op("Mul", op("Div", self._rows, side), self._shape.patches)
        windows = op("Where", self._is_real, op("Add", by_row, op("Div", self._columns, side)), -1)
        is_seen = op("Equal", op("Reshape", windows, [1, -1, 1]), windows)
        return op("Where", is_seen, np.float32(0), np.float32(-1))


def wrap_tower(chain: Chain, tower: Tower, graphs: Path, embeddings: Tensor) -> Builder:
    """Return the tower's wrapper. Its output has the encoding of the decoder's `embeddings`."""
    builder, tensors, shape = Builder(TOWER_CHAIN), list_tensors(chain), tower.shape
    inputs = _Inputs(builder, tower)
    makers: dict[str, Callable[[], str]] = {
        names.PATCHES: inputs.make_patches,
        names.POSITIONS: lambda: inputs.stretch_positions(graphs),
        names.COS: lambda: inputs.look_up_rope(0),
        names.SIN: lambda: inputs.look_up_rope(1),
        names.PICTURE_MASK: lambda: inputs.make_mask(shape.patches),
        names.WINDOW_MASK: lambda: inputs.make_mask(shape.window_patches),
    }
    for name, make in makers.items():
        if name in tensors:
            store(builder, make(), tensors[name])
    chain.add_to(builder, {})
    levels = range(1 + len(shape.deepstack_layers))
    features = [load(builder, tensors[names.name_features(level)]) for level in levels]
    rows = builder.op("Squeeze", builder.op("Concat", *features, axis=2), [0])
    result = builder.output(
        IMAGE_ROWS, embeddings.dtype, ("tokens", len(levels) * shape.output_width)
    )
    store(builder, builder.op("Slice", rows, [0], inputs.tokens), embeddings, out=result)
    return builder
