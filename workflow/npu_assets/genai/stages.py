"""The CPU stages around the graphs: position processor, quantizer and dequantizer.

GenAI's own count of past tokens is wrong after two appends and in later turns. So the pipeline
declares one cache layer more than the model has, and keeps its own state there: the length in the
key buffer, and each token's id in the value buffer. GenAI zeroes both for every new generator.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from npu_assets.base import files
from npu_assets.base.onnx_graph import Builder, Shape, element_type
from npu_assets.genai import cache
from npu_assets.genai.tokenizer_files import TokenIds, read_token_ids
from npu_assets.llm.fit import mask_floor
from npu_assets.llm.layout import COS, LOGITS, MASK, POSITIONAL, SIN, TOKENS, Layout, read_layout
from npu_assets.llm.model.rope import rope_tables
from npu_assets.qnn.wrap import encoding_of

GENAI_TOKENS, GENAI_LOGITS = "token_ids", "logits_dequantized"
CONTEXT_IS_FULL = "context_is_full"
POSITIONS_FILE = "position-processor.onnx"
QUANTIZER_FILE = "quantizer.onnx"
DEQUANTIZER_FILE = "dequantizer.onnx"

_ROWS, _STOP_PLACE, _STOP_BOOST = "logit_rows", "stop_place", "stop_boost"
_DIGITS = [1, 1 << 8, 1 << 16]  # the state holds each number in three bytes
_CERTAIN = 1e6
_INT64 = element_type("int64")


def _real(name: str) -> str:
    return f"{name}_before_quantizer"


def _any_window(layout: Layout, name: str) -> Shape:
    shape = layout.tensor(name).shape
    return (*shape[:-2], "window", shape[-1])


class _State:
    """A list of numbers in one buffer of the extra cache layer."""

    def __init__(self, builder: Builder, layout: Layout, kind: str) -> None:
        self._builder, self._layout = builder, layout
        shape = cache.buffer_shape(layout)
        self._buffer = builder.input(cache.PAST[kind] % layout.layers, "uint8", shape)
        self._updated = builder.output(cache.PRESENT[kind] % layout.layers, "uint8", shape)

    def places(self, indices: str) -> str:
        op = self._builder.op
        first = op("Mul", op("Reshape", indices, [-1, 1, 1]), len(_DIGITS))
        offsets = op("Add", first, np.arange(len(_DIGITS))[:, None])
        return cache.byte_places(self._builder, offsets, self._layout)

    def read(self, places: str) -> str:
        op = self._builder.op
        digits = op("Cast", op("GatherND", self._buffer, places), to=_INT64)
        return op("ReduceSum", op("Mul", digits, _DIGITS), [1], keepdims=0)

    def write(self, places: str, numbers: str) -> None:
        op = self._builder.op
        digits = op("Mod", op("Div", op("Reshape", numbers, [-1, 1]), _DIGITS), 256)
        stored = op("Cast", digits, to=element_type("uint8"))
        op("ScatterND", self._buffer, places, stored, out=self._updated)


def _add_mask(builder: Builder, layout: Layout, start: str, window: str, steps: str) -> None:
    """A token sees the slots below the window's start, and the window up to itself."""
    op, columns = builder.op, builder.constant(np.arange(layout.context))
    in_window = op("Sub", columns, op("Sub", layout.context, window))
    so_far = op("LessOrEqual", in_window, op("Reshape", steps, [1, 1, -1, 1]))
    causal = op("And", op("GreaterOrEqual", in_window, 0), so_far)
    visible = op("Or", op("Less", columns, start), causal)
    op("Where", visible, np.float32(0), np.float32(mask_floor(layout)), out=_real(MASK))


