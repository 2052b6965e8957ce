"""Two wrappers give Whisper's graphs the inputs and outputs of GenAI's `whisper` type.

GenAI owns both caches, and gives keys the shape of values. The cross keys' bytes are really
transposed, and only the graphs read them.
"""

from pathlib import Path

import numpy as np
from onnx import TensorProto

from npu_assets.base.onnx_graph import Builder
from npu_assets.runtimes.chains import Chain, list_tensors, load, store
from npu_assets.speech import tensor_names as names
from npu_assets.speech.generation import Generation
from npu_assets.speech.whisper import ENCODER_ROWS, WhisperShape
from npu_runner.log_mel import FRAMES

FEATURES, HIDDEN_STATES = "audio_features", "encoder_hidden_states"
TOKENS, POSITION, LOGITS = "input_ids", "past_sequence_length", "logits"


def name_cross_buffer(kind: str, layer: int | str) -> str:
    """Name a buffer that the encoder's wrapper fills, and the decoder's reads."""
    return f"encoder_{kind}_{layer}"


def name_present(kind: str, layer: int | str) -> str:
    """Name the output that is the KV cache with the current token stored in it."""
    return f"present_{kind}_{layer}"


def _list_caches(shape: WhisperShape) -> list[tuple[str, int]]:
    return [(kind, layer) for layer in range(shape.decoder_layers) for kind in names.KINDS]


def _shape_cross_buffer(shape: WhisperShape) -> tuple[int, ...]:
    return 1, shape.decoder_heads, ENCODER_ROWS, shape.head_size


def wrap_encoder(chain: Chain, shape: WhisperShape) -> Builder:
    """Return the model that takes a log-mel spectrogram, and gives the cross cache."""
    builder, tensors = Builder(names.ENCODER), list_tensors(chain)
    features = builder.input(FEATURES, "float32", (1, shape.mels, FRAMES))
    store(builder, builder.op("Transpose", features, perm=(0, 2, 1)), tensors[names.MEL])
    chain.add_to(builder, {})
    buffer_shape = _shape_cross_buffer(shape)
    for cache in _list_caches(shape):
        made = tensors[names.name_cross(*cache)]
        buffer = builder.output(name_cross_buffer(*cache), made.dtype, buffer_shape)
        builder.op("Reshape", made.name, buffer_shape, out=buffer)
    # GenAI insists on this output, and never reads it.
    states = (1, ENCODER_ROWS, shape.width)
    zero = builder.op("Mul", builder.op("ReduceMax", features, keepdims=0), np.float32(0))
    builder.op("Expand", zero, states, out=builder.output(HIDDEN_STATES, "float32", states))
    return builder


def _add_embedding(builder: Builder, graphs: Path, position: str) -> str:
    op, token = builder.op, builder.input(TOKENS, "int32", (1, 1))
    with np.load(graphs / names.EMBEDDING_FILE) as tables:
        row = op("Cast", op("Gather", tables["tokens"], token), to=TensorProto.FLOAT)
        return op("Add", row, op("Gather", tables["positions"], position))


def wrap_decoder(
    chain: Chain, shape: WhisperShape, generation: Generation, graphs: Path
) -> Builder:
    """Return the model that takes one token, updates the KV cache, and gives the next logits.

    It looks the token up, makes the mask, and suppresses the tokens that the checkpoint lists.
    """
    builder, tensors = Builder(names.DECODER), list_tensors(chain)
    op = builder.op
    position = op("Cast", builder.input(POSITION, "int32", (1,)), to=TensorProto.INT64)
    store(builder, _add_embedding(builder, graphs, position), tensors[names.EMBEDDED])
    slots = np.array([[[*range(shape.slots), -1]]])  # the token itself comes last
    mask = op("Where", op("Less", slots, position), np.float32(0), np.float32(-1))
    store(builder, mask, tensors[names.MASK])
    fed = {}
    for cache in _list_caches(shape):
        past, cross = tensors[names.name_past(*cache)], tensors[names.name_cross(*cache)]
        builder.input(past.name, past.dtype, past.shape)
        buffer = name_cross_buffer(*cache)
        fed[cross.name] = builder.input(buffer, cross.dtype, _shape_cross_buffer(shape))
    chain.add_to(builder, fed)
    for cache in _list_caches(shape):
        past = tensors[names.name_past(*cache)]
        present = builder.output(name_present(*cache), past.dtype, past.shape)
        op("TensorScatter", past.name, names.name_new(*cache), position, axis=2, out=present)
    is_first = op("Equal", position, generation.first_position)
    bias = op("Where", is_first, generation.first_bias, generation.bias)
    logits = builder.output(LOGITS, "float32", (1, 1, shape.vocab_size))
    op("Add", load(builder, tensors[names.RAW_LOGITS]), bias, out=logits)
    return builder
