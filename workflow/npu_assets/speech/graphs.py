"""This step writes Whisper's encoder, and its decoder for one token, as chains of NPU graphs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from npu_assets.base.isolation import isolated
from npu_assets.base.progress import Meter
from npu_assets.graphs.qdq import Tensor
from npu_assets.graphs.quantizing_ops import QuantizingOps
from npu_assets.graphs.transformer_blocks import (
    AttentionEmitter,
    Memory,
    emit_attention,
    emit_memory,
    emit_mlp,
    group_encoder_layers,
    group_layers,
)
from npu_assets.graphs.transformer_ops import Fp16Ops, Value
from npu_assets.models.tensors import Floats
from npu_assets.models.transformer import Attention, Linear
from npu_assets.models.transformer_reference import project
from npu_assets.quantize.arithmetic import Workers, pin_kernels
from npu_assets.speech import tensor_names as names
from npu_assets.speech.recordings import read_calibration_windows
from npu_assets.speech.reference import FloatWhisper
from npu_assets.speech.whisper import ENCODER_ROWS, WhisperWeights
from npu_runner.log_mel import FRAMES, compute_log_mel
from npu_runner.transcription import decode_window


class _Writer:
    """A writer emits the encoder first, since the decoder is calibrated on what that gives."""

    def __init__(self, weights: WhisperWeights, ops: Fp16Ops, layers_per_part: int | None) -> None:
        self._weights, self._shape, self._ops = weights, weights.shape, ops
        self._layers_per_part = layers_per_part
        self._cross: list[Memory] = []
        self._meter = Meter(
            "Writing graphs", self._shape.encoder_layers + self._shape.decoder_layers
        )

    def _emit_convolutions(self, mels: Sequence[Floats]) -> Value:
        ops = self._ops
        hidden = ops.input(names.MEL, FRAMES, self._shape.mels, mels)
        for stride, convolution in enumerate(self._weights.read_convolutions(), 1):
            hidden = ops.activate(ops.linear(ops.unfold(hidden, stride), convolution), "gelu")
        positions = ops.rebase(self._weights.read_positions("encoder"))
        return ops.add_constant(ops.enter_stream(hidden), positions)

    def _list_cross_shapes(self) -> tuple[list[int], list[int]]:
        heads, size = self._shape.decoder_heads, self._shape.head_size
        return [1, heads, size, ENCODER_ROWS], [1, heads, ENCODER_ROWS, size]

    def _emit_cross_caches(self, hidden: Value) -> list[Floats]:
        """Emit each decoder layer's keys and values. Return the samples of the encoder's output."""
        ops, graph, shape = self._ops, self._ops.graph, self._shape
        norm = self._weights.read_final_norm("encoder")
        normed = ops.normalize(hidden, norm)
        key_shape, value_shape = self._list_cross_shapes()
        for index in range(shape.decoder_layers):
            memory = emit_memory(ops, self._weights.read_cross_attention(index), normed, norm)
            keys = graph.reshape(graph.transpose(memory.keys.tensor, 0, 2, 1), *key_shape)
            graph.output(keys, names.name_cross("key", index), key_shape)
            heads = graph.reshape(memory.values.tensor, 1, ENCODER_ROWS, shape.decoder_heads, -1)
            values = graph.transpose(heads, 0, 2, 1, 3)
            graph.output(values, names.name_cross("value", index), value_shape)
            self._cross.append(_halve_samples(memory))
        identity = Linear(np.eye(shape.width, dtype=np.float32), np.zeros(shape.width, np.float32))
        return ops.map(partial(project, linear=ops.rebase_reader(norm, identity)), normed)

    def write_encoder(self, mels: Sequence[Floats]) -> list[Floats]:
        ops, shape = self._ops, self._shape
        sizes = shape.encoder_layers, shape.encoder_layer_weights, self._layers_per_part
        hidden, encoded = None, []
        for number, layers in enumerate(group_encoder_layers(*sizes), 1):
            with ops.write_part(f"{names.ENCODER}_{number}"):
                if hidden is None:
                    hidden = self._emit_convolutions(mels)
                else:
                    hidden = ops.take_over(hidden, f"encoder_hidden_{layers.start}")
                for index in layers:
                    attention, mlp = self._weights.read_encoder_layer(index)
                    hidden = emit_mlp(ops, mlp, emit_attention(ops, attention, hidden))
                    self._meter.reach(index + 1)
                if layers.stop < shape.encoder_layers:
                    ops.output(hidden, f"encoder_hidden_{layers.stop}")
                else:
                    encoded = self._emit_cross_caches(hidden)
        return encoded

    def _split_heads(self, x: Value) -> Tensor:
        return self._ops.graph.reshape(x.tensor, 1, self._shape.decoder_heads, 1, -1)

    def _extend_cache(self, kind: str, index: int, new: Value) -> Tensor:
        """Return the earlier tokens' keys or values with the new one, which is also an output."""
        graph, heads, size = self._ops.graph, self._shape.decoder_heads, self._shape.head_size
        past_shape = [1, heads, self._shape.slots, size]
        past = graph.input(names.name_past(kind, index), past_shape, new.tensor.encoding)
        graph.output(self._split_heads(new), names.name_new(kind, index), [1, heads, 1, size])
        return graph.concat([past, self._split_heads(new)], 2)

    def _emit_self_attention(
        self, index: int, block: Attention, hidden: Value, mask: Value
    ) -> Value:
        ops, graph = self._ops, self._ops.graph
        normed = ops.normalize(hidden, block.norm)
        memory = emit_memory(ops, block, normed, block.norm)
        emitter = AttentionEmitter(ops, block, normed, memory, mask=mask)
        keys = graph.transpose(self._extend_cache("key", index, memory.keys), 0, 1, 3, 2)
        values = self._extend_cache("value", index, memory.values)
        heads = emitter.attend(self._split_heads(emitter.queries), keys, values)
        return emitter.write_output(hidden, graph.reshape(heads, *hidden.shape))

    def _emit_cross_attention(self, index: int, block: Attention, hidden: Value) -> Value:
        ops, graph, memory = self._ops, self._ops.graph, self._cross[index]
        emitter = AttentionEmitter(ops, block, ops.normalize(hidden, block.norm), memory)
        keys, values = (
            graph.input(names.name_cross(kind, index), shape, memory.keys.tensor.encoding)
            for kind, shape in zip(names.KINDS, self._list_cross_shapes(), strict=True)
        )
        heads = emitter.attend(self._split_heads(emitter.queries), keys, values)
        return emitter.write_output(hidden, graph.reshape(heads, *hidden.shape))

    def _emit_head(self, hidden: Value) -> None:
        ops, norm = self._ops, self._weights.read_final_norm("decoder")
        head = ops.rebase_reader(norm, self._weights.read_head())
        normed = ops.normalize(hidden, norm)
        ops.output(
            ops.linear(replace(normed, samples=_thin(normed.samples)), head), names.RAW_LOGITS
        )

    def _declare_embedded(self, transcripts: Sequence[list[int]], folder: Path) -> Value:
        """Write the tables that the CPU looks up, and declare the input that gets their sum."""
        ops = self._ops
        tokens = ops.rebase(self._weights.read_embedding())
        positions = ops.rebase(self._weights.read_positions("decoder"))
        np.savez(
            folder / names.EMBEDDING_FILE, tokens=tokens.astype(np.float16), positions=positions
        )
        largest = np.abs(tokens).max(keepdims=True) + np.abs(positions).max()
        declared = ops.input(names.EMBEDDED, 1, self._shape.width, [largest])
        return replace(
            declared, samples=[tokens[ids] + positions[: len(ids)] for ids in transcripts]
        )

    def write_decoder(self, transcripts: Sequence[list[int]], folder: Path) -> None:
        ops, shape = self._ops, self._shape
        sizes = range(shape.decoder_layers), shape.decoder_layer_weights, self._layers_per_part
        causal = [np.tri(len(ids), dtype=np.float32) - 1 for ids in transcripts]
        hidden = None
        for number, layers in enumerate(group_layers(*sizes), 1):
            with ops.write_part(f"{names.DECODER}_{number}"):
                if hidden is None:
                    hidden = self._declare_embedded(transcripts, folder)
                else:
                    hidden = ops.take_over(hidden, f"decoder_hidden_{layers.start}")
                mask = ops.input_mask(names.MASK, 1, shape.positions, causal)
                for index in layers:
                    own, cross, mlp = self._weights.read_decoder_layer(index)
                    hidden = self._emit_self_attention(index, own, hidden, mask)
                    hidden = emit_mlp(ops, mlp, self._emit_cross_attention(index, cross, hidden))
                    self._meter.reach(shape.encoder_layers + index + 1)
                if layers.stop < shape.decoder_layers:
                    ops.output(hidden, f"decoder_hidden_{layers.stop}")
                else:
                    self._emit_head(hidden)


