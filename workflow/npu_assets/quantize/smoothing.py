"""Moving scale between neighbouring matrices, as SmoothQuant does, to even out their channels."""

import numpy as np

from npu_assets.models.architecture import Decoder
from npu_assets.models.tensors import Floats
from npu_assets.models.weights import Layer
from npu_assets.quantize.observer import Observer, relative_to_median
from npu_assets.quantize.recurrence import SCALED_BY_HEAD
from npu_assets.quantize.rotation import scale_outputs

_LARGEST_RATIO = 64


def _rescale(layer: Layer, observed: Observer, name: str, factors: Floats) -> None:
    scale_outputs(layer, name, factors)
    changed = [f"{name}_rope"]
    if name not in layer.norm_weights:  # or else the factors went into the norm that follows
        changed += (name, f"{name}_unbiased")
    for activation in observed.peaks.keys() & changed:
        observed.peaks[activation] = observed.peaks[activation] * factors


def _repeat_for_query_heads(factors: Floats, decoder: Decoder) -> Floats:
    by_kv_head = factors.reshape(decoder.kv_heads, -1)
    return np.repeat(by_kv_head, decoder.heads_per_kv_head, axis=0).ravel()


def _smooth_attention(layer: Layer, observed: Observer, decoder: Decoder) -> None:
    keys = relative_to_median(observed.peaks["k_rope"], _LARGEST_RATIO)
    _rescale(layer, observed, "k", np.reciprocal(keys))
    _rescale(layer, observed, "q", _repeat_for_query_heads(keys, decoder))

    values = np.sqrt(relative_to_median(observed.peaks["v"], _LARGEST_RATIO))
    _rescale(layer, observed, "v", np.reciprocal(values))
    layer.matrices["o"] *= _repeat_for_query_heads(values, decoder)
    if "gated_heads" in observed.peaks:
        observed.peaks["gated_heads"] /= _repeat_for_query_heads(values, decoder)


def _smooth_recurrence(layer: Layer, observed: Observer) -> None:
    """The scales are powers of two, which a 16-bit constant holds exactly, as it does 1 / scale."""
    sizes = relative_to_median(observed.peaks["recurrent"], _LARGEST_RATIO)
    layer.parameters["state_scale"] = np.exp2(-np.rint(np.log2(sizes)))
    for name in observed.peaks.keys() & SCALED_BY_HEAD:
        observed.peaks[name] = observed.peaks[name] * layer.parameters["state_scale"]


def smooth_layer(layer: Layer, observed: Observer, decoder: Decoder) -> None:
    """Even out the mixer's state and the gated activation, and leave the layer's function as it is.

    Every channel of a key then fills the KV cache's one 8-bit range, and every head of a recurrent
    state its 16-bit one. `observed` is kept in step.
    """
    if "k_rope" in observed.peaks:
        _smooth_attention(layer, observed, decoder)
    if "recurrent" in observed.peaks:
        _smooth_recurrence(layer, observed)

    column_energy = np.einsum("oc,oc->c", layer.matrices["down"], layer.matrices["down"])
    energy_ratios = observed.energy["gated"] / (column_energy + 1e-20)
    gated = relative_to_median(energy_ratios, _LARGEST_RATIO) ** 0.25
    _rescale(layer, observed, "up", np.reciprocal(gated))
    layer.matrices["down"] *= gated
    observed.peaks["gated"] = observed.peaks["gated"] / gated
    observed.energy["gated"] = observed.energy["gated"] / np.square(gated)
