"""The operations that blocks are written in.

There are two back ends. `quantize.numpy_ops` computes, and shows each activation to a probe.
`graphs.qdq_ops` emits the NPU's operators. An operation's `name` is that of the activation that it
gives, so the range that one back end observes is the range that the other encodes.
"""

from collections.abc import Mapping
from typing import Protocol, TypeVar

from npu_assets.models.architecture import Activation
from npu_assets.models.mixers import RecurrenceSpec
from npu_assets.qnn.tensor_names import StateKind

Value = TypeVar("Value")

# These prefixes end up in the names of graph initializers, and so in the context binaries.
OUTLIER_MLP = "spike_"
"""The matrices and activations of an MLP's outlier channels have this prefix."""
OUTLIER_NORM = "loud_"
"""The weight and activations of the outlier channels of a norm that ends a block have this one."""


class Ops(Protocol[Value]):
    """Ops hold one layer's weights and positions, and operate on one sequence's activations.

    The weights are rotated, and the weights of the norms before a block are folded into them.
    """

    def has_matrix(self, name: str) -> bool:
        """Tell whether the layer has a matrix of this name."""

    def has_norm_weight(self, name: str) -> bool:
        """Tell whether a norm follows the projection of this name."""

    def linear(self, name: str, x: Value) -> Value:
        """Multiply by the matrix `name`, and add its bias if it has one."""

    def add(self, name: str, left: Value, right: Value) -> Value:
        """Add two activations."""

    def multiply(self, name: str, left: Value, right: Value) -> Value:
        """Multiply two activations, element by element."""

    def activate(self, x: Value, activation: Activation) -> Value:
        """Apply an activation function, whose result has the range of its input."""

    def sigmoid(self, x: Value) -> Value:
        """Apply the logistic function."""

    def scale(self, name: str, x: Value, parameter: str) -> Value:
        """Multiply each channel by its own value of the layer's `parameter`."""

    def rms_norm(self, name: str, x: Value) -> Value:
        """Divide each token by its RMS."""

    def normalize_groups(self, name: str, x: Value, size: int, epsilon: float) -> Value:
        """Divide each run of `size` channels by its RMS."""

    def normalize_length(self, x: Value, size: int) -> Value:
        """Divide each run of `size` channels by its Euclidean length."""

    def scale_and_rotate(self, name: str, x: Value) -> Value:
        """Multiply by the norm weight `name`, and rotate into the residual stream's basis."""

    def split_heads(self, x: Value, heads_per_kv_head: int) -> Value:
        """Arrange channels as [KV heads, heads_per_kv_head, tokens, head size]."""

    def normalize_heads(self, name: str, heads: Value) -> Value:
        """Apply RMSNorm to each head, with the norm weight `name`."""

    def apply_rope(self, name: str, heads: Value, rotary_size: int) -> Value:
        """Apply RoPE to the first `rotary_size` channels of each head, which may be none."""

    def store(self, kind: StateKind, heads: Value) -> Value:
        """Return the new entries of the layer's state, in the form in which it holds them."""

    def attend(self, queries: Value, keys: Value, values: Value) -> Value:
        """Attend over the KV cache and the new entries under the causal mask, and join heads."""

    def convolve(self, x: Value, outputs: Mapping[str, int]) -> list[Value]:
        """Apply the layer's causal convolution, and keep its last inputs as state.

        The channels are cut into `outputs`, each with a name and a size. The activations are
        called `<name>_convolved`.
        """

    def recur(
        self,
        spec: RecurrenceSpec,
        queries: Value,
        keys: Value,
        values: Value,
        dt: Value,
        betas: Value | None = None,
    ) -> Value:
        """Write each token to the recurrent state, and return what its query then reads.

        The softplus of `dt` is the step size, by which a head decays. With `betas` the delta rule
        writes the values. Without, they are added, times the step size.
        """
