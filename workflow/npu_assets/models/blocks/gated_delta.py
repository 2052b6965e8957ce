"""Gated DeltaNet, the linear attention of Qwen3.5."""

from dataclasses import dataclass

from npu_assets.models.architecture import Activation
from npu_assets.models.blocks.ops import Ops, Value
from npu_assets.models.blocks.residual import RunningMixer
from npu_assets.models.mixers import GatedDeltaSpec


@dataclass(frozen=True)
class GatedDelta(RunningMixer):
    """This `Block` mixes tokens by the gated delta rule. Its norm's weight is folded into `out`."""

    spec: GatedDeltaSpec
    activation: Activation
    epsilon: float

    readers = ("conv_input", "dt", "beta", "out_gate")

    def compute_inner(self, ops: Ops[Value], normed: Value) -> Value:
        """Return the heads' outputs, normalised and then gated."""
        spec = self.spec
        sizes = {"q": spec.key_channels, "k": spec.key_channels, "v": spec.value_channels}
        convolved = ops.convolve(ops.linear("conv_input", normed), sizes)
        queries, keys, values = (ops.activate(x, self.activation) for x in convolved)
        queries, keys = (ops.normalize_length(x, spec.key_size) for x in (queries, keys))
        betas = ops.sigmoid(ops.linear("beta", normed))
        heads = ops.recur(spec, queries, keys, values, ops.linear("dt", normed), betas)
        # The queries lack their factor of 1 / sqrt(key size), which only the epsilon would notice.
        epsilon = self.epsilon * spec.key_size
        heads = ops.normalize_groups("heads_norm", heads, spec.value_size, epsilon)
        gate = ops.activate(ops.linear("out_gate", normed), "silu")
        return ops.multiply("gated_output", heads, gate)
