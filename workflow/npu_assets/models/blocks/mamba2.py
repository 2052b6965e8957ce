"""Mamba2, the state-space mixer of Granite 4 H."""

from dataclasses import dataclass

from npu_assets.models.architecture import Activation
from npu_assets.models.blocks.ops import Ops, Value
from npu_assets.models.blocks.residual import RunningMixer
from npu_assets.models.mixers import Mamba2Spec


@dataclass(frozen=True)
class Mamba2(RunningMixer):
    """This `Block` mixes tokens by a selective scan. Its norm's weight is folded into `out`."""

    spec: Mamba2Spec
    activation: Activation
    epsilon: float

    readers = ("conv_input", "dt", "out_gate")

    def compute_inner(self, ops: Ops[Value], normed: Value) -> Value:
        """Return the heads' outputs, gated and then normalised by group."""
        spec = self.spec
        sizes = {"v": spec.value_channels, "k": spec.key_channels, "q": spec.key_channels}
        convolved = ops.convolve(ops.linear("conv_input", normed), sizes)
        values, keys, queries = (ops.activate(x, self.activation) for x in convolved)
        heads = ops.recur(spec, queries, keys, values, ops.linear("dt", normed))
        heads = ops.add("with_skipped", heads, ops.scale("skipped", values, "skip"))
        gate = ops.activate(ops.linear("out_gate", normed), "silu")
        gated = ops.multiply("gated_output", heads, gate)
        group_size = spec.value_channels // spec.key_heads
        return ops.normalize_groups("heads_norm", gated, group_size, self.epsilon)