def _halve_samples(memory: Memory) -> Memory:
    """Keep samples in fp16. Those of all the layers of a large decoder wait in memory at once."""
    keys, values = (
        replace(x, samples=[sample.astype(np.float16) for sample in x.samples])
        for x in (memory.keys, memory.values)
    )
    return replace(memory, keys=keys, values=values)


def _thin(samples: Sequence[Floats]) -> list[Floats]:
    """Keep the start of each transcript, since every row of logits takes 200 kB."""
    return [sample[:64] for sample in samples]


def _list_fed_tokens(checkpoint: Path, encoded: Sequence[Floats]) -> Iterator[list[int]]:
    """Yield the prompt and the float decoder's own transcript for each calibration sample."""
    model = FloatWhisper(checkpoint)
    for sample in encoded:
        decoded = decode_window(model.start_from(sample), model.prompting)
        yield decoded.prompt + decoded.tokens


def _write(
    checkpoint: Path,
    calibration: Path | None,
    layers_per_part: int | None,
    threads: int,
    folder: Path,
) -> None:
    weights = WhisperWeights(checkpoint)
    windows = read_calibration_windows(calibration) if calibration else []
    ops = (QuantizingOps if calibration else Fp16Ops)(folder, weights.shape.width, Workers(threads))
    writer = _Writer(weights, ops, layers_per_part)
    encoded = writer.write_encoder([compute_log_mel(w, weights.shape.mels).T for w in windows])
    writer.write_decoder(list(_list_fed_tokens(checkpoint, encoded)), folder)


def write_graphs(
    *,
    checkpoint: Path,
    calibration: Path | None = None,
    layers_per_part: int | None = None,
    threads: int = 1,
    output: Path,
) -> None:
    """Write the graphs at fp16, or at w8a16 if there are recordings for `calibration`."""
    output.mkdir()
    job = partial(_write, checkpoint, calibration, layers_per_part, threads, output)
    isolated(job, "Writing Whisper's graphs", env=pin_kernels())
