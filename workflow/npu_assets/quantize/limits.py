"""Activation ranges: observing them, evening them out between channels, and setting limits."""

import math
import statistics
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from npu_assets.models.architecture import Decoder
from npu_assets.models.tensors import Floats
from npu_assets.models.weights import Layer
from npu_assets.quantize.bit_allocation import BLOCK, SPIKE_COPIES
from npu_assets.quantize.forward import Probe
from npu_assets.quantize.quantized import LOUD, SPIKE
from npu_assets.quantize.rotation import scale_outputs

# Room for text unlike the calibration's. It costs 16-bit activations little. The 8-bit KV cache
# gets none: on other scripts too, its finer steps are worth more than its few clipped values.
HEADROOM = 2.0
_CACHE_HEADROOM = 1.0
_SCORE_HEADROOM = 1.25
# The MLP's gated activation is a product, so its tail is long: one channel that calibration never
# woke can reach ten times the largest value seen. It and `down` get up to this much room, as far as
# the range stays within _WIDEST_CREST times the RMS, where 16 bits still give an SQNR of 47 dB.
_GATED_HEADROOM, _WIDEST_CREST = 10.0, 512
_GATED = ("gated", "down", "down_unbiased")
# An attention sink is much the same size whichever token opens the text, and each step of the range
# that it sets is lost to all the other tokens, twice a layer.
_SINK_HEADROOM, _SINK_RATIO = 1.25, 8
_STREAM = ("after_o", "after_down", "before_spikes", f"{SPIKE}down")
_SMALLEST_LIMIT = 1e-4
_WIDEST_RATIO = 64
_COARSE = ("gated", "down", "after_o", "after_down", "before_spikes")
_SPIKE_RATIO = 4


