"""Moving scale between neighbouring matrices, as SmoothQuant does, to even out their channels."""

import numpy as np

from npu_assets.models.architecture import Decoder
from npu_assets.models.tensors import Floats
from npu_assets.models.weights import Layer
from npu_assets.quantize.observer import Observer, relative_to_median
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


def smooth_layer(layer: Layer, observed: Observer, decoder: Decoder) -> None:
    """Even out the keys, values and gated activation, and leave the layer's function as it is.

    Every channel of a key then fills the KV cache's one 8-bit range. `observed` is kept in step.
    """
    keys = relative_to_median(observed.peaks["k_rope"], _LARGEST_RATIO)
    _rescale(layer, observed, "k", np.reciprocal(keys))
    _rescale(layer, observed, "q", _repeat_for_query_heads(keys, decoder))

    values = np.sqrt(relative_to_median(observed.peaks["v"], _LARGEST_RATIO))
    _rescale(layer, observed, "v", np.reciprocal(values))
    layer.matrices["o"] *= _repeat_for_query_heads(values, decoder)

    column_energy = np.einsum("oc,oc->c", layer.matrices["down"], layer.matrices["down"])
    energy_ratios = observed.energy["gated"] / (column_energy + 1e-20)
    gated = relative_to_median(energy_ratios, _LARGEST_RATIO) ** 0.25
    _rescale(layer, observed, "up", np.reciprocal(gated))
    layer.matrices["down"] *= gated
    observed.peaks["gated"] = observed.peaks["gated"] / gated
    observed.energy["gated"] = observed.energy["gated"] / np.square(gated)
