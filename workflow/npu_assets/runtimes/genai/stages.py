"""Three CPU stages surround the graphs: the position processor, quantizer and dequantizer.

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
from npu_assets.llm.consistency import get_real_range
from npu_assets.llm.decoder_network import DecoderNetwork, read_network
from npu_assets.models.checkpoint_config import read_config
from npu_assets.models.rope import read_ropes
from npu_assets.models.wrapped_decoders import get_rope_axes
from npu_assets.qnn.ports import Port
from npu_assets.qnn.wrap import add_encoding
from npu_assets.runtimes.genai import cache, embedding_lookup

GENAI_TOKENS, GENAI_LOGITS = "token_ids", "logits_dequantized"
LAST_ROW, LOGITS_ENCODING = "last_row", "logits_encoding"
"""With the head's own, these outputs give the logits of every token in the last window."""
POSITIONS_FILE = "position-processor.onnx"
QUANTIZER_FILE = "quantizer.onnx"
DEQUANTIZER_FILE = "dequantizer.onnx"

_DIGITS = [1, 1 << 8, 1 << 16]  # the state holds each number in three bytes
_INT64 = element_type("int64")


def _name_real(port: Port) -> str:
    return f"{port.name}_before_quantizer"


def _shape_for_any_window(port: Port) -> Shape:
    return (*port.shape[:-2], "window", port.shape[-1])


def locate_state_buffers(network: DecoderNetwork) -> tuple[cache.Buffer, cache.Buffer]:
    """Return the buffers that hold the position processor's counters, and its token ids."""
    return cache.locate_position_buffers(network, len(_DIGITS) * network.context)


def _read_numbers(builder: Builder, buffer: cache.Buffer, start: str, count: str) -> str:
    op = builder.op
    first, last = (op("Mul", at, len(_DIGITS)) for at in (start, op("Add", start, count)))
    digits = op("Reshape", op("Slice", buffer.take(builder), first, last, [3]), [-1, len(_DIGITS)])
    return op("ReduceSum", op("Mul", op("Cast", digits, to=_INT64), _DIGITS), [1], keepdims=0)


def _write_numbers(builder: Builder, buffer: cache.Buffer, start: str, numbers: str) -> None:
    op = builder.op
    digits = op("Mod", op("Div", op("Reshape", numbers, [-1, 1]), _DIGITS), 256)
    stored = op("Reshape", op("Cast", digits, to=element_type("uint8")), [1, 1, 1, -1])
    buffer.update(builder, stored, op("Mul", start, len(_DIGITS)))


def _add_masks(
    builder: Builder,
    network: DecoderNetwork,
    start: str,
    window: str,
    steps: str,
    last: str,
    sliding_window: int,
) -> None:
    """Add the causal mask, and the sliding-window mask if the graphs take one.

    A token sees the slots below the window's start, and the window up to itself.

    In a sliding layer it sees only the last `sliding_window` of those. In a hybrid the rows after
    the `last` token see nothing, by which its graphs know them for padding.
    """
    op, columns = builder.op, builder.constant(np.arange(network.context))
    in_window = op("Sub", columns, op("Sub", network.context, window))
    rows, is_new = op("Reshape", steps, [1, 1, -1, 1]), op("GreaterOrEqual", in_window, 0)
    causal = op("And", is_new, op("LessOrEqual", in_window, rows))
    visible = op("Or", op("Less", columns, start), causal)
    if network.running_state:
        visible = op("And", visible, op("LessOrEqual", rows, last))
    for mask in (port for port in network.positional if port.role == "mask"):
        if mask.prefix:
            place = op("Where", is_new, in_window, op("Sub", columns, start))
            visible = op("And", visible, op("Greater", place, op("Sub", rows, sliding_window)))
        floor = np.float32(get_real_range(mask)[0])
        op("Where", visible, np.float32(0), floor, out=_name_real(mask))


def _add_rope(
    builder: Builder, network: DecoderNetwork, config: Mapping[str, Any], positions: str
) -> None:
    ropes, axes = read_ropes(config, network.head_size), get_rope_axes(config)
    if axes:
        rows = embedding_lookup.declare_rope_positions(builder, network.context, positions, axes)
    else:
        rows = builder.op("Reshape", positions, [1, 1, -1])
    for port in (port for port in network.positional if port.role != "mask"):
        cos, sin = ropes.get(port.prefix, ropes[""]).tables(network.context)
        table = cos if port.role == "rope_cos" else sin
        if axes:
            embedding_lookup.look_up_rope(builder, table, rows, out=_name_real(port))
        else:
            builder.op("Gather", table, rows, out=_name_real(port))


