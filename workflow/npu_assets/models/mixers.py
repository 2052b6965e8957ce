"""The kinds of token mixer that a layer can have, each with the sizes of its weights and state."""

from dataclasses import dataclass

from npu_assets.qnn.tensor_names import StateKind

MatrixShapes = dict[str, tuple[int, int]]
"""Each projection is mapped to its numbers of outputs and inputs."""
Shapes = dict[str, tuple[int, ...]]
StateShapes = dict[StateKind, tuple[int, ...]]


@dataclass(frozen=True)
class AttentionSpec:
    """This is grouped-query attention, whose state is the KV cache."""

    heads: int
    kv_heads: int
    head_size: int
    has_output_gate: bool = False

    writer = "o"

    def list_matrices(self, hidden_size: int) -> MatrixShapes:
        """Return the shapes of the projections."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        gate = {"o_gate": (queries, hidden_size)} if self.has_output_gate else {}
        return {
            "q": (queries, hidden_size),
            "k": (keys, hidden_size),
            "v": (keys, hidden_size),
            **gate,
            "o": (hidden_size, queries),
        }

    def list_parameters(self) -> Shapes:
        """Return the shapes of the weights that belong to no projection. Attention has none."""
        return {}

    def list_states(self) -> StateShapes:
        """Return the shapes of the state whose size is fixed. The KV cache's is not."""
        return {}


@dataclass(frozen=True)
class Convolution:
    """This is a causal depthwise convolution, whose state is its last `taps - 1` inputs."""

    channels: int
    taps: int
    has_bias: bool

    def list_parameters(self) -> Shapes:
        """Return the shapes of the kernel and of any bias, as PyTorch stores them."""
        bias: Shapes = {"conv_bias": (self.channels,)} if self.has_bias else {}
        return {"conv_kernel": (self.channels, 1, self.taps), **bias}

    def list_states(self) -> StateShapes:
        """Return the shape of the convolution's state."""
        return {"conv": (1, self.taps - 1, self.channels)}


@dataclass(frozen=True)
class ShortConvSpec:
    """This is LFM2's short convolution, with a gate before it and one after it."""

    conv: Convolution

    writer = "out"

    def list_matrices(self, hidden_size: int) -> MatrixShapes:
        """Return the shapes of the projections."""
        return dict.fromkeys(("in_gate", "out_gate", "x", "out"), (hidden_size, hidden_size))

    def list_parameters(self) -> Shapes:
        """Return the shapes of the weights that belong to no projection."""
        return self.conv.list_parameters()

    def list_states(self) -> StateShapes:
        """Return the shapes of the state."""
        return self.conv.list_states()


@dataclass(frozen=True)
class RecurrenceSpec:
    """This is linear attention, in which each head keeps a decaying matrix from keys to values.

    Queries, keys and values come out of one short convolution. Several heads may share a query and
    a key.
    """

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    taps: int
    has_conv_bias: bool = False

    writer = "out"

    @property
    def key_channels(self) -> int:
        """The number of channels in all keys, and in all queries."""
        return self.key_heads * self.key_size

    @property
    def value_channels(self) -> int:
        """The number of channels in all values."""
        return self.heads * self.value_size

    @property
    def conv(self) -> Convolution:
        """The convolution over the queries, keys and values."""
        channels = 2 * self.key_channels + self.value_channels
        return Convolution(channels, self.taps, self.has_conv_bias)

    def list_matrices(self, hidden_size: int) -> MatrixShapes:
        """Return the shapes of the projections."""
        return {
            "conv_input": (self.conv.channels, hidden_size),
            "out_gate": (self.value_channels, hidden_size),
            "dt": (self.heads, hidden_size),
            "out": (hidden_size, self.value_channels),
        }

    def list_parameters(self) -> Shapes:
        """Return the shapes of the weights that belong to no projection."""
        return self.conv.list_parameters() | {"log_rate": (self.heads,), "dt_bias": (self.heads,)}

    def list_states(self) -> StateShapes:
        """Return the shapes of the state."""
        matrices = (1, self.heads, self.value_size, self.key_size)
        return self.conv.list_states() | {"recurrent": matrices}


class GatedDeltaSpec(RecurrenceSpec):
    """This is Gated DeltaNet (Yang et al., 2024), which overwrites what a key held before."""

    def list_matrices(self, hidden_size: int) -> MatrixShapes:
        """Return the shapes of the projections, with the delta rule's write strength `beta`."""
        return {"beta": (self.heads, hidden_size)} | super().list_matrices(hidden_size)

    def list_parameters(self) -> Shapes:
        """Return the shapes of the weights that belong to no projection."""
        return super().list_parameters() | {"out_norm": (self.value_size,)}


class Mamba2Spec(RecurrenceSpec):
    """This is Mamba2 (Dao and Gu, 2024). Its B, C and x are keys, queries and values here."""

    def list_parameters(self) -> Shapes:
        """Return the shapes of the weights that belong to no projection. `skip` is Mamba's D."""
        own = {"out_norm": (self.value_channels,), "skip": (self.heads,)}
        return super().list_parameters() | own


MixerSpec = AttentionSpec | ShortConvSpec | GatedDeltaSpec | Mamba2Spec
