"""A 4-bit model's budget of bits is spent where each bit removes the most error."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from npu_assets.base.errors import BuildError
from npu_assets.models.architecture import Decoder
from npu_assets.quantize.widths import (
    INT4,
    INT4_BLOCKS,
    ROUNDING_ERROR,
    Width,
    count_stored_bits,
    list_widths,
)

OUTLIER_CHANNELS = INT4_BLOCKS.block  # so that the channels that stay are still whole blocks
OUTLIER_COPIES = 8  # channels that the outliers' matrices have beside those that they take
DEFAULT_BITS = 4.9

Sensitivity = Sequence[Mapping[str, float]]
"""For each layer, the error that each matrix causes at one and the same width."""


class _Upgrade(NamedTuple):
    """An upgrade takes one matrix from a width to the next."""

    layer: int
    name: str
    before: Width
    after: Width
    added_bits: int
    saved_error: float


def _count_outlier_bits(decoder: Decoder) -> int:
    """Count what the outliers' matrices add. It is set aside in each layer, as any may need it."""
    weights = 3 * decoder.hidden_size * (OUTLIER_CHANNELS * 4 + OUTLIER_COPIES * 8)
    return weights + 32 * (decoder.hidden_size + 2 * OUTLIER_COPIES)


def _count_least_bits(decoder: Decoder) -> int:
    """Count a layer's bits when every matrix has the narrowest width."""
    matrices = sum(count_stored_bits(shape, INT4) for shape in decoder.shapes.values())
    return matrices + _count_outlier_bits(decoder)


def check_budget(decoder: Decoder, budget: float | None) -> None:
    """Refuse a budget of bits a weight that even plain 4-bit weights could exceed."""
    least = _count_least_bits(decoder)
    if budget and budget * decoder.layer_weights < least:
        raise BuildError(
            f"This model's weights and scales do not fit in {budget} bits a weight. Set `bits` to"
            f" {math.ceil(100 * least / decoder.layer_weights) / 100} or more."
        )


def _list_upgrades(
    sensitivity: Sensitivity, decoder: Decoder, block_scales: bool
) -> Iterator[_Upgrade]:
    for layer, errors in enumerate(sensitivity):
        for name, error in errors.items():
            shape = decoder.shapes[name]
            for before, after in pairwise(list_widths(shape, block_scales)):
                added_bits = count_stored_bits(shape, after) - count_stored_bits(shape, before)
                saved_error = error * (ROUNDING_ERROR[before] - ROUNDING_ERROR[after])
                yield _Upgrade(layer, name, before, after, added_bits, saved_error)


def allocate_bits(
    sensitivity: Sensitivity, decoder: Decoder, block_scales: bool, budget: float | None
) -> list[dict[str, Width]]:
    """Make the upgrades that save the most error for each added bit, while the budget lasts.

    Each of a matrix's upgrades saves less for a bit than the one before, so they come in order.
    Only a budget of the user's own can leave a matrix without block scales.
    """
    widths = [dict.fromkeys(errors, INT4) for errors in sensitivity]
    layer_budget = (budget or DEFAULT_BITS) * decoder.layer_weights
    spare = len(sensitivity) * (layer_budget - _count_least_bits(decoder))

    def is_exempt_from_budget(upgrade: _Upgrade) -> bool:
        return budget is None and upgrade.after == INT4_BLOCKS

    def rank(upgrade: _Upgrade) -> tuple[bool, float]:
        return not is_exempt_from_budget(upgrade), -upgrade.saved_error / upgrade.added_bits

    for upgrade in sorted(_list_upgrades(sensitivity, decoder, block_scales), key=rank):
        is_next = widths[upgrade.layer][upgrade.name] == upgrade.before
        if is_next and (upgrade.added_bits <= spare or is_exempt_from_budget(upgrade)):
            widths[upgrade.layer][upgrade.name] = upgrade.after
            spare -= upgrade.added_bits
    return widths
