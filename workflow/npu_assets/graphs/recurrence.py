"""The operators of a recurrence, Mamba2's or the gated delta rule, in 16-bit arithmetic.

A prompt goes through in chunks, each as a few matrix products (Yang et al., 2024). Every tensor is
[1, heads, channels, tokens]. So the state is always the first input of a MatMul, which is the only
one that the NPU reads with all of its 16 bits.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_assets.graphs.qdq import (
    CLOSED_UNIT_INTERVAL,
    SIGNED_UNIT_INTERVAL,
    Encoding,
    Graph,
    Tensor,
    uint16_encoding,
)
from npu_assets.graphs.softplus import LOGARITHMS, emit_scaled_softplus
from npu_assets.models.mixers import RecurrenceSpec
from npu_assets.models.tensors import Floats
from npu_assets.qnn.tensor_names import name_state
from npu_assets.quantize.quantized import QuantizedLayer, QuantizedMatrix

_CHUNK = 64
# A prompt goes through this much state at a time. Qwen3.5's 32 heads would spill together.
_STATE_VALUES = 3 << 17
# The high byte's steps just span a 16-bit range. The low byte has room for the high one's rounding.
_HIGH_BYTE_STEP, _LOW_BYTE_STEP = 258, 258 / 200


class _Bytes(NamedTuple):
    """These two 8-bit tensors add up to a 16-bit one."""

    high: Tensor
    low: Tensor


class _Chunk(NamedTuple):
    """These are the inputs for some tokens. Padding has no decay, and a value or a beta of 0."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    log_decays: Tensor
    betas: Tensor | None


