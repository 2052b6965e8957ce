"""The attention and MLP blocks of a plain transformer, written once for both precisions."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from npu_assets.graphs.qdq import Tensor
from npu_assets.graphs.transformer_ops import Balance, Fp16Ops, ScoreEncodings, Value
from npu_assets.models import transformer_reference as reference
from npu_assets.models.functions import softmax
from npu_assets.models.tensors import Floats
from npu_assets.models.transformer import Attention, Linear, Mlp, Norm

_PART_WEIGHTS, _PART_LAYERS = 200_000_000, 8

RopeTables = tuple[Value, Value]


@dataclass(frozen=True)
class Memory:
    """Queries attend to a memory: balanced keys and values, and how they were balanced."""

    keys: Value
    values: Value
    key_balance: Balance
    value_balance: Balance


def group_layers(layers: range, layer_weights: int, most: int | None) -> list[range]:
    """Divide layers into the fewest even parts of at most `most`, or of a size that compiles."""
    most = most or max(1, min(_PART_LAYERS, _PART_WEIGHTS // layer_weights))
    count = -(-len(layers) // most)
    edges = (len(layers) * number // max(count, 1) for number in range(count + 1))
    return [layers[start:stop] for start, stop in pairwise(edges)]


def group_encoder_layers(layers: int, layer_weights: int, most: int | None) -> list[range]:
    """Give the first layer a part of its own, which the emulator can run whatever the model."""
    return [range(1), *group_layers(range(1, layers), layer_weights, most)]


def emit_mlp(ops: Fp16Ops, block: Mlp, hidden: Value) -> Value:
    """Return the residual stream after an MLP block."""
    x = ops.normalize(hidden, block.norm)
    inner = ops.linear(x, ops.rebase_reader(block.norm, block.gate or block.up))
    inner = ops.activate(inner, block.activation)
    if block.gate:
        inner = ops.multiply(inner, ops.linear(x, ops.rebase_reader(block.norm, block.up)))
    return ops.add(hidden, ops.linear(inner, ops.rebase_writer(block.down)))


def _emit_rope(ops: Fp16Ops, x: Value, heads: int, rope: RopeTables) -> Value:
    graph, (cos, sin) = ops.graph, rope
    each = zip(x.samples, cos.samples, sin.samples, strict=True)
    samples = [reference.apply_rope(rows, heads, (c, s)) for rows, c, s in each]
    encoding = ops.choose_encoding([*x.samples, *samples])
    first, second = graph.split(
        graph.reshape(x.tensor, 1, x.rows, heads, -1), 3, 2 * cos.channels, 2
    )
    by_cos, by_sin = (graph.reshape(table.tensor, 1, x.rows, 1, -1) for table in rope)

    def combine(operator: str, a: Tensor, b: Tensor) -> Tensor:
        products = [graph.op("Mul", [a, by_cos], encoding), graph.op("Mul", [b, by_sin], encoding)]
        return graph.op(operator, products, encoding)

    halves = [combine("Sub", first, second), combine("Add", second, first)]
    return replace(x, tensor=graph.reshape(graph.concat(halves, 3), *x.shape), samples=samples)


def _apply_balance(linear: Linear, balance: Balance) -> Linear:
    return Linear(linear.weight, linear.bias - balance.centre).scale_outputs(
        np.reciprocal(balance.spread)
    )


def emit_memory(
    ops: Fp16Ops, block: Attention, normed: Value, norm: Norm, rope: RopeTables | None = None
) -> Memory:
    """Project the output of `norm` to a block's keys and values."""
    key, value = ops.rebase_reader(norm, block.key), ops.rebase_reader(norm, block.value)
    key_balance = ops.measure_balance(normed, key, block.heads if rope else 0)
    value_balance = ops.measure_balance(normed, value)
    keys = ops.linear(normed, _apply_balance(key, key_balance))
    if rope:
        keys = _emit_rope(ops, keys, block.heads, rope)
    values = ops.linear(normed, _apply_balance(value, value_balance))
    return Memory(ops.narrow(keys), ops.narrow(values), key_balance, value_balance)