def make_position_processor(network: DecoderNetwork, config: Mapping[str, Any]) -> Builder:
    """Return the stage that picks the next window, and makes its masks and RoPE rows."""
    builder = Builder("position-processor")
    op, zero = builder.op, builder.constant([0])
    given = op("Reshape", builder.input(GENAI_TOKENS, "int32", (1, "tokens")), [-1])
    counters, history = locate_state_buffers(network)
    stored = _read_numbers(builder, counters, zero, builder.constant([3]))
    before, taken, copied = (op("Gather", stored, [at]) for at in range(3))

    # GenAI gives a single token to the token graphs, and anything longer to the prompt graphs.
    size = op("Shape", given)
    is_single = op("Equal", size, 1)
    window = op("Where", is_single, 1, network.window)
    steps = op("Range", 0, op("Squeeze", window), 1)
    count = op("Min", op("Sub", size, taken), window)
    after = op("Add", before, count)

    # A window that would end past the last slot starts earlier, and repeats stored tokens. The
    # context's very last token has no slot and needs none, so its window is stored anywhere.
    last_slot = op("Sub", network.context - 1, window)
    start = op("Min", before, op("Max", last_slot, op("Sub", after, window)))
    cache.add_slots(builder, network, op("Min", start, last_slot), (copied, start))
    now = after, op("Mod", op("Add", taken, count), size), op("Where", is_single, copied, start)
    _write_numbers(builder, counters, zero, op("Concat", *now, axis=0))

    shift, positions, last = op("Sub", before, start), op("Add", start, steps), op("Sub", count, 1)
    source = op("Min", op("Max", op("Sub", steps, shift), 0), last)  # the last token pads
    fresh = op("Cast", op("Gather", given, op("Add", source, taken)), to=_INT64)
    tokens = op(
        "Where", op("Less", steps, shift), _read_numbers(builder, history, start, window), fresh
    )
    _write_numbers(builder, history, start, tokens)
    op("Add", shift, last, out=builder.output(LAST_ROW, "int64", (1,)))

    if token_ids := network.find_port("token_ids"):
        fed = builder.output(token_ids.name, token_ids.dtype, (1, "window"))
        op("Cast", op("Reshape", tokens, [1, -1]), to=element_type(token_ids.dtype), out=fed)
    else:
        embedding_lookup.add_lookup(builder, network, tokens, positions)
    _add_masks(builder, network, start, window, steps, last, config.get("sliding_window") or 0)
    _add_rope(builder, network, config, positions)
    for port in network.positional:
        builder.output(_name_real(port), "float32", _shape_for_any_window(port))
    return builder


def make_quantizer(network: DecoderNetwork) -> Builder:
    """Return the stage that brings the masks and RoPE rows into the graphs' encodings."""
    builder = Builder("quantizer")
    for port in network.positional:
        shape = _shape_for_any_window(port)
        real = builder.input(_name_real(port), "float32", shape)
        stored = builder.output(port.name, port.dtype, shape)
        builder.op("QuantizeLinear", real, *add_encoding(builder, port), out=stored)
    return builder


def make_dequantizer(network: DecoderNetwork) -> Builder:
    """Return the stage that gives the last token's real logits.

    GenAI takes one row to mean that it need not look for the last.
    """
    builder = Builder("dequantizer")
    port = network.get_port("logits")
    logits = builder.input(port.name, port.dtype, _shape_for_any_window(port))
    last = builder.op("Gather", logits, builder.input(LAST_ROW, "int64", (1,)), axis=1)
    result = builder.output(GENAI_LOGITS, "float32", (1, 1, network.vocab_size))
    builder.op("DequantizeLinear", last, *add_encoding(builder, port), out=result)
    encoding = np.array([port.scale, port.zero_point], np.float32)
    builder.op("Identity", encoding, out=builder.output(LOGITS_ENCODING, "float32", (2,)))
    return builder


def save_stages(network: DecoderNetwork, checkpoint: Path, folder: Path) -> None:
    """Write the three stages into `folder`."""
    config = read_config(checkpoint)
    make_position_processor(network, config).save(folder / POSITIONS_FILE)
    make_quantizer(network).save(folder / QUANTIZER_FILE)
    make_dequantizer(network).save(folder / DEQUANTIZER_FILE)
    if network.embedding_ports:
        claim = embedding_lookup.make_claim(network, has_mrope=bool(get_rope_axes(config)))
        claim.save(folder / embedding_lookup.CLAIM_FILE)


def write_stages(*, layout: Path, checkpoint: Path, output: Path) -> None:
    """Write the three stages for the network that the layout step found."""
    output.mkdir()
    save_stages(read_network(layout), checkpoint, output)
