"""The forms in which a matrix can be stored, with what each costs and loses."""

from typing import NamedTuple


class Width(NamedTuple):
    """A width gives a matrix's bits for each weight, and the inputs that share a block scale."""

    bits: int
    block: int = 0
    """With 0, each output has only one scale."""


INT4, INT4_BLOCKS, INT4_SMALL_BLOCKS, INT8 = Width(4), Width(4, 32), Width(4, 16), Width(8)

ROUNDING_ERROR = {INT4: 0.0115, INT4_BLOCKS: 0.0077, INT4_SMALL_BLOCKS: 0.0061, INT8: 0.0001}
"""The mean squared error of each width on standard normal weights, which rotated ones are like."""


def list_widths(shape: tuple[int, ...], block_scales: bool) -> list[Width]:
    """Return the widths that a matrix [outputs, inputs] can have, narrowest first."""
    if block_scales and shape[1] % INT4_BLOCKS.block == 0:
        return [INT4, INT4_BLOCKS, INT4_SMALL_BLOCKS, INT8]
    return [INT4, INT8]


def choose_head_width(hidden_size: int, bits: int, block_scales: bool) -> Width:
    """Return the width of the output head, whose bits the user sets."""
    if bits == 4 and INT4_BLOCKS in list_widths((1, hidden_size), block_scales):
        return INT4_BLOCKS
    return Width(bits)


def count_stored_bits(shape: tuple[int, ...], width: Width) -> int:
    """Count the bits of a matrix with its scales: 32 for each output and 8 for each block."""
    rows, columns = shape
    blocks = columns // width.block if width.block else 0
    return rows * (columns * width.bits + 32 + 8 * blocks)
