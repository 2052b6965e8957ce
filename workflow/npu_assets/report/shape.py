"""The sizes that follow from a model's config.json and an entry's settings, with no weights."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from npu_assets.models.architecture import Decoder
from npu_assets.quantize.bit_allocation import allocate_bits, count_outlier_bits
from npu_assets.quantize.widths import INT4, INT8, choose_head_width, count_stored_bits


@dataclass(frozen=True)
class Shape:
    """A shape holds a decoder's dimensions, and the bytes that its quantised weights take."""

    decoder: Decoder
    layer_bytes: float
    """The weights and scales of all layers."""
    head_bytes: float

    @classmethod
    def of(cls, decoder: Decoder, settings: Mapping[str, Any], *, is_local: bool) -> Self:
        """Work out the sizes of a decoder's weights at the precision that `settings` ask for.

        `settings` are as in a manifest. Only local builds have frames and a budget of bits.
        """
        is_8_bit = settings["precision"] == "w8a16"
        widths = [dict.fromkeys(spec.shapes, INT8 if is_8_bit else INT4) for spec in decoder.specs]
        set_aside = 0
        if is_local and not is_8_bit:
            even = [dict.fromkeys(spec.shapes, 1.0) for spec in decoder.specs]
            widths = allocate_bits(even, decoder, settings.get("bits"))
            set_aside = decoder.layers * count_outlier_bits(decoder)  # spent, if not on outliers
        layers = set_aside + sum(
            count_stored_bits(decoder.shapes[n], w) for each in widths for n, w in each.items()
        )
        head_width = choose_head_width(decoder.hidden_size, settings.get("head_bits", 8))
        head = count_stored_bits((decoder.vocab_size, decoder.hidden_size), head_width)
        return cls(decoder, layers / 8, head / 8)

    @property
    def layer_weights(self) -> int:
        """The number of weights in all decoder layers."""
        return self.decoder.all_layer_weights

    @property
    def head_weights(self) -> int:
        """The number of weights in the output head. The embedding has as many."""
        return self.decoder.vocab_size * self.decoder.hidden_size

    def cache_bytes(self, context: int) -> int:
        """Return the size of an 8-bit KV cache that holds `context` tokens."""
        decoder = self.decoder
        return 2 * decoder.attention_layers * decoder.kv_heads * decoder.head_size * context

    @property
    def running_state_bytes(self) -> int:
        """The size of a hybrid's 16-bit convolution and recurrent state, at any context."""
        states = (spec.mixer.list_states().values() for spec in self.decoder.specs)
        return 2 * sum(math.prod(shape) for shapes in states for shape in shapes)
