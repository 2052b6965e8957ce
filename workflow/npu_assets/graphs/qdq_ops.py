"""The back end that emits a layer's blocks as the NPU's operators, in AI Hub's tensor layout."""

from collections.abc import Mapping
from dataclasses import dataclass

from npu_assets.graphs.convolution import ConvolutionEmitter
from npu_assets.graphs.masks import Masks
from npu_assets.graphs.qdq import (
    SIGNED_UNIT_INTERVAL,
    UNIT_INTERVAL,
    Encoding,
    Graph,
    Tensor,
    uint8_encoding,
    uint16_encoding,
)
from npu_assets.graphs.recurrence import RecurrenceEmitter
from npu_assets.models.architecture import Activation, Decoder
from npu_assets.models.mixers import RecurrenceSpec
from npu_assets.models.reference_mixers import L2_EPSILON
from npu_assets.models.tensors import Floats
from npu_assets.qnn.tensor_names import StateKind, name_state
from npu_assets.quantize.frames.frame import FRAMED
from npu_assets.quantize.quantized import QuantizedLayer
from npu_assets.quantize.rotation import make_rotation_factors
from npu_assets.quantize.rounding import round_to_int8

# How far below every real score a masked one lies. exp(-24) is nothing, even 100,000 times over.
MASK_GAP = 24
# Scores and KV cache that one attention may hold without leaving the NPU's own memory (VTCM).
_ATTENTION_BYTES = 2 << 20
# A larger matrix is cut by its outputs. Whole, it spills on Hexagon v73.
_MATMUL_WEIGHTS = 1 << 24
_ROW_MULTIPLE = 256


def count_attention_slices(decoder: Decoder, window: int, context_length: int) -> tuple[int, int]:
    """Return into how many slices attention cuts the KV heads, and the query heads of each.

    Large slices spill to main memory, and small ones take longer to compile.
    """
    kv_head_bytes = 2 * context_length * (decoder.heads_per_kv_head * window + decoder.head_size)
    if decoder.kv_heads * kv_head_bytes <= _ATTENTION_BYTES:
        return 1, 1
    if kv_head_bytes < _ATTENTION_BYTES:
        return decoder.kv_heads, 1
    return decoder.kv_heads, decoder.heads_per_kv_head


@dataclass(frozen=True)
class Positions:
    """A layer learns from these graph inputs where its tokens stand."""

    rope_tables: tuple[Tensor, ...]
    """These are the cosines and the sines, or nothing for a layer without RoPE."""
    masks: Masks


