"""The decoder as NPU operators, in AI Hub's tensor layout."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from npu_assets.graphs.qdq import UNIT, Encoding, Graph, Tensor, narrow, wide
from npu_assets.models.architecture import Activation, Decoder
from npu_assets.models.tensors import Floats
from npu_assets.quantize.quantized import LOUD, SPIKE, Piece
from npu_assets.quantize.rotation import factors
from npu_assets.quantize.rounding import round_to_bytes

# How far below every real score a hidden one lies. exp(-24) is nothing, even 100,000 times over.
MASK_GAP = 24
# Scores and cache that one attention may hold at once without leaving the NPU's own memory (VTCM).
_ATTENTION_BYTES = 2 << 20
# A larger matrix is cut by its outputs. Whole, with block scales, it spills on Hexagon v73.
_PRODUCT_WEIGHTS = 1 << 24
_ROW_MULTIPLE = 256
_SHORTEST_ROW = 32


def attention_slices(decoder: Decoder, window: int, context_length: int) -> tuple[int, int]:
    """Into how many slices attention cuts the key heads, and the query heads of each.

    Large slices spill to main memory, and small ones take longer to compile.
    """
    one_key_head = 2 * context_length * (decoder.group * window + decoder.head_size)
    if decoder.kv_heads * one_key_head <= _ATTENTION_BYTES:
        return 1, 1
    return decoder.kv_heads, 1 if one_key_head < _ATTENTION_BYTES else decoder.group


@dataclass(frozen=True)
class Positions:
    """What a layer is told of positions. One with no RoPE gets no `rows` of cosines and sines."""

    rows: tuple[Tensor, ...]
    mask: Tensor
    context_length: int


@dataclass
class Block:
    """Adds the operators of one piece to a graph. Hidden states are [1, window, channels]."""

    graph: Graph
    decoder: Decoder
    window: int
    name: str
    piece: Piece

    def _wide(self, name: str) -> Encoding:
        return wide(self.piece.limits[name])

    def _vector(self, name: str, values: Floats) -> Tensor:
        encoding = wide(max(float(np.abs(values).max()), 1e-6))
        return self.graph.constant(f"{self.name}_{name}", encoding.encode(values), encoding)

    def _project(self, name: str, x: Tensor) -> Tensor:
        graph, matrix, biased = self.graph, self.piece.matrices[name], name in self.piece.biases
        encoding = self._wide(f"{name}_unbiased" if biased else name)
        rows, count = len(matrix.codes), -(-matrix.codes.size // _PRODUCT_WEIGHTS)
        step = -(-rows // (count * _ROW_MULTIPLE)) * _ROW_MULTIPLE
        slices = [
            graph.weights(f"{self.name}_{name}_{start}", matrix.rows(slice(start, start + step)))
            for start in range(0, rows, step)
        ]
        y = graph.concat([graph.op("MatMul", [x, weights], encoding) for weights in slices], 2)
        if biased:
            bias = self._vector(f"{name}_bias", self.piece.biases[name])
            y = graph.op("Add", [y, bias], self._wide(name))
        return y

    def _norm(self, x: Tensor, size: int, encoding: Encoding) -> Tensor:
        ones = np.full(size, 255, np.uint8)
        gain = self.graph.constant(f"ones_{size}", ones, Encoding(1 / 255, 0, np.uint8))
        return self.graph.op(
            "SimplifiedLayerNormalization",
            [x, gain],
            encoding,
            axis=-1,
            epsilon=float(self.decoder.epsilon),
        )

    def _heads(self, name: str, x: Tensor, each: int) -> Tensor:
        """Project `each` heads for every key head, as [key heads, each, window, size]."""
        graph, size, outer = self.graph, self.decoder.head_size, self.decoder.kv_heads
        y = self._project(name, x)
        if outer * each > 1 and self.window > 1:
            y = graph.transpose(graph.reshape(y, 1, self.window, -1, size), 0, 2, 1, 3)
        y = graph.reshape(y, outer, each, self.window, size)
        if name in self.piece.gains:
            gains = self.piece.gains[name].reshape(outer, each, 1, size)
            pair = [self._norm(y, size, wide(size**0.5)), self._vector(f"{name}_gain", gains)]
            y = graph.op("Mul", pair, self._wide(f"{name}_turned"))
        return y

    def _turn(self, x: Tensor, turning: int, at: Positions, encoding: Encoding) -> Tensor:
        graph, size, half = self.graph, self.decoder.head_size, turning // 2
        if not turning:
            return x

        def combine(kind: str, *halves: Tensor) -> Tensor:
            pairs = zip(halves, at.rows, strict=True)
            return graph.op(kind, [graph.op("Mul", pair, encoding) for pair in pairs], encoding)

        first, second = graph.slice(x, 3, 0, half), graph.slice(x, 3, half, turning)
        parts = [combine("Sub", first, second), combine("Add", second, first)]
        if turning < size:
            parts.append(graph.convert(graph.slice(x, 3, turning, size), encoding))
        return graph.concat(parts, 3)

    def _mix(self, queries: Tensor, keys: Tensor, values: Tensor, at: Positions) -> Tensor:
        graph, limit = self.graph, self.piece.limits["scores"]
        scores = graph.op("MatMul", [queries, keys], wide(limit))
        # Adding the mask saturates a hidden score at the bottom of this range, far below the rest.
        masked = graph.op("Add", [scores, at.mask], wide(limit + MASK_GAP))
        weights = graph.op("Softmax", [masked], UNIT, axis=-1)
        return graph.op("MatMul", [weights, values], self._wide("attended"))

    def _attend(self, x: Tensor, index: int, at: Positions) -> Tensor:
        graph, decoder, window = self.graph, self.decoder, self.window
        heads, size, past = decoder.kv_heads, decoder.head_size, at.context_length - window
        key, value = narrow(self.piece.limits["key"]), narrow(self.piece.limits["value"])
        past_keys = graph.input(f"past_key_{index}_in", [heads, 1, size, past], key)
        past_values = graph.input(f"past_value_{index}_in", [heads, 1, past, size], value)
        turning = rope.size if (rope := decoder.specs[index].rope) else 0
        keys = self._turn(self._heads("k", x, 1), turning, at, self._wide("k_turned"))
        keys = graph.transpose(graph.convert(keys, key), 0, 1, 3, 2)
        values = graph.convert(self._heads("v", x, 1), value)
        queries = self._turn(
            self._heads("q", x, decoder.group), turning, at, self._wide("q_turned")
        )
        outer, inner = attention_slices(decoder, window, at.context_length)
        tensors = (queries, past_keys, keys, past_values, values)
        mixed = []
        for q, *cache in zip(*(graph.split(t, 0, heads, outer) for t in tensors), strict=True):
            k, v = graph.concat(cache[:2], 3), graph.concat(cache[2:], 2)
            for part in graph.split(q, 1, decoder.group, inner):
                y = self._mix(part, k, v, at)
                if window > 1 and outer * inner < decoder.heads:
                    y = graph.transpose(graph.reshape(y, 1, -1, window, size), 0, 2, 1, 3)
                mixed.append(graph.reshape(y, 1, window, -1))
        graph.output(keys, f"past_key_{index}_out", [heads, 1, size, window])
        graph.output(values, f"past_value_{index}_out", [heads, 1, window, size])
        return graph.concat(mixed, 2)

    def layer(self, hidden: Tensor, index: int, at: Positions) -> Tensor:
        size = self.decoder.hidden_size
        x = self._attend(self._norm(hidden, size, self._wide("attention_norm")), index, at)
        hidden = self._add("o", hidden, [self._project("o", x)])
        x = self._norm(hidden, size, self._wide("mlp_norm"))
        branches = ("", SPIKE) if f"{SPIKE}down" in self.piece.matrices else ("",)
        activation = self.decoder.specs[index].activation
        return self._add("down", hidden, [self._mlp(x, activation, branch) for branch in branches])

    def _add(self, name: str, hidden: Tensor, terms: list[Tensor]) -> Tensor:
        """End a branch. A second term is the spike branch's."""
        graph, between = self.graph, "before_spikes"
        if name in self.piece.gains:
            y = graph.op("Add", terms, self._wide(f"{name}_whole")) if terms[1:] else terms[0]
            y = self._norm(y, self.decoder.hidden_size, self._wide(f"{name}_norm"))
            branches = (branch for branch in (name, LOUD + name) if branch in self.piece.gains)
            terms, between = [self._rotated(branch, y) for branch in branches], f"with_{name}"
        if terms[1:]:
            hidden = graph.op("Add", [hidden, terms[0]], self._wide(between))
        return graph.op("Add", [hidden, terms[-1]], self._wide(f"after_{name}"))

    def _rotated(self, name: str, normed: Tensor) -> Tensor:
        """Apply a gain, then the stream's rotation by its two small factors."""
        graph, (signs, outer, inner) = self.graph, factors(self.decoder.hidden_size)

        def mix(x: Tensor, matrix: Floats, encoding: Encoding) -> Tensor:
            weights = graph.weights(f"rotation_{len(matrix)}", round_to_bytes(matrix))
            return graph.op("MatMul", [graph.reshape(x, 1, -1, len(matrix)), weights], encoding)

        gain = self._vector(f"{name}_gain", self.piece.gains[name] * signs)
        x = graph.op("Mul", [normed, gain], self._wide(f"{name}_scaled"))
        x = mix(x, inner, self._wide(f"{name}_mixed"))
        if len(outer) > 1:
            x = graph.transpose(graph.reshape(x, 1, -1, len(outer), len(inner)), 0, 1, 3, 2)
            x = mix(x, outer, self._wide(f"{name}_rotated"))
            x = graph.transpose(graph.reshape(x, 1, -1, len(inner), len(outer)), 0, 1, 3, 2)
        return graph.reshape(x, 1, self.window, -1)

    def _mlp(self, x: Tensor, activation: Activation, branch: str) -> Tensor:
        graph, gate = self.graph, self._project(f"{branch}gate", x)
        if activation == "silu":
            gate = graph.op("Mul", [gate, graph.op("Sigmoid", [gate], UNIT)], gate.encoding)
        else:
            gate = graph.op("Gelu", [gate], gate.encoding, approximate="tanh")
        x = graph.op("Mul", [gate, self._project(f"{branch}up", x)], self._wide(f"{branch}gated"))
        return self._project(f"{branch}down", x)

    def embedding(self, ids: str) -> Tensor:
        """Look up 8-bit rows, widen them, and multiply each by its own scale."""
        graph, table = self.graph, self.piece.matrices["embedding"]
        codes = graph.constant("embedding_rows", table.codes.view(np.uint8) ^ 128, narrow(1))
        rows = graph.convert(graph.op("Gather", [codes, ids], codes.encoding), wide(1))
        peaks = 127 * table.scales[:, None]
        encoding = Encoding(float(peaks.max()) / 65535, 0)
        sizes = graph.constant("embedding_sizes", encoding.encode(peaks), encoding)
        factors = graph.op("Gather", [sizes, ids], encoding)
        return graph.op("Mul", [rows, factors], self._wide("embedded"))

    def head(self, hidden: Tensor) -> Tensor:
        normed = self._norm(hidden, self.decoder.hidden_size, self._wide("norm"))
        graph, size = self.graph, self.decoder.vocab_size
        # Cut by its outputs, like other large matrices, the head spills when they are joined.
        weights = graph.weights("head", self.piece.matrices["head"])
        logits = graph.op("MatMul", [normed, weights], self._wide("head"))
        row = math.gcd(size, _ROW_MULTIPLE)
        if self.window > 1 or not _SHORTEST_ROW <= row < size:
            return logits
        # One long row is written out in tiles that are mostly padding, so fold it first. In halves,
        # since the compiler would undo a plain pair of reshapes.
        ends = pairwise((0, size // row // 2 * row, size))
        halves = [graph.reshape(graph.slice(logits, 2, *span), 1, -1, row) for span in ends]
        return graph.reshape(graph.concat(halves, 1), 1, 1, size)