@dataclass
class RecurrenceEmitter:
    """This adds the recurrence of layer `index` to `graph`."""

    graph: Graph
    window: int
    index: int
    layer: QuantizedLayer
    real_rows: Tensor | None
    spec: RecurrenceSpec

    def emit(
        self, queries: Tensor, keys: Tensor, values: Tensor, dt: Tensor, betas: Tensor | None
    ) -> Tensor:
        """Do what `Ops.recur` says, on tensors that are [1, window, channels]."""
        graph, spec, window = self.graph, self.spec, self.window
        inputs = self._prepare(queries, keys, values, dt, betas)
        state_in, state_out = name_state("recurrent", self.index)
        shape = spec.list_states()["recurrent"]
        state = graph.input(state_in, shape, self._encoding("recurrent"))
        most = max(_STATE_VALUES // (spec.key_size * spec.value_size), 1)
        count = -(-spec.heads // most) if window > 1 else 1
        edges = (spec.heads * number // count for number in range(count + 1))
        results = [self._run_heads(inputs, state, *span) for span in pairwise(edges)]
        readouts, states = zip(*results, strict=True)
        graph.output(graph.concat(states, 1), state_out, shape)
        unscale = self._powers_of_two("unscale", np.reciprocal(self._by_head("state_scale")))
        heads = self._mul(graph.concat(readouts, 1), unscale, self._encoding("recurred"))
        if window > 1:
            heads = graph.transpose(heads, 0, 3, 1, 2)
        return graph.reshape(heads, 1, window, -1)

    def _prepare(
        self, queries: Tensor, keys: Tensor, values: Tensor, dt: Tensor, betas: Tensor | None
    ) -> _Chunk:
        queries, keys = self._share_among_heads(queries), self._share_among_heads(keys)
        values, dt = (self._to_columns(x, self.spec.heads) for x in (values, dt))
        rates, scales = np.exp(self._by_head("log_rate")), self._by_head("state_scale")
        log_decays = self._scale_steps("decay", dt, -rates, LOGARITHMS)
        if betas is None:
            strength_range = self.layer.activation_ranges["write_strength"]
            factors = self._scale_steps("write", dt, scales, Encoding(strength_range / 65535, 0))
        else:
            factors = self._powers_of_two("state_scale", scales)
            betas = self._zero_padding(self._to_columns(betas, self.spec.heads))
        values = self._mul(values, factors, self._encoding("update"))
        return _Chunk(queries, keys, values, log_decays, betas)

    def _run_heads(
        self, inputs: _Chunk, state: Tensor, first: int, stop: int
    ) -> tuple[Tensor, Tensor]:
        """Take some of the heads through the window. Return their readouts and their new state."""
        graph, window = self.graph, self.window
        if stop - first < self.spec.heads:
            shared = [inputs.queries, inputs.keys] if self.spec.key_heads == 1 else []
            own = (x and graph.slice(x, 1, first, stop) for x in inputs[len(shared) :])
            inputs, state = _Chunk._make([*shared, *own]), graph.slice(state, 1, first, stop)
        readouts = []
        for start in range(0, window, _CHUNK):
            size = min(_CHUNK, window - start)
            chunk = inputs if size == window else self._cut(inputs, start, start + size)
            if size == 1:
                readout, state = self._run_token(chunk, state)
            else:
                readout, state = self._run_chunk(chunk, state, size)
            readouts.append(readout)
        return graph.concat(readouts, 3), state

    def _run_token(self, token: _Chunk, state: Tensor) -> tuple[Tensor, Tensor]:
        graph, update = self.graph, token.values
        state = self._mul(state, self._exp(token.log_decays))
        if token.betas:
            recalled = self._matmul(state, self._split(token.keys), update.encoding)
            update = self._mul(graph.op("Sub", [update, recalled], update.encoding), token.betas)
        key_row = graph.reshape(token.keys, 1, -1, 1, self.spec.key_size)
        state = self._add(state, self._mul(update, key_row, state.encoding))
        return self._matmul(state, self._split(token.queries), self._encoding("readout")), state

    def _run_chunk(self, chunk: _Chunk, state: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """In a square tensor, the row is the token that writes and the column one that reads."""
        graph, readout = self.graph, self._encoding("readout")
        is_later = ~np.tri(size, dtype=bool)
        later_decays = self._mul(chunk.log_decays, self._flags("later", is_later))
        between = self._decay_over("so_far", later_decays, ~is_later, rows=size)
        since_start = self._decay_over("so_far", chunk.log_decays, ~is_later, rows=1)
        until_end = self._decay_over("still_to_come", chunk.log_decays, is_later, rows=1)

        key_rows, updates = graph.transpose(chunk.keys, 0, 1, 3, 2), chunk.values
        if chunk.betas:
            keys = self._split(chunk.keys)
            recalled = self._mul(self._matmul(state, keys, updates.encoding), since_start)
            updates = self._mul(graph.op("Sub", [updates, recalled], updates.encoding), chunk.betas)
            overlaps = self._mul(self._matmul(key_rows, keys, SIGNED_UNIT_INTERVAL), between)
            inverse = self._invert(self._mul(overlaps, chunk.betas), size)
            updates = self._matmul(updates, self._split(inverse), updates.encoding)

        queries = self._split(chunk.queries)
        affinity = SIGNED_UNIT_INTERVAL if chunk.betas else self._encoding("affinity")
        affinities = self._matmul(key_rows, queries, affinity)
        affinities = self._mul(affinities, self._flags("not_earlier", ~is_later.T))
        from_chunk = self._matmul(updates, self._split(self._mul(affinities, between)), readout)
        from_state = self._mul(self._matmul(state, queries, readout), since_start)

        kept = self._mul(state, graph.slice(since_start, 3, size - 1, size))
        added = self._matmul(self._mul(updates, until_end), self._split(key_rows), state.encoding)
        return self._add(from_state, from_chunk), self._add(kept, added)

    def _invert(self, overlaps: Tensor, size: int) -> Tensor:
        """Invert the identity plus the part of `overlaps` above the diagonal.

        The inverted blocks on the diagonal double at each step, which keeps all values within 1.
        """
        graph, unit, places = self.graph, SIGNED_UNIT_INTERVAL, np.arange(size)
        inverse = graph.real_constant(f"identity_{size}", np.eye(size, dtype=np.float32), unit)
        for level in range((size - 1).bit_length()):
            half = places >> level
            is_corner = (half[:, None] % 2 == 0) & (half == half[:, None] + 1)
            corners = self._mul(overlaps, self._flags(f"corners_{level}", is_corner))
            if level:
                corners = self._matmul(inverse, self._split(corners), unit)
                corners = self._matmul(corners, self._split(inverse), unit)
            inverse = graph.op("Sub", [inverse, corners], unit)
        return inverse

    def _decay_over(self, name: str, log_decays: Tensor, spans: NDArray[Any], rows: int) -> Tensor:
        """Return, for each row of `spans`, the decay over the tokens that it marks."""
        graph, size = self.graph, len(spans)
        ones = QuantizedMatrix(127 * spans.astype(np.int8), np.full(size, 1 / 127, np.float32), 8)
        flat = graph.reshape(log_decays, 1, -1, size)
        sums = graph.op("MatMul", [flat, graph.weights(f"{name}_{size}", ones)], LOGARITHMS)
        return self._exp(graph.reshape(sums, 1, -1, rows, size))

    def _scale_steps(self, name: str, dt: Tensor, factors: Floats, encoding: Encoding) -> Tensor:
        stem = f"layer_{self.index}_{name}"
        return self._zero_padding(emit_scaled_softplus(self.graph, stem, dt, factors, encoding))

    def _zero_padding(self, x: Tensor) -> Tensor:
        if self.real_rows is None:
            return x
        return self._mul(x, self.graph.reshape(self.real_rows, 1, 1, 1, self.window))

    def _to_columns(self, x: Tensor, heads: int) -> Tensor:
        graph = self.graph
        if self.window == 1:
            return graph.reshape(x, 1, heads, -1, 1)
        return graph.transpose(graph.reshape(x, 1, self.window, heads, -1), 0, 2, 3, 1)

    def _share_among_heads(self, x: Tensor) -> Tensor:
        """Give each head its queries or keys. If all heads have the same, they are broadcast."""
        graph, spec = self.graph, self.spec
        if spec.key_heads in (1, spec.heads):
            return self._to_columns(x, spec.key_heads)
        by_key_head = graph.reshape(x, 1, self.window, spec.key_heads, spec.key_size)
        repeated = graph.concat([by_key_head] * (spec.heads // spec.key_heads), 3)
        return self._to_columns(repeated, spec.heads)

    def _cut(self, chunk: _Chunk, start: int, stop: int) -> _Chunk:
        return _Chunk._make(x and self.graph.slice(x, 3, start, stop) for x in chunk)

    def _split(self, x: Tensor) -> _Bytes:
        graph, step = self.graph, x.encoding.scale
        high = graph.convert(x, Encoding(step * _HIGH_BYTE_STEP, 128, np.uint8))
        rest = graph.op("Sub", [x, graph.convert(high, x.encoding)], x.encoding)
        return _Bytes(high, graph.convert(rest, Encoding(step * _LOW_BYTE_STEP, 128, np.uint8)))

    def _matmul(self, left: Tensor, right: _Bytes, encoding: Encoding) -> Tensor:
        return self._add(*(self.graph.op("MatMul", [left, byte], encoding) for byte in right))

    def _add(self, left: Tensor, right: Tensor) -> Tensor:
        return self.graph.op("Add", [left, right], left.encoding)

    def _mul(self, left: Tensor, right: Tensor, encoding: Encoding | None = None) -> Tensor:
        """Without an encoding the product has that of `left`, so `right` must lie within 1."""
        return self.graph.op("Mul", [left, right], encoding or left.encoding)

    def _exp(self, x: Tensor) -> Tensor:
        return self.graph.op("Exp", [x], CLOSED_UNIT_INTERVAL)

    def _flags(self, name: str, flags: NDArray[Any]) -> Tensor:
        values = flags.astype(np.float32)
        return self.graph.real_constant(f"{name}_{len(flags)}", values, CLOSED_UNIT_INTERVAL)

    def _powers_of_two(self, name: str, values: Floats) -> Tensor:
        encoding = Encoding(float(values.max()) / 32768, 0)
        return self.graph.real_constant(f"layer_{self.index}_{name}", values, encoding)

    def _by_head(self, parameter: str) -> Floats:
        return self.layer.parameters[parameter].reshape(1, -1, 1, 1)

    def _encoding(self, activation: str) -> Encoding:
        return uint16_encoding(self.layer.activation_ranges[activation])
