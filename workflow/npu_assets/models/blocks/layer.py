"""A layer as a sequence of blocks, each of which adds to the residual stream."""

from typing import NamedTuple, Protocol

from npu_assets.models.architecture import Decoder
from npu_assets.models.blocks.attention import Attention
from npu_assets.models.blocks.mlp import GatedMlp
from npu_assets.models.blocks.ops import Ops, Value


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


def make_blocks(decoder: Decoder, index: int) -> LayerBlocks:
    """Return the blocks of layer `index`."""
    spec = decoder.specs[index]
    attention = Attention(decoder.heads_per_kv_head, spec.rope.size if spec.rope else 0)
    return LayerBlocks(attention, GatedMlp(spec.activation))


def run_block(block: Block, ops: Ops[Value], hidden: Value) -> Value:
    """Take the residual stream through one block."""
    normed = ops.rms_norm(block.norm, hidden)
    return block.write_output(ops, hidden, normed, block.compute_inner(ops, normed))


def run_layer(blocks: LayerBlocks, ops: Ops[Value], hidden: Value) -> Value:
    """Take the residual stream through all of a layer's blocks."""
    for block in blocks:
        hidden = run_block(block, ops, hidden)
    return hidden