def position_processor(layout: Layout, config: Mapping[str, Any], ids: TokenIds) -> Builder:
    builder = Builder("position-processor")
    op = builder.op
    given = builder.input(GENAI_TOKENS, "int32", (1, "window"))
    lengths, history = _State(builder, layout, "key"), _State(builder, layout, "value")
    tokens = op("Cast", op("Reshape", given, [-1]), to=_INT64)
    window = op("Size", tokens)
    steps = op("Range", 0, window, 1)

    # GenAI pads every append to a whole window.
    count = op("ReduceMax", op("Where", op("Equal", tokens, ids.pad), 1, op("Add", steps, 1)))
    length_place = lengths.places(builder.constant([0]))
    before = lengths.read(length_place)
    # This lookup fails past the capacity. All later nodes need its result, so nothing is written.
    in_range = np.arange(layout.capacity + 1)
    after = op("Gather", in_range, op("Add", before, count), name=CONTEXT_IS_FULL)
    lengths.write(length_place, after)

    # A window that would end past the last slot starts earlier, and repeats stored tokens.
    before = op("Sub", after, count)
    start = op("Min", before, op("Sub", layout.capacity, window))
    shift, positions = op("Sub", before, start), op("Add", start, steps)
    places, source = history.places(positions), op("Sub", steps, shift)
    fresh = op("Gather", tokens, op("Max", source, 0))
    tokens = op("Where", op("Less", source, 0), history.read(places), fresh)
    history.write(places, tokens)

    dtype = layout.tensor(TOKENS).dtype
    fed = builder.output(TOKENS, dtype, (1, "window"))
    op("Cast", op("Reshape", tokens, [1, -1]), to=element_type(dtype), out=fed)
    _add_mask(builder, layout, start, window, steps)
    tables = rope_tables(config, layout.head_size, layout.context)
    for name, table in zip((COS, SIN), tables, strict=True):
        op("Gather", table, op("Reshape", positions, [1, 1, -1]), out=_real(name))
    for name in POSITIONAL:
        builder.output(_real(name), "float32", _any_window(layout, name))
    cache.add_slots(builder, layout, start, positions)

    rows = builder.output(_ROWS, "int64", ("window",))
    op("Min", op("Add", steps, shift), op("Sub", window, 1), out=rows)
    stop_place = builder.output(_STOP_PLACE, "int64", (1, 3))
    op("Add", op("Mul", count, [[0, 1, 0]]), [[0, -1, ids.eos[0]]], out=stop_place)
    boost = builder.output(_STOP_BOOST, "float32", (1,))
    op("Where", op("Equal", after, layout.capacity), np.float32(_CERTAIN), np.float32(0), out=boost)
    return builder


def quantizer(layout: Layout) -> Builder:
    builder = Builder("quantizer")
    for name in POSITIONAL:
        tensor, shape = layout.tensor(name), _any_window(layout, name)
        real = builder.input(_real(name), "float32", shape)
        stored = builder.output(name, tensor.dtype, shape)
        builder.op("QuantizeLinear", real, *encoding_of(builder, tensor), out=stored)
    return builder


def dequantizer(layout: Layout) -> Builder:
    """Real logits in the rows where GenAI looks for them, and a certain EOS at a full context."""
    builder = Builder("dequantizer")
    tensor, shape = layout.tensor(LOGITS), _any_window(layout, LOGITS)
    logits = builder.input(LOGITS, tensor.dtype, shape)
    rows = builder.input(_ROWS, "int64", ("window",))
    place = builder.input(_STOP_PLACE, "int64", (1, 3))
    boost = builder.input(_STOP_BOOST, "float32", (1,))
    encoding = encoding_of(builder, tensor)

    # Moving rows and forcing a stop each copy all the logits, and only a late window needs them.
    usual, late = Builder("usual"), Builder("late")
    usual.op("DequantizeLinear", logits, *encoding, out=usual.output("as_given", "float32", shape))
    real = late.op("DequantizeLinear", late.op("Gather", logits, rows, axis=1), *encoding)
    moved = late.output("moved", "float32", shape)
    late.op("ScatterND", real, place, boost, reduction="add", out=moved)
    is_shifted = builder.op("Greater", builder.op("Slice", rows, [0], [1]), 0)
    is_late = builder.op("Or", is_shifted, builder.op("Greater", boost, np.float32(0)))
    result = builder.output(GENAI_LOGITS, "float32", shape)
    builder.op("If", is_late, then_branch=late.graph, else_branch=usual.graph, out=result)
    return builder


def save_stages(layout: Layout, checkpoint: Path, tokenizer: Path, folder: Path) -> None:
    config = files.read_json(checkpoint / "config.json")
    position_processor(layout, config, read_token_ids(tokenizer)).save(folder / POSITIONS_FILE)
    quantizer(layout).save(folder / QUANTIZER_FILE)
    dequantizer(layout).save(folder / DEQUANTIZER_FILE)


def write_stages(*, layout: Path, checkpoint: Path, tokenizer: Path, output: Path) -> None:
    output.mkdir()
    save_stages(read_layout(layout), checkpoint, tokenizer, output)
