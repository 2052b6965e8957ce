"""The end of a block, where its output joins the residual stream."""

from collections.abc import Sequence

from npu_assets.models.blocks.ops import OUTLIER_NORM, Ops, Value


def add_to_stream(ops: Ops[Value], writer: str, hidden: Value, terms: Sequence[Value]) -> Value:
    """Add the output of the projection `writer` to the residual stream.

    A second term is that of the outlier channels. It goes in last, so that the first is added
    within a narrow range.
    """
    partial_sum = "before_outliers"
    if ops.has_norm_weight(writer):
        terms = _normalize_and_rotate(ops, writer, terms)
        partial_sum = f"with_{writer}"
    if len(terms) > 1:
        hidden = ops.add(partial_sum, hidden, terms[0])
    return ops.add(f"after_{writer}", hidden, terms[-1])


def _normalize_and_rotate(ops: Ops[Value], writer: str, terms: Sequence[Value]) -> list[Value]:
    """A norm after the projection keeps the stream's rotation from being folded into it."""
    output = ops.add(f"{writer}_whole", *terms) if len(terms) > 1 else terms[0]
    normed = ops.rms_norm(f"{writer}_norm", output)
    names = (writer, OUTLIER_NORM + writer)
    return [ops.scale_and_rotate(name, normed) for name in names if ops.has_norm_weight(name)]


class RunningMixer:
    """The mixers that keep running state share their norm and their output projection."""

    norm = "mixer_norm"
    writer = "out"

    def write_output(self, ops: Ops[Value], hidden: Value, normed: Value, inner: Value) -> Value:
        """Project the mixed tokens, and add them to the residual stream."""
        return add_to_stream(ops, self.writer, hidden, [ops.linear(self.writer, inner)])
