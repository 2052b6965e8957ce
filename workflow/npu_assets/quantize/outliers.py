"""Giving outlier channels weights, and so activation ranges, of their own."""

import numpy as np
from numpy.typing import NDArray

from npu_assets.models.blocks.ops import OUTLIER_MLP, OUTLIER_NORM
from npu_assets.models.tensors import Floats
from npu_assets.models.weights import Layer
from npu_assets.quantize.bit_allocation import OUTLIER_CHANNELS, OUTLIER_COPIES
from npu_assets.quantize.observer import Observer, relative_to_median
from npu_assets.quantize.rotation import scale_outputs

# An outlier is this many times the largest channel that would stay behind.
_MLP_OUTLIER_RATIO = 4
# An outlier is this many times the median channel.
_NORM_OUTLIER_RATIO = 64
# With the usual copies, the NPU's dropped bits in this one layer double Granite 4's whole KL.
_SINK_COPIES = 64


def _count_copies(magnitudes: Floats, extra: int) -> NDArray[np.intp]:
    """Return among how many copies to share each channel, so that the largest is smallest.

    The NPU drops the low 8 bits of a product's sum. That takes up to two steps of the input, times
    the largest weight, from every output. Where one channel fills both ranges, it shifts all other
    tokens by more than their rounding does, and the twin shows none of it.
    """
    copies = np.ones(len(magnitudes), np.intp)
    for _ in range(extra):
        copies[np.argmax(magnitudes / copies)] += 1
    return copies


def _move_channels(layer: Layer, kept: NDArray[np.intp], outliers: NDArray[np.intp]) -> None:
    for name, axis in (("gate", 0), ("up", 0), ("down", 1)):
        matrix = layer.matrices[name]
        layer.matrices[OUTLIER_MLP + name] = matrix.take(outliers, axis)
        layer.matrices[name] = matrix.take(kept, axis)
    for name in {"gate", "up"} & layer.biases.keys():
        layer.biases[OUTLIER_MLP + name] = layer.biases[name][outliers]
        layer.biases[name] = layer.biases[name][kept]


def _forget_channels(observed: Observer, kept: NDArray[np.intp]) -> None:
    """The peaks of `down` go altogether, since every one of its channels held the outliers."""
    for name in {"gate", "up", "gate_unbiased", "up_unbiased", "gated"} & observed.peaks.keys():
        observed.peaks[name] = observed.peaks[name][kept]
    observed.energy["gated"] = observed.energy["gated"][kept]
    del observed.peaks["down"]
    observed.peaks.pop("down_unbiased", None)


def separate_mlp_outliers(layer: Layer, observed: Observer, *, makes_sink: bool) -> bool:
    """Give the MLP's largest channels matrices of their own, and tell whether it needed that.

    Trained models mark their attention sink through a few channels that reach thousands of times
    the usual size. In one 16-bit range with those, the others would keep only a few bits.
    `makes_sink` says that this layer's sink is large enough to be compressed.
    """
    peaks = observed.peaks["gated"]
    order = np.argsort(peaks, kind="stable")
    kept, outliers = np.sort(order[:-OUTLIER_CHANNELS]), np.sort(order[-OUTLIER_CHANNELS:])
    if not len(kept) or peaks.max() <= _MLP_OUTLIER_RATIO * peaks[kept].max():
        return False
    # With columns of one size, a channel is only as large as what it adds, and none rounds to zero.
    column_norms = np.linalg.norm(layer.matrices["down"][:, outliers], axis=0) + 1e-20
    column_sizes = relative_to_median(column_norms, np.inf)
    extra = _SINK_COPIES if makes_sink else OUTLIER_COPIES
    copies = _count_copies(peaks[outliers] * column_sizes, extra)
    _move_channels(layer, kept, outliers.repeat(copies))
    layer.matrices[f"{OUTLIER_MLP}down"] /= column_sizes.repeat(copies)
    shares = (column_sizes / copies).astype(np.float32)
    scale_outputs(layer, f"{OUTLIER_MLP}up", shares.repeat(copies))
    _forget_channels(observed, kept)
    return True


def separate_norm_outliers(layer: Layer, observed: Observer) -> bool:
    """Split the weight of each norm that ends a block, and tell whether any needed that.

    Such weights, as Gemma has them, can lie thousands of times apart.
    """
    has_outliers = False
    for name in ("o", "down"):
        weight = layer.norm_weights.get(name)
        if weight is None:
            continue
        sizes = np.maximum(
            relative_to_median(observed.peaks[f"{name}_scaled"], np.inf),
            relative_to_median(np.abs(weight), np.inf),
        )
        if sizes.max() > _NORM_OUTLIER_RATIO:
            is_outlier = sizes > np.sqrt(sizes.max())
            layer.norm_weights[name] = weight * ~is_outlier
            layer.norm_weights[OUTLIER_NORM + name] = weight * is_outlier
            has_outliers = True
    return has_outliers
