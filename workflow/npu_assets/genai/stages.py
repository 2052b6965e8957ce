"""The CPU stages around the graphs: position processor, quantizer and dequantizer.

GenAI pads nothing here. It runs the pipeline once for each window of an append, but every time
with the whole append, and its own count of past tokens is not to be trusted. So the position
processor keeps its state in two more cache buffers, which GenAI zeroes for every new generator: how
far it has come, and each token's id.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from npu_assets.base.onnx_graph import Builder, Shape, element_type
from npu_assets.genai import cache
from npu_assets.llm.fit import mask_floor
from npu_assets.llm.layout import (
    COS,
    LOGITS,
    MASK,
    MASKS,
    SIN,
    TOKENS,
    Layout,
    read_layout,
)
from npu_assets.models.checkpoint_config import read_config
from npu_assets.models.rope import SLIDING, read_ropes
from npu_assets.qnn.wrap import encoding_of

GENAI_TOKENS, GENAI_LOGITS = "token_ids", "logits_dequantized"
LAST_ROW, LOGITS_ENCODING = "last_row", "logits_encoding"
"""With `LOGITS`, these outputs give the logits of every token in the last window."""
POSITIONS_FILE = "position-processor.onnx"
QUANTIZER_FILE = "quantizer.onnx"
DEQUANTIZER_FILE = "dequantizer.onnx"

_DIGITS = [1, 1 << 8, 1 << 16]  # the state holds each number in three bytes
_INT64 = element_type("int64")


def _real(name: str) -> str:
    return f"{name}_before_quantizer"


def _any_window(layout: Layout, name: str) -> Shape:
    shape = layout.tensor(name).shape
    return (*shape[:-2], "window", shape[-1])


def _read(builder: Builder, buffer: cache.Buffer, start: str, count: str) -> str:
    op = builder.op
    first, last = (op("Mul", at, len(_DIGITS)) for at in (start, op("Add", start, count)))
    digits = op("Reshape", op("Slice", buffer.take(builder), first, last, [3]), [-1, len(_DIGITS)])
    return op("ReduceSum", op("Mul", op("Cast", digits, to=_INT64), _DIGITS), [1], keepdims=0)


def _write(builder: Builder, buffer: cache.Buffer, start: str, numbers: str) -> None:
    op = builder.op
    digits = op("Mod", op("Div", op("Reshape", numbers, [-1, 1]), _DIGITS), 256)
    stored = op("Reshape", op("Cast", digits, to=element_type("uint8")), [1, 1, 1, -1])
    buffer.update(builder, stored, op("Mul", start, len(_DIGITS)))


def _add_masks(
    builder: Builder, layout: Layout, start: str, window: str, steps: str, reach: int
) -> None:
    """A token sees the slots below the window's start, and the window up to itself.

    In a sliding layer it sees only the last `reach` of those.
    """
    op, columns = builder.op, builder.constant(np.arange(layout.context))
    in_window = op("Sub", columns, op("Sub", layout.context, window))
    rows, is_new = op("Reshape", steps, [1, 1, -1, 1]), op("GreaterOrEqual", in_window, 0)
    causal = op("And", is_new, op("LessOrEqual", in_window, rows))
    visible = op("Or", op("Less", columns, start), causal)
    for name in (name for name in MASKS if name in layout.positional):
        if name != MASK:
            place = op("Where", is_new, in_window, op("Sub", columns, start))
            visible = op("And", visible, op("Greater", place, op("Sub", rows, reach)))
        op("Where", visible, np.float32(0), np.float32(mask_floor(layout, name)), out=_real(name))


def position_processor(layout: Layout, config: Mapping[str, Any]) -> Builder:
    builder = Builder("position-processor")
    op, zero = builder.op, builder.constant([0])
    given = op("Reshape", builder.input(GENAI_TOKENS, "int32", (1, "tokens")), [-1])
    counters, history = cache.own_pair(layout, len(_DIGITS) * layout.context)
    stored = _read(builder, counters, zero, builder.constant([3]))
    before, taken, copied = (op("Gather", stored, [at]) for at in range(3))

    # GenAI gives a single token to the token graphs, and anything longer to the prompt graphs.
    size = op("Shape", given)
    is_single = op("Equal", size, 1)
    window = op("Where", is_single, 1, layout.window)
    steps = op("Range", 0, op("Squeeze", window), 1)
    count = op("Min", op("Sub", size, taken), window)
    after = op("Add", before, count)

    # A window that would end past the last slot starts earlier, and repeats stored tokens. The
    # context's very last token has no slot and needs none, so its window is stored anywhere.
    last_slot = op("Sub", layout.context - 1, window)
    start = op("Min", before, op("Max", last_slot, op("Sub", after, window)))
    cache.add_slots(builder, layout, op("Min", start, last_slot), (copied, start))
    now = after, op("Mod", op("Add", taken, count), size), op("Where", is_single, copied, start)
    _write(builder, counters, zero, op("Concat", *now, axis=0))

    shift, positions, last = op("Sub", before, start), op("Add", start, steps), op("Sub", count, 1)
    source = op("Min", op("Max", op("Sub", steps, shift), 0), last)  # the last token pads
    fresh = op("Cast", op("Gather", given, op("Add", source, taken)), to=_INT64)
    tokens = op("Where", op("Less", steps, shift), _read(builder, history, start, window), fresh)
    _write(builder, history, start, tokens)
    op("Add", shift, last, out=builder.output(LAST_ROW, "int64", (1,)))

    dtype = layout.tensor(TOKENS).dtype
    fed = builder.output(TOKENS, dtype, (1, "window"))
    op("Cast", op("Reshape", tokens, [1, -1]), to=element_type(dtype), out=fed)
    _add_masks(builder, layout, start, window, steps, config.get("sliding_window") or 0)
    ropes, rows = read_ropes(config, layout.head_size), op("Reshape", positions, [1, 1, -1])
    for prefix in ("", SLIDING):
        if prefix + COS in layout.positional:
            tables = ropes.get(prefix, ropes[""]).tables(layout.context)
            for name, table in zip((COS, SIN), tables, strict=True):
                op("Gather", table, rows, out=_real(prefix + name))
    for name in layout.positional:
        builder.output(_real(name), "float32", _any_window(layout, name))
    return builder


def quantizer(layout: Layout) -> Builder:
    builder = Builder("quantizer")
    for name in layout.positional:
        tensor, shape = layout.tensor(name), _any_window(layout, name)
        real = builder.input(_real(name), "float32", shape)
        stored = builder.output(name, tensor.dtype, shape)
        builder.op("QuantizeLinear", real, *encoding_of(builder, tensor), out=stored)
    return builder


def dequantizer(layout: Layout) -> Builder:
    """The real logits of the last token. GenAI takes one row to mean that it need not look."""
    builder = Builder("dequantizer")
    tensor = layout.tensor(LOGITS)
    logits = builder.input(LOGITS, tensor.dtype, _any_window(layout, LOGITS))
    last = builder.op("Gather", logits, builder.input(LAST_ROW, "int64", (1,)), axis=1)
    result = builder.output(GENAI_LOGITS, "float32", (1, 1, layout.vocab_size))
    builder.op("DequantizeLinear", last, *encoding_of(builder, tensor), out=result)
    encoding = np.array([tensor.scale, tensor.zero_point], np.float32)
    builder.op("Identity", encoding, out=builder.output(LOGITS_ENCODING, "float32", (2,)))
    return builder


def save_stages(layout: Layout, checkpoint: Path, folder: Path) -> None:
    config = read_config(checkpoint)
    position_processor(layout, config).save(folder / POSITIONS_FILE)
    quantizer(layout).save(folder / QUANTIZER_FILE)
    dequantizer(layout).save(folder / DEQUANTIZER_FILE)


def write_stages(*, layout: Path, checkpoint: Path, output: Path) -> None:
    output.mkdir()
    save_stages(read_layout(layout), checkpoint, output)
