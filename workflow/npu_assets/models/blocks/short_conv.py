"""LFM2's gated short convolution."""

from dataclasses import dataclass

from npu_assets.models.blocks.ops import Ops, Value
from npu_assets.models.blocks.residual import RunningMixer
from npu_assets.models.mixers import ShortConvSpec


@dataclass(frozen=True)
class ShortConv(RunningMixer):
    """This `Block` computes out(out_gate * convolve(in_gate * x))."""

    spec: ShortConvSpec

    readers = ("in_gate", "x", "out_gate")

    def compute_inner(self, ops: Ops[Value], normed: Value) -> Value:
        """Return the gated output of the convolution."""
        gated = ops.multiply("gated_input", ops.linear("in_gate", normed), ops.linear("x", normed))
        [mixed] = ops.convolve(gated, {"x": self.spec.conv.channels})
        return ops.multiply("gated_output", ops.linear("out_gate", normed), mixed)