def _attend_in_float(
    heads: int, queries: Floats, keys: Floats, values: Floats, mask: Floats | None
) -> tuple[Floats, float]:
    """Return the attended values and the largest magnitude of a score."""
    outputs, largest = [], 0.0
    by_head = (reference.split_heads(x, heads) for x in (queries, keys, values))
    for head_queries, head_keys, head_values in zip(*by_head, strict=True):
        scores = head_queries @ head_keys.T
        largest = max(largest, float(scores.max()), -float(scores.min()))
        if mask is not None:
            scores[mask < 0] = -np.inf
        outputs.append(softmax(scores) @ head_values)
    return np.concatenate(outputs, axis=1), largest


class AttentionEmitter:
    """This emits an attention block around a layout of heads that the caller chooses.

    A softmax ignores the keys' centre, and their spread goes into the queries. The balance of the
    values is undone by the output projection.
    """

    def __init__(
        self,
        ops: Fp16Ops,
        block: Attention,
        normed: Value,
        memory: Memory,
        rope: RopeTables | None = None,
        mask: Value | None = None,
    ) -> None:
        """Emit the queries. `mask` is 0 where a key is visible, and -1 where it is hidden."""
        self._ops, self._block, self._memory = ops, block, memory
        factors = memory.key_balance.spread * np.float32(block.head_size**-0.5)
        query = ops.rebase_reader(block.norm, block.query).scale_outputs(factors)
        self.queries = ops.linear(normed, query)
        if rope:
            self.queries = _emit_rope(ops, self.queries, block.heads, rope)
        self._samples, self._encodings = self._calibrate(mask)
        self._mask = None
        if mask:
            depth = ops.constant(np.array([-self._encodings.mask_floor], np.float32))
            self._mask = ops.graph.op("Mul", [mask.tensor, depth], self._encodings.mask)

    def _calibrate(self, mask: Value | None) -> tuple[list[Floats], ScoreEncodings]:
        def attend(number: int) -> tuple[Floats, float]:
            given = (self.queries, self._memory.keys, self._memory.values)
            queries, keys, values = (value.samples[number] for value in given)
            hidden = mask.samples[number] if mask else None
            return _attend_in_float(self._block.heads, queries, keys, values, hidden)

        results = self._ops.workers.map(attend, range(len(self.queries.samples)))
        largest = max((score for _, score in results), default=0)
        return [attended for attended, _ in results], self._ops.choose_score_encodings(largest)

    def attend(self, queries: Tensor, transposed_keys: Tensor, values: Tensor) -> Tensor:
        """Emit attention for one head, or for a batch of them."""
        graph, encodings = self._ops.graph, self._encodings
        scores = graph.op("MatMul", [queries, transposed_keys], encodings.scores)
        if self._mask:
            scores = graph.op("Add", [scores, self._mask], encodings.masked)
        weights = graph.op("Softmax", [scores], self._ops.probability_encoding, axis=-1)
        return graph.op("MatMul", [weights, values], encodings.attended)

    def write_output(self, hidden: Value, attended: Tensor) -> Value:
        """Project the joined heads, and add them to the residual stream."""
        ops, output, balance = self._ops, self._block.output, self._memory.value_balance
        undone = Linear(
            output.weight * balance.spread, output.bias + output.weight @ balance.centre
        )
        joined = replace(self.queries, tensor=attended, samples=self._samples)
        return ops.add(hidden, ops.linear(joined, ops.rebase_writer(undone)))


def emit_attention(
    ops: Fp16Ops,
    block: Attention,
    hidden: Value,
    rope: RopeTables | None = None,
    mask: Value | None = None,
) -> Value:
    """Return the residual stream after its rows have attended to each other, a head at a time."""
    graph, normed = ops.graph, ops.normalize(hidden, block.norm)
    memory = emit_memory(ops, block, normed, block.norm, rope)
    emitter = AttentionEmitter(ops, block, normed, memory, rope, mask)
    channels = memory.keys.channels
    queries = graph.split(emitter.queries.tensor, 2, channels, block.heads)
    keys = graph.split(graph.transpose(memory.keys.tensor, 0, 2, 1), 1, channels, block.heads)
    values = graph.split(memory.values.tensor, 2, channels, block.heads)
    heads = [emitter.attend(*head) for head in zip(queries, keys, values, strict=True)]
    return emitter.write_output(hidden, graph.concat(heads, 2))
