"""Observing the magnitudes of a layer's activations on the calibration text."""

from collections.abc import Iterable

import numpy as np

from npu_assets.models.blocks.ops import OUTLIER_MLP
from npu_assets.models.tensors import Floats

SMALLEST_RANGE = 1e-4
# These are the activations that can hold an attention sink.
_RESIDUAL_STREAM = ("after_o", "after_out", "after_down", "before_outliers", f"{OUTLIER_MLP}down")


class Observer:
    """This probe records the largest magnitude in each channel of one sequence's activations.

    RoPE rotates a pair of channels and keeps its length. Queries, keys and scores are measured by
    that length, so their ranges hold at positions that calibration never reaches.
    """

    def __init__(self, rotary_size: int = 0) -> None:
        self._rotary_size = rotary_size
        self._pair_lengths: dict[str, Floats] = {}
        self.peaks: dict[str, Floats] = {}
        self.energy: dict[str, Floats] = {}
        """Each channel's squares are summed here, over all tokens but the first."""
        self.energy_tokens = 0
        self.sink_ratios: dict[str, list[float]] = {}
        """Each sequence adds its first token's largest magnitude, over that of its others."""

    def __call__(self, name: str, values: Floats) -> Floats:
        """Record an activation, and return it unchanged."""
        if name.endswith("_rope"):
            self._observe_pairs(name, values)
        elif name == "scores":
            queries, keys = self._pair_lengths.pop("q_rope"), self._pair_lengths.pop("k_rope")
            self.peaks[name] = (queries @ keys.swapaxes(2, 3)).max()[None]
        else:
            self.peaks[name] = np.maximum(values.max(axis=0), -values.min(axis=0))
        # The first token, the attention sink, can be thousands of times the others.
        others = values[1:]
        if name == "gated":
            self.energy[name] = np.einsum("tc,tc->c", others, others)
            self.energy_tokens = len(others)
        elif name in _RESIDUAL_STREAM:
            others_peak = float(np.abs(others).max(initial=SMALLEST_RANGE))
            self.sink_ratios[name] = [float(np.abs(values[0]).max()) / others_peak]
        return values

    def _observe_pairs(self, name: str, heads: Floats) -> None:
        pairs = self._rotary_size // 2
        first, second, unrotated = np.split(np.square(heads), [pairs, self._rotary_size], -1)
        lengths = np.sqrt(np.concatenate([first + second, unrotated], axis=-1))
        self._pair_lengths[name] = lengths
        peaks = lengths.max(axis=2)
        self.peaks[name] = np.concatenate([peaks[..., :pairs], peaks], -1).ravel()

    @classmethod
    def merge(cls, parts: Iterable["Observer"]) -> "Observer":
        """Combine the observations of several sequences."""
        whole = cls()
        for part in parts:
            for name, peaks in part.peaks.items():
                whole.peaks[name] = np.maximum(whole.peaks.get(name, peaks), peaks)
            for name, energy in part.energy.items():
                whole.energy[name] = whole.energy.get(name, 0) + energy
            whole.energy_tokens += part.energy_tokens
            for name, ratios in part.sink_ratios.items():
                whole.sink_ratios.setdefault(name, []).extend(ratios)
        return whole


def relative_to_median(sizes: Floats, bound: float) -> Floats:
    """Divide by the median, within a factor of `bound`, so that a dead channel does no harm."""
    median = max(float(np.median(sizes)), 1e-12)
    relative: Floats = np.clip(sizes / median, 1 / bound, bound)
    return relative
