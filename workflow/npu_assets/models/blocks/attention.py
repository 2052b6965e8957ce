"""Grouped-query attention with RoPE, and optionally a norm on each head's queries and keys."""

from dataclasses import dataclass

from npu_assets.models.blocks.ops import Ops, Value
from npu_assets.models.blocks.residual import add_to_stream


@dataclass(frozen=True)
class Attention:
    """This `Block` mixes tokens. The scale of its scores is folded into the queries."""

    heads_per_kv_head: int
    rotary_size: int
    has_output_gate: bool = False

    norm = "attention_norm"
    writer = "o"

    @property
    def readers(self) -> tuple[str, ...]:
        """The matrices that read the residual stream."""
        return ("q", "k", "v", "o_gate") if self.has_output_gate else ("q", "k", "v")

    def compute_inner(self, ops: Ops[Value], normed: Value) -> Value:
        """Return the heads' outputs, joined."""
        keys = ops.store("key", self._project_with_rope(ops, "k", normed, 1))
        values = ops.store("value", ops.split_heads(ops.linear("v", normed), 1))
        queries = self._project_with_rope(ops, "q", normed, self.heads_per_kv_head)
        attended = ops.attend(queries, keys, values)
        if not self.has_output_gate:
            return attended
        return ops.multiply("gated_heads", attended, ops.sigmoid(ops.linear("o_gate", normed)))

    def write_output(self, ops: Ops[Value], hidden: Value, normed: Value, inner: Value) -> Value:
        """Project the heads' outputs, and add them to the residual stream."""
        return add_to_stream(ops, self.writer, hidden, [ops.linear(self.writer, inner)])

    def _project_with_rope(self, ops: Ops[Value], name: str, normed: Value, group: int) -> Value:
        heads = ops.split_heads(ops.linear(name, normed), group)
        if ops.has_norm_weight(name):
            heads = ops.normalize_heads(name, heads)
        return ops.apply_rope(f"{name}_rope", heads, self.rotary_size)