@dataclass
class QdqOps:
    """These `Ops` add operators to `graph`. Hidden states are [1, window, channels]."""

    graph: Graph
    decoder: Decoder
    window: int
    index: int
    layer: QuantizedLayer
    positions: Positions

    def has_matrix(self, name: str) -> bool:
        """Tell whether the layer has a matrix of this name."""
        return name in self.layer.matrices

    def has_norm_weight(self, name: str) -> bool:
        """Tell whether a norm follows the projection of this name."""
        return name in self.layer.norm_weights

    def linear(self, name: str, x: Tensor) -> Tensor:
        """Emit a MatMul, or several for a large matrix, and an Add for any bias."""
        graph, matrix = self.graph, self.layer.matrices[name]
        rows, count = len(matrix.codes), -(-matrix.codes.size // _MATMUL_WEIGHTS)
        step = -(-rows // (count * _ROW_MULTIPLE)) * _ROW_MULTIPLE
        slices = [
            graph.weights(self._qualify(f"{name}_{start}"), matrix.rows(slice(start, start + step)))
            for start in range(0, rows, step)
        ]
        if matrix.group:
            x = graph.apply_frame(x, matrix.group, self.window, self._encoding(name + FRAMED))
        bias = self.layer.biases.get(name)
        encoding = self._encoding(name if bias is None else f"{name}_unbiased")
        y = graph.concat([graph.op("MatMul", [x, weights], encoding) for weights in slices], 2)
        return y if bias is None else self.add(name, y, self._constant(f"{name}_bias", bias))

    def add(self, name: str, left: Tensor, right: Tensor) -> Tensor:
        """Emit an Add."""
        return self.graph.op("Add", [left, right], self._encoding(name))

    def multiply(self, name: str, left: Tensor, right: Tensor) -> Tensor:
        """Emit a Mul."""
        return self.graph.op("Mul", [left, right], self._encoding(name))

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        """Emit SiLU as a Sigmoid and a Mul, or a Gelu."""
        if activation == "silu":
            return self.graph.op("Mul", [x, self.sigmoid(x)], x.encoding)
        return self.graph.op("Gelu", [x], x.encoding, approximate="tanh")

    def sigmoid(self, x: Tensor) -> Tensor:
        """Emit a Sigmoid."""
        return self.graph.op("Sigmoid", [x], UNIT_INTERVAL)

    def scale(self, name: str, x: Tensor, parameter: str) -> Tensor:
        """Emit a Mul by a constant."""
        return self.multiply(name, x, self._constant(parameter, self.layer.parameters[parameter]))

    def rms_norm(self, name: str, x: Tensor) -> Tensor:
        """Emit an RMSNorm whose weights are all one."""
        decoder = self.decoder
        return self.graph.rms_norm(x, decoder.hidden_size, decoder.epsilon, self._encoding(name))

    def normalize_groups(self, name: str, x: Tensor, size: int, epsilon: float) -> Tensor:
        """Emit an RMSNorm between two Reshapes."""
        groups = self.graph.reshape(x, 1, self.window, -1, size)
        normed = self.graph.rms_norm(groups, size, epsilon, self._encoding(name))
        return self.graph.reshape(normed, 1, self.window, -1)

    def normalize_length(self, x: Tensor, size: int) -> Tensor:
        """Emit an RMSNorm, whose weight takes the result to a length of 1."""
        groups, epsilon = self.graph.reshape(x, 1, self.window, -1, size), L2_EPSILON / size
        normed = self.graph.rms_norm(groups, size, epsilon, SIGNED_UNIT_INTERVAL, size**-0.5)
        return self.graph.reshape(normed, 1, self.window, -1)

    def scale_and_rotate(self, name: str, x: Tensor) -> Tensor:
        """Emit a Mul, and then the rotation as a MatMul by each of its two small factors."""
        graph = self.graph
        signs, outer, inner = make_rotation_factors(self.decoder.hidden_size)
        weight = self._constant(f"{name}_gain", self.layer.norm_weights[name] * signs)
        x = self.multiply(f"{name}_scaled", x, weight)
        x = self._apply_rotation_factor(f"{name}_half_rotated", x, inner)
        if len(outer) > 1:
            x = graph.transpose(graph.reshape(x, 1, -1, len(outer), len(inner)), 0, 1, 3, 2)
            x = self._apply_rotation_factor(f"{name}_rotated", x, outer)
            x = graph.transpose(graph.reshape(x, 1, -1, len(inner), len(outer)), 0, 1, 3, 2)
        return graph.reshape(x, 1, self.window, -1)

    def split_heads(self, x: Tensor, heads_per_kv_head: int) -> Tensor:
        """Emit a Reshape, and a Transpose unless there is only one head or one token."""
        graph, kv_heads, size = self.graph, self.decoder.kv_heads, self.decoder.head_size
        if kv_heads * heads_per_kv_head > 1 and self.window > 1:
            x = graph.transpose(graph.reshape(x, 1, self.window, -1, size), 0, 2, 1, 3)
        return graph.reshape(x, kv_heads, heads_per_kv_head, self.window, size)

    def normalize_heads(self, name: str, heads: Tensor) -> Tensor:
        """Emit an RMSNorm and a Mul, into the range that the heads have after RoPE."""
        decoder, size = self.decoder, self.decoder.head_size
        normed = self.graph.rms_norm(heads, size, decoder.epsilon, uint16_encoding(size**0.5))
        weights = self.layer.norm_weights[name].reshape(decoder.kv_heads, -1, 1, size)
        return self.multiply(f"{name}_rope", normed, self._constant(f"{name}_gain", weights))

    def apply_rope(self, name: str, heads: Tensor, rotary_size: int) -> Tensor:
        """Emit RoPE as products of each half of the channels with the tables."""
        if not rotary_size:
            return heads
        graph, encoding, size = self.graph, self._encoding(name), self.decoder.head_size
        cos, sin = self.positions.rope_tables

        def combine(operator: str, by_cos: Tensor, by_sin: Tensor) -> Tensor:
            products = [self.multiply(name, by_cos, cos), self.multiply(name, by_sin, sin)]
            return graph.op(operator, products, encoding)

        first = graph.slice(heads, 3, 0, rotary_size // 2)
        second = graph.slice(heads, 3, rotary_size // 2, rotary_size)
        parts = [combine("Sub", first, second), combine("Add", second, first)]
        if rotary_size < size:
            parts.append(graph.convert(graph.slice(heads, 3, rotary_size, size), encoding))
        return graph.concat(parts, 3)

    def store(self, kind: StateKind, heads: Tensor) -> Tensor:
        """Convert to the KV cache's 8 bits. It holds keys transposed."""
        entries = self.graph.convert(heads, uint8_encoding(self.layer.activation_ranges[kind]))
        return self.graph.transpose(entries, 0, 1, 3, 2) if kind == "key" else entries

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Emit attention in slices of heads, with the KV cache's inputs and outputs."""
        graph, decoder, window = self.graph, self.decoder, self.window
        kv_heads, size = decoder.kv_heads, decoder.head_size
        past = self.positions.masks.context_length - window
        keys_in, keys_out = name_state("key", self.index)
        values_in, values_out = name_state("value", self.index)
        past_keys = graph.input(keys_in, [kv_heads, 1, size, past], keys.encoding)
        past_values = graph.input(values_in, [kv_heads, 1, past, size], values.encoding)

        kv_slices, query_slices = count_attention_slices(decoder, window, past + window)
        has_heads_to_join = window > 1 and kv_slices * query_slices < decoder.heads
        tensors = (queries, past_keys, keys, past_values, values)
        sliced = [graph.split(tensor, 0, kv_heads, kv_slices) for tensor in tensors]
        outputs = []
        for group, old_keys, new_keys, old_values, new_values in zip(*sliced, strict=True):
            all_keys = graph.concat([old_keys, new_keys], 3)
            all_values = graph.concat([old_values, new_values], 2)
            for some_queries in graph.split(group, 1, decoder.heads_per_kv_head, query_slices):
                y = self._attend_slice(some_queries, all_keys, all_values)
                if has_heads_to_join:
                    y = graph.transpose(graph.reshape(y, 1, -1, window, size), 0, 2, 1, 3)
                outputs.append(graph.reshape(y, 1, window, -1))

        graph.output(keys, keys_out, [kv_heads, 1, size, window])
        graph.output(values, values_out, [kv_heads, 1, window, size])
        return graph.concat(outputs, 2)

    def convolve(self, x: Tensor, outputs: Mapping[str, int]) -> list[Tensor]:
        """Emit the convolution, with its state's input and output."""
        real_rows = self.positions.masks.real_rows
        emitter = ConvolutionEmitter(self.graph, self.window, self.index, self.layer, real_rows)
        if not isinstance(self.decoder.specs[self.index].mixer, RecurrenceSpec):
            emitter.emit_idle_recurrent_state()
        return emitter.emit(x, outputs)

    def recur(
        self,
        spec: RecurrenceSpec,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        dt: Tensor,
        betas: Tensor | None = None,
    ) -> Tensor:
        """Emit the recurrence, with its state's input and output."""
        real_rows = self.positions.masks.real_rows
        emitter = RecurrenceEmitter(
            self.graph, self.window, self.index, self.layer, real_rows, spec
        )
        return emitter.emit(queries, keys, values, dt, betas)

    def _get_mask(self) -> Tensor:
        masks, sliding_window = self.positions.masks, self.decoder.specs[self.index].sliding_window
        if sliding_window and sliding_window < masks.context_length:
            return masks.get_sliding(sliding_window)
        return masks.causal

    def _attend_slice(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        graph = self.graph
        scores = graph.op("MatMul", [queries, keys], self._encoding("scores"))
        # Adding the mask saturates a masked score at the bottom of this range, far below the rest.
        masked_range = self.layer.activation_ranges["scores"] + MASK_GAP
        masked = graph.op("Add", [scores, self._get_mask()], uint16_encoding(masked_range))
        weights = graph.op("Softmax", [masked], UNIT_INTERVAL, axis=-1)
        return graph.op("MatMul", [weights, values], self._encoding("attended"))

    def _apply_rotation_factor(self, name: str, x: Tensor, factor: Floats) -> Tensor:
        weights = self.graph.weights(f"rotation_{len(factor)}", round_to_int8(factor))
        runs = self.graph.reshape(x, 1, -1, len(factor))
        return self.graph.op("MatMul", [runs, weights], self._encoding(name))

    def _encoding(self, activation: str) -> Encoding:
        return uint16_encoding(self.layer.activation_ranges[activation])

    def _qualify(self, name: str) -> str:
        return f"layer_{self.index}_{name}"

    def _constant(self, name: str, values: Floats) -> Tensor:
        return self.graph.real_constant(self._qualify(name), values)