class Peaks:
    """A probe that records the largest magnitude in each channel of one sequence's activations.

    RoPE turns a pair of channels and keeps its length. Queries, keys and their products are
    measured by that length, so their limits hold at positions that calibration never reaches.
    """

    def __init__(self, turning: int = 0) -> None:
        self._turning = turning
        self.peaks: dict[str, Floats] = {}
        self.energy: dict[str, Floats] = {}
        self.tokens = 0
        """How many tokens `energy` is summed over."""
        self.sink_ratios: dict[str, list[float]] = {}
        """For each sequence, its first token's largest magnitude over that of the others."""
        self._queries: Floats

    def __call__(self, name: str, x: Floats) -> Floats:
        if name.endswith("_turned"):
            first, second, rest = np.split(np.square(x), [self._turning // 2, self._turning], -1)
            lengths = np.sqrt(np.concatenate([first + second, rest], axis=-1))
            peaks = lengths.max(axis=2)
            self.peaks[name] = np.concatenate([peaks[..., : first.shape[-1]], peaks], -1).ravel()
            if name == "q_turned":
                self._queries = lengths
            else:
                self.peaks["scores"] = (self._queries @ lengths.swapaxes(2, 3)).max()[None]
                del self._queries
        else:
            self.peaks[name] = np.maximum(x.max(axis=0), -x.min(axis=0))
        if name == "gated":
            # The first token, the attention sink, can be thousands of times the others.
            self.energy[name] = np.einsum("tc,tc->c", x[1:], x[1:])
            self.tokens = len(x) - 1
        elif name in _STREAM:
            others = float(np.abs(x[1:]).max(initial=_SMALLEST_LIMIT))
            self.sink_ratios[name] = [float(np.abs(x[0]).max()) / others]
        return x

    @classmethod
    def merge(cls, parts: Iterable["Peaks"]) -> "Peaks":
        whole = cls()
        for part in parts:
            for name, peaks in part.peaks.items():
                whole.peaks[name] = np.maximum(whole.peaks.get(name, peaks), peaks)
            for name, energy in part.energy.items():
                whole.energy[name] = whole.energy.get(name, 0) + energy
            whole.tokens += part.tokens
            for name, ratios in part.sink_ratios.items():
                whole.sink_ratios.setdefault(name, []).extend(ratios)
        return whole


def _relative(sizes: Floats, bound: float = _WIDEST_RATIO) -> Floats:
    """Sizes over their median, kept within bounds so that a dead channel does no harm."""
    typical = max(float(np.median(sizes)), 1e-12)
    relative: Floats = np.clip(sizes / typical, 1 / bound, bound)
    return relative


def _copies(loudness: Floats) -> NDArray[np.intp]:
    """Among how many channels each is shared out, so that the loudest is as quiet as can be.

    The NPU drops the low 8 bits of a product's sum. That takes up to two steps of the input, times
    the largest weight, from every output. Where one channel fills both ranges, it shifts all other
    tokens by more than their rounding does, and the twin shows none of it.
    """
    copies = np.ones(len(loudness), np.intp)
    for _ in range(SPIKE_COPIES):
        copies[np.argmax(loudness / copies)] += 1
    return copies


def separate_spikes(layer: Layer, seen: Peaks) -> bool:
    """Give the MLP's loudest channels matrices of their own, if they drown the rest.

    Trained models mark their attention sink through a few channels that reach thousands of times
    the usual size. In one 16-bit range with those, the others would keep only a few bits.
    """
    peaks = seen.peaks["gated"]
    order = np.argsort(peaks, kind="stable")
    if len(peaks) <= BLOCK or peaks.max() <= _SPIKE_RATIO * peaks[order[-BLOCK - 1]]:
        return False
    usual, spikes = np.sort(order[:-BLOCK]), np.sort(order[-BLOCK:])
    # With columns of one size, a channel is only as loud as what it adds, and none rounds to zero.
    columns = _relative(np.linalg.norm(layer.matrices["down"][:, spikes], axis=0) + 1e-20, np.inf)
    copies = _copies(peaks[spikes] * columns)
    shares = (columns / copies).astype(np.float32).repeat(copies)
    spikes, columns = spikes.repeat(copies), columns.repeat(copies)
    for name, axis in (("gate", 0), ("up", 0), ("down", 1)):
        matrix = layer.matrices[name]
        layer.matrices[SPIKE + name] = matrix.take(spikes, axis)
        layer.matrices[name] = matrix.take(usual, axis)
        if axis == 0 and name in layer.biases:
            bias = layer.biases[name]
            layer.biases[SPIKE + name], layer.biases[name] = bias[spikes], bias[usual]
    layer.matrices[f"{SPIKE}down"] /= columns
    scale_outputs(layer, f"{SPIKE}up", shares)
    for name in {"gate", "up", "gate_unbiased", "up_unbiased", "gated"} & set(seen.peaks):
        seen.peaks[name] = seen.peaks[name][usual]
    seen.energy["gated"] = seen.energy["gated"][usual]
    del seen.peaks["down"]
    seen.peaks.pop("down_unbiased", None)
    return True


def separate_loud(layer: Layer, seen: Peaks) -> bool:
    """Do the same for the norms that end a branch, whose gains can lie thousands of times apart."""
    for name in ("o", "down"):
        if (gain := layer.gains.get(name)) is not None:
            sizes = (_relative(x, np.inf) for x in (seen.peaks[f"{name}_scaled"], np.abs(gain)))
            size = np.maximum(*sizes)
            if size.max() > _WIDEST_RATIO:
                is_loud = size > np.sqrt(size.max())
                layer.gains[name], layer.gains[LOUD + name] = gain * ~is_loud, gain * is_loud
    return any(name.startswith(LOUD) for name in layer.gains)


def balance(layer: Layer, seen: Peaks, decoder: Decoder) -> None:
    """Move scale between neighbouring matrices, leaving the layer's function as it is.

    Every channel of a key then fills the cache's one 8-bit range. `seen` is updated to match.
    """

    def rescale(name: str, factors: Floats) -> None:
        scale_outputs(layer, name, factors)
        before_norm = () if name in layer.gains else (name, f"{name}_unbiased")
        for activation in (*before_norm, f"{name}_turned"):
            if activation in seen.peaks:
                seen.peaks[activation] = seen.peaks[activation] * factors

    def for_queries(factors: Floats) -> Floats:
        return np.repeat(factors.reshape(decoder.kv_heads, -1), decoder.group, axis=0).ravel()

    keys = _relative(seen.peaks["k_turned"])
    rescale("k", np.reciprocal(keys))
    rescale("q", for_queries(keys))

    values = np.sqrt(_relative(seen.peaks["v"]))
    rescale("v", np.reciprocal(values))
    layer.matrices["o"] *= for_queries(values)

    columns = np.einsum("oc,oc->c", layer.matrices["down"], layer.matrices["down"])
    gated = _relative(seen.energy["gated"] / (columns + 1e-20)) ** 0.25
    rescale("up", np.reciprocal(gated))
    layer.matrices["down"] *= gated
    seen.peaks["gated"] = seen.peaks["gated"] / gated
    seen.energy["gated"] = seen.energy["gated"] / np.square(gated)


def limit(peak: float, headroom: float = HEADROOM) -> float:
    return float(np.float32(max(peak * headroom, _SMALLEST_LIMIT)))


def _gated_headroom(seen: Peaks) -> float:
    rms = math.sqrt(float(seen.energy["gated"].mean()) / seen.tokens)
    peak = max(float(seen.peaks["gated"].max()), _SMALLEST_LIMIT)
    return float(np.clip(_WIDEST_CREST * rms / peak, HEADROOM, _GATED_HEADROOM))


def layer_limits(seen: Peaks) -> dict[str, float]:
    """The limit of every activation. `key` and `value` are the cache's."""
    largest = {name: float(peaks.max()) for name, peaks in seen.peaks.items()}
    limits = {name: limit(peak) for name, peak in largest.items()}
    gated_headroom = _gated_headroom(seen)
    limits |= {name: limit(largest[name], gated_headroom) for name in _GATED if name in largest}
    for name, ratios in seen.sink_ratios.items():
        # The median, because in some texts a later token becomes a second sink of the same size.
        if statistics.median(ratios) > _SINK_RATIO:
            limits[name] = limit(largest[name], _SINK_HEADROOM)
    limits["scores"] = limit(largest["scores"], _SCORE_HEADROOM)
    limits["key"] = limit(largest["k_turned"], _CACHE_HEADROOM)
    # Attention takes a weighted mean of values, which cannot leave their range.
    limits["value"] = limits["attended"] = limit(largest["v"], _CACHE_HEADROOM)
    return limits


def rounding_probe(limits: Mapping[str, float]) -> Probe:
    """A probe that rounds the activations whose rounding matters, as the graph does."""
    grids = {name: (limits[name], 32767) for name in _COARSE if name in limits}
    grids |= {"k_turned": (limits["key"], 127), "v": (limits["value"], 127)}

    def probe(name: str, x: Floats) -> Floats:
        if name not in grids:
            return x
        largest, steps = grids[name]
        rounded: Floats = np.clip(np.rint(x * (steps / largest)), -steps - 1, steps)
        return rounded * (largest / steps)

    return probe
