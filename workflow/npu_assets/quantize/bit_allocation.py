"""A 4-bit model's budget of bits is spent where each bit removes the most error."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from npu_assets.base.errors import BuildError
from npu_assets.models.architecture import Decoder
from npu_assets.quantize.widths import (
    DEFAULT_BITS,
    INT4,
    ROUNDING_ERROR,
    TILE,
    Width,
    count_stored_bits,
    list_widths,
)

OUTLIER_CHANNELS = TILE  # so that the channels that stay are still whole tiles
OUTLIER_COPIES = 8  # channels that the outliers' matrices have beside those that they take
# A tiny model's scales take much of the default, so it gets at least this much beyond them.
_LEAST_DEFAULT_SPARE = 0.3

Sensitivity = Sequence[Mapping[str, float]]
"""For each layer, the loss that each matrix causes at one and the same width."""


class _Upgrade(NamedTuple):
    """An upgrade takes one matrix from a width to the next."""

    layer: int
    name: str
    before: Width
    after: Width
    added_bits: int
    saved_loss: float


def count_outlier_bits(decoder: Decoder) -> int:
    """Count what the outliers' matrices add. It is set aside in each layer, as any may need it."""
    weights = 3 * decoder.hidden_size * (OUTLIER_CHANNELS * 4 + OUTLIER_COPIES * 8)
    return weights + 32 * (decoder.hidden_size + 2 * OUTLIER_COPIES)


def _count_least_layer_bits(decoder: Decoder, layer: int) -> int:
    """Count a layer's bits when every matrix has the narrowest width."""
    shapes = decoder.specs[layer].shapes.values()
    return sum(count_stored_bits(shape, INT4) for shape in shapes) + count_outlier_bits(decoder)


def _count_least_bits(decoder: Decoder) -> float:
    """Count the bits a weight when every matrix has the narrowest width."""
    layers = (_count_least_layer_bits(decoder, layer) for layer in range(decoder.layers))
    return sum(layers) / decoder.all_layer_weights


def choose_budget(decoder: Decoder, budget: float | None) -> float:
    """Return the bits a weight that a model may take, which are the user's if they gave any."""
    return budget or max(DEFAULT_BITS, _count_least_bits(decoder) + _LEAST_DEFAULT_SPARE)


def check_budget(decoder: Decoder, budget: float | None) -> None:
    """Refuse a budget of bits a weight that even plain 4-bit weights could exceed."""
    least = _count_least_bits(decoder)
    if budget and budget < least:
        raise BuildError(
            f"This model's weights and scales do not fit in {budget} bits a weight. Set `bits` to"
            f" {math.ceil(100 * least) / 100} or more."
        )


def _list_upgrades(sensitivity: Sensitivity, decoder: Decoder) -> Iterator[_Upgrade]:
    for layer, losses in enumerate(sensitivity):
        for name, loss in losses.items():
            shape = decoder.shapes[name]
            for before, after in pairwise(list_widths(shape)):
                added_bits = count_stored_bits(shape, after) - count_stored_bits(shape, before)
                saved_loss = loss * (ROUNDING_ERROR[before] - ROUNDING_ERROR[after])
                yield _Upgrade(layer, name, before, after, added_bits, saved_loss)


def allocate_bits(
    sensitivity: Sensitivity, decoder: Decoder, budget: float | None, spent: Sequence[float] = ()
) -> list[dict[str, Width]]:
    """Make the upgrades that save the most loss for each added bit, while the budget lasts.

    Each of a matrix's upgrades saves less for a bit than the one before, so they come in order.

    `spent` has the bits a weight of the layers that are already quantised, and the result is for
    the others. They get the room that was set aside for outliers and not needed.
    """
    remaining = sensitivity[len(spent) :]
    widths = [dict.fromkeys(losses, INT4) for losses in remaining]
    spare_per_weight = choose_budget(decoder, budget) - _count_least_bits(decoder)
    shapes = decoder.shapes
    spare = spare_per_weight * sum(math.prod(shapes[n]) for losses in sensitivity for n in losses)
    for layer, bits in enumerate(spent):
        spare -= bits * decoder.specs[layer].weights - _count_least_layer_bits(decoder, layer)
    upgrades = _list_upgrades(remaining, decoder)
    for upgrade in sorted(upgrades, key=lambda upgrade: -upgrade.saved_loss / upgrade.added_bits):
        if widths[upgrade.layer][upgrade.name] == upgrade.before and upgrade.added_bits <= spare:
            widths[upgrade.layer][upgrade.name] = upgrade.after
            spare -= upgrade.added_bits
    return widths
