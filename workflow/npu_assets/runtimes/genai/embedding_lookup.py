"""A vision-language decoder takes embeddings, which the position processor looks up on the CPU.

An application may give it two more inputs, each with a row for every slot of the context. A row of
`image_rows` that is not all zeros takes the place of that slot's embedding. `rope_positions` has
M-RoPE's three positions. Both have defaults, so a program for text alone needs neither.
"""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from npu_assets.base.onnx_graph import Builder
from npu_assets.llm.decoder_network import DecoderNetwork
from npu_assets.models.tensors import Floats
from npu_assets.qnn.tensor_names import EMBEDDING_TABLE
from npu_runner.sessions.genai_config import IMAGE_ROWS, ROPE_POSITIONS

CLAIM_FILE = "image-inputs.onnx"

_UINT16, _INT32 = TensorProto.UINT16, TensorProto.INT32


def _count_row_values(network: DecoderNetwork) -> int:
    return sum(port.shape[-1] for port in network.embedding_ports)


def _declare_table(builder: Builder, network: DecoderNetwork) -> str:
    """The table is a file of its own, which Genie reads too."""
    shape = network.vocab_size, network.embedding_ports[0].shape[-1]
    table = builder.graph.initializer.add(name="embedding_table", dims=shape, data_type=_UINT16)
    table.data_location = TensorProto.EXTERNAL
    table.external_data.add(key="location", value=EMBEDDING_TABLE)
    return str(table.name)


def add_lookup(builder: Builder, network: DecoderNetwork, tokens: str, slots: str) -> None:
    """Output the embeddings of a window's `tokens`, and any rows that DeepStack adds."""
    op, width = builder.op, _count_row_values(network)
    given = builder.input(IMAGE_ROWS, "uint16", ("slots", width))
    builder.constant(np.zeros((1, width), np.uint16), name=IMAGE_ROWS)
    within = op("Min", slots, op("Sub", op("Shape", given, end=1), 1))
    images = op("Cast", op("Gather", given, op("Reshape", within, [1, -1])), to=_INT32)
    is_image = op("Greater", op("ReduceMax", images, [2]), np.int32(0))
    looked_up = op("Gather", _declare_table(builder, network), op("Reshape", tokens, [1, -1]))
    for level, port in enumerate(network.embedding_ports):
        size = port.shape[-1]
        image = op("Slice", images, [level * size], [(level + 1) * size], [2])
        text = np.int32(port.zero_point) if level else op("Cast", looked_up, to=_INT32)
        result = builder.output(port.name, port.dtype, (1, "window", size))
        op("Cast", op("Where", is_image, image, text), to=_UINT16, out=result)


def declare_rope_positions(builder: Builder, context: int, slots: str, axes: Sequence[int]) -> str:
    """Return, for each of a window's `slots` and each pair of channels, the position to turn by."""
    given = builder.input(ROPE_POSITIONS, "int32", (context, 3))
    builder.constant(np.arange(context, dtype=np.int32)[:, None].repeat(3, axis=1), name=given)
    return builder.op("Gather", builder.op("Gather", given, slots), list(axes), axis=1)


def look_up_rope(builder: Builder, table: Floats, positions: str, out: str) -> None:
    """Take each pair's value from its own row of a RoPE table."""
    builder.op("Unsqueeze", builder.op("GatherElements", table, positions), [0, 1], out=out)


def make_claim(network: DecoderNetwork, *, has_mrope: bool) -> Builder:
    """Return a stage that never runs. GenAI drops an extra input that no stage requires."""
    builder = Builder("image-inputs")
    inputs = {IMAGE_ROWS: ("uint16", ("slots", _count_row_values(network)))}
    if has_mrope:
        inputs[ROPE_POSITIONS] = ("int32", ("slots", 3))
    for name, (dtype, shape) in inputs.items():
        unused = builder.output(f"unused_{name}", dtype, shape)
        builder.op("Identity", builder.input(name, dtype, shape), out=unused)
    return builder
