"""Static activation ranges: the largest magnitude seen, times the headroom of its kind."""

import math
import statistics
from collections.abc import Iterable, Mapping

import numpy as np

from npu_assets.models.tensors import Floats
from npu_assets.quantize.frames.frame import FRAMED
from npu_assets.quantize.numpy_ops import Probe
from npu_assets.quantize.observer import SMALLEST_RANGE, Observer

# Room for text unlike the calibration's. It costs 16-bit activations little. The 8-bit KV cache
# gets none: on other scripts too, its finer steps are worth more than its few clipped values.
HEADROOM = 2.0
_KV_CACHE_HEADROOM = 1.0
_SCORE_HEADROOM = 1.25
# The MLP's gated activation is a product, so its tail is long: one channel that calibration never
# woke can reach ten times the largest value seen. It and `down` get up to this much room, as far as
# the range stays within _WIDEST_CREST times the RMS, where 16 bits still give an SQNR of 47 dB.
_GATED_HEADROOM, _WIDEST_CREST = 10.0, 512
_GATED = ("gated", "down", "down_unbiased")
# An attention sink is much the same size whichever token opens the text, and each step of the range
# that it sets is lost to all the other tokens, twice a layer.
_SINK_HEADROOM, _SINK_RATIO = 1.25, 8
# In mixers with running state these are products too, and so have long tails.
_RUNNING_HEADROOM = 4.0
_RUNNING = ("write_strength", "readout", "recurred", "with_skipped", "gated_input", "gated_output")
# Of the 16-bit activations, only these have steps that are coarse enough to matter.
_COARSELY_ROUNDED = ("gated", "down", "after_o", "after_out", "after_down", "before_outliers")

Grids = Mapping[str, tuple[float, int]]
"""Each activation has a range, and a number of steps on either side of zero."""


def add_headroom(peak: float, headroom: float = HEADROOM) -> float:
    """Return the range of an activation whose largest magnitude seen is `peak`."""
    return float(np.float32(max(peak * headroom, SMALLEST_RANGE)))


def _choose_gated_headroom(observed: Observer) -> float:
    rms = math.sqrt(float(observed.energy["gated"].mean()) / observed.energy_tokens)
    peak = max(float(observed.peaks["gated"].max()), SMALLEST_RANGE)
    return float(np.clip(_WIDEST_CREST * rms / peak, HEADROOM, _GATED_HEADROOM))


def choose_ranges(observed: Observer) -> dict[str, float]:
    """Return the range of every activation of a layer. `key` and `value` are the KV cache's."""
    headroom = dict.fromkeys(_GATED, _choose_gated_headroom(observed))
    headroom |= dict.fromkeys(_RUNNING, _RUNNING_HEADROOM)
    headroom["scores"] = _SCORE_HEADROOM
    for name, ratios in observed.sink_ratios.items():
        # The median, because in some texts a later token becomes a second sink of the same size.
        if statistics.median(ratios) > _SINK_RATIO:
            headroom[name] = _SINK_HEADROOM
    peaks = {name: float(channels.max()) for name, channels in observed.peaks.items()}
    ranges = {name: add_headroom(peaks[name], headroom.get(name, HEADROOM)) for name in peaks}
    if "k_rope" not in peaks:
        return ranges
    ranges["key"] = add_headroom(peaks["k_rope"], _KV_CACHE_HEADROOM)
    ranges["value"] = add_headroom(peaks["v"], _KV_CACHE_HEADROOM)
    # Attention takes a weighted mean of values, which cannot leave their range.
    ranges["attended"] = ranges["value"]
    return ranges


def choose_frame_ranges(peaks: Iterable[tuple[str, float]], observed: Observer) -> dict[str, float]:
    """Return the range of each frame's output, from the peaks that it had in each sequence.

    They are measured, and not derived from their inputs' ranges, since a frame shrinks an outlier
    to a third. Every spare bit counts here: the NPU drops the low 8 bits of a product's sum, which
    with 4-bit weights is 16 times the error that it is with 8.
    """
    ranges: dict[str, float] = {}
    for name, peak in peaks:
        headroom = _choose_gated_headroom(observed) if name == f"down{FRAMED}" else HEADROOM
        ranges[name] = max(ranges.get(name, 0), add_headroom(peak, headroom))
    return ranges


def list_kv_cache_grids(ranges: Mapping[str, float]) -> Grids:
    """Return the grids of a layer's keys and values, if it has any."""
    if "key" not in ranges:
        return {}
    return {"k_rope": (ranges["key"], 127), "v": (ranges["value"], 127)}


def make_rounding_probe(ranges: Mapping[str, float]) -> Probe:
    """Return a probe that rounds, as the graph does, the activations whose rounding matters."""
    grids = {name: (ranges[name], 32767) for name in _COARSELY_ROUNDED if name in ranges}
    return make_grid_probe({**grids, **list_kv_cache_grids(ranges)})


def make_grid_probe(grids: Grids) -> Probe:
    """Return a probe that rounds and saturates each activation that has a grid."""

    def probe(name: str, values: Floats) -> Floats:
        if name not in grids:
            return values
        max_abs, steps = grids[name]
        codes: Floats = np.clip(np.rint(values * (steps / max_abs)), -steps - 1, steps)
        return codes * (max_abs / steps)

    return probe
