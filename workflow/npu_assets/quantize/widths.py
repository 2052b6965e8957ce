"""The forms in which a matrix can be stored, with what each costs and loses."""

from typing import NamedTuple

DEFAULT_BITS = 4.5
TILE = 32
"""A frame takes this many inputs at a time. `frames/frame.py` explains frames."""


class Width(NamedTuple):
    """A width gives the bits of a matrix's codes, and how many inputs share an offset."""

    bits: int
    group: int = 0
    """With 0, the matrix has no frame."""


INT4, INT8 = Width(4), Width(8)

ROUNDING_ERROR = {
    INT4: 0.0115,
    Width(4, 32): 0.0079,
    Width(4, 16): 0.006,
    Width(4, 8): 0.004,
    Width(4, 4): 0.002,
    Width(4, 2): 0.0006,
    INT8: 0.0001,
}
"""The mean squared error of each width on standard normal weights, narrowest first."""

_HEAD_FRAME = Width(4, 16)


def list_widths(shape: tuple[int, ...]) -> list[Width]:
    """Return the widths that a matrix [outputs, inputs] can have, narrowest first."""
    return [INT4, INT8] if shape[1] % TILE else list(ROUNDING_ERROR)


def choose_head_width(hidden_size: int, bits: int) -> Width:
    """Return the width of the output head, whose bits the user sets."""
    return _HEAD_FRAME if bits == 4 and hidden_size % TILE == 0 else Width(bits)


def count_stored_bits(shape: tuple[int, ...], width: Width) -> int:
    """Count the bits of a matrix, with its offsets and a 32-bit scale for each output."""
    rows, columns = shape
    offsets = columns // width.group if width.group else 0
    return rows * ((columns + offsets) * width.bits + 32)
