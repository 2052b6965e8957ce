"""A layer as a sequence of blocks, each of which adds to the residual stream."""

from typing import NamedTuple, Protocol

from npu_assets.models.architecture import Decoder, LayerSpec
from npu_assets.models.blocks.attention import Attention
from npu_assets.models.blocks.gated_delta import GatedDelta
from npu_assets.models.blocks.mamba2 import Mamba2
from npu_assets.models.blocks.mlp import GatedMlp
from npu_assets.models.blocks.ops import Ops, Value
from npu_assets.models.blocks.short_conv import ShortConv
from npu_assets.models.mixers import GatedDeltaSpec, Mamba2Spec, ShortConvSpec


class Block(Protocol):
    """A block is a token mixer or an MLP.

    It has two halves, so that the quantiser can round `writer` on the inputs that it will get once
    the `readers` are rounded.
    """

    @property
    def norm(self) -> str:
        """The name of the normalised residual stream that the block reads."""

    @property
    def readers(self) -> tuple[str, ...]:
        """The matrices that read the residual stream."""

    @property
    def writer(self) -> str:
        """The matrix that writes to the residual stream."""

    def compute_inner(self, ops: Ops[Value], normed: Value) -> Value:
        """Return the input of `writer`."""

    def write_output(self, ops: Ops[Value], hidden: Value, normed: Value, inner: Value) -> Value:
        """Return the residual stream `hidden` with the block's output added."""


class LayerBlocks(NamedTuple):
    """These are the blocks of one layer, in the order in which they run."""

    mixer: Block
    mlp: GatedMlp


def _make_mixer(decoder: Decoder, spec: LayerSpec) -> Block:
    match spec.mixer:
        case ShortConvSpec():
            return ShortConv(spec.mixer)
        case GatedDeltaSpec():
            return GatedDelta(spec.mixer, spec.activation, decoder.epsilon)
        case Mamba2Spec():
            return Mamba2(spec.mixer, spec.activation, decoder.epsilon)
    rotary_size = spec.rope.size if spec.rope else 0
    return Attention(decoder.heads_per_kv_head, rotary_size, spec.mixer.has_output_gate)


def make_blocks(decoder: Decoder, index: int) -> LayerBlocks:
    """Return the blocks of layer `index`."""
    spec = decoder.specs[index]
    return LayerBlocks(_make_mixer(decoder, spec), GatedMlp(spec.activation))


def run_block(block: Block, ops: Ops[Value], hidden: Value) -> Value:
    """Take the residual stream through one block."""
    normed = ops.rms_norm(block.norm, hidden)
    return block.write_output(ops, hidden, normed, block.compute_inner(ops, normed))


def run_layer(blocks: LayerBlocks, ops: Ops[Value], hidden: Value) -> Value:
    """Take the residual stream through all of a layer's blocks."""
    for block in blocks:
        hidden = run_block(block, ops, hidden)
    return hidden
