"""What the matrices of a 4-bit model cost, and spending a budget of bits on them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from npu_assets.base.errors import BuildError
from npu_assets.models.architecture import Decoder

BLOCK = 32
OUTLIER_COPIES = 8  # channels that the outliers' matrices have beside the block that they take
DEFAULT_BITS = 4.9


class Width(NamedTuple):
    """A width gives a matrix's bits for each weight, and whether it has block scales."""

    bits: int
    block_scales: bool


def has_blocks(shape: tuple[int, ...], bits: int, block_scales: bool) -> bool:
    """Tell whether a matrix gets block scales, which needs 4 bits and whole blocks."""
    return block_scales and bits == 4 and shape[1] % BLOCK == 0


def count_stored_bits(shape: tuple[int, ...], bits: int, block_scales: bool) -> int:
    """Count the bits of a matrix with its scales: 32 for each output and 8 for each block."""
    rows, columns = shape
    blocks = columns // BLOCK if has_blocks(shape, bits, block_scales) else 0
    return rows * (columns * bits + 32 + 8 * blocks)


def _count_outlier_bits(decoder: Decoder) -> int:
    """Count what the outliers' matrices add. It is set aside in each layer, as any may need it."""
    weights = 3 * decoder.hidden_size * (BLOCK * 4 + OUTLIER_COPIES * 8)
    return weights + 32 * (decoder.hidden_size + 2 * OUTLIER_COPIES)


def check_budget(decoder: Decoder, budget: float | None) -> None:
    """Refuse a budget of bits a weight that even plain 4-bit weights could exceed."""
    least = sum(count_stored_bits(shape, 4, False) for shape in decoder.shapes.values())
    least += _count_outlier_bits(decoder)
    if budget and budget * decoder.layer_weights < least:
        raise BuildError(
            f"This model's weights and scales do not fit in {budget} bits a weight. Set `bits` to"
            f" {-(-100 * least // decoder.layer_weights) / 100} or more."
        )


def allocate_bits(
    sensitivity: Sequence[Mapping[str, float]],
    decoder: Decoder,
    block_scales: bool,
    budget: float | None,
) -> list[dict[str, Width]]:
    """Widen the matrices that save the most error for each added bit, while the budget lasts.

    To meet a budget of the user's own, the least sensitive first give up their block scales.
    """
    shapes = decoder.shapes
    widths = [dict.fromkeys(layer, Width(4, block_scales)) for layer in sensitivity]
    matrices = [(index, name) for index, layer in enumerate(sensitivity) for name in layer]
    matrices.sort(key=lambda m: -sensitivity[m[0]][m[1]] / (shapes[m[1]][0] * shapes[m[1]][1]))
    spare = len(sensitivity) * (
        (budget or DEFAULT_BITS) * decoder.layer_weights - _count_outlier_bits(decoder)
    )
    spare -= sum(count_stored_bits(shapes[name], *widths[index][name]) for index, name in matrices)

    def added(index: int, name: str, width: Width) -> int:
        return count_stored_bits(shapes[name], *width) - count_stored_bits(
            shapes[name], *widths[index][name]
        )

    if budget and spare < 0:
        for index, name in reversed(matrices):
            if spare < 0:
                spare -= added(index, name, Width(4, False))
                widths[index][name] = Width(4, False)
        return widths
    for index, name in matrices:
        if (cost := added(index, name, Width(8, False))) <= spare:
            widths[index][name] = Width(8, False)
            spare -= cost
    return widths
