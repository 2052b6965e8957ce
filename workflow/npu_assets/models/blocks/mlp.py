"""The gated MLP, whose outlier channels may have matrices of their own."""

from dataclasses import dataclass

from npu_assets.models.architecture import Activation
from npu_assets.models.blocks.ops import OUTLIER_MLP, Ops, Value
from npu_assets.models.blocks.residual import add_to_stream


@dataclass(frozen=True)
class GatedMlp:
    """This `Block` computes down(activation(gate(x)) * up(x))."""

    activation: Activation

    norm = "mlp_norm"
    readers = ("gate", "up")
    writer = "down"

    def compute_inner(self, ops: Ops[Value], normed: Value, prefix: str = "") -> Value:
        """Return the gated activation. With `OUTLIER_MLP` as prefix, it is the outliers'."""
        gate = ops.activate(ops.linear(f"{prefix}gate", normed), self.activation)
        return ops.multiply(f"{prefix}gated", gate, ops.linear(f"{prefix}up", normed))

    def compute_outliers(self, ops: Ops[Value], normed: Value) -> Value:
        """Return what the outlier channels add to the output."""
        return ops.linear(OUTLIER_MLP + self.writer, self.compute_inner(ops, normed, OUTLIER_MLP))

    def write_output(self, ops: Ops[Value], hidden: Value, normed: Value, inner: Value) -> Value:
        """Project the gated activation, and add it and any outliers to the residual stream."""
        terms = [ops.linear(self.writer, inner)]
        if ops.has_matrix(OUTLIER_MLP + self.writer):
            terms.append(self.compute_outliers(ops, normed))
        return add_to_stream(ops, self.writer, hidden, terms)
