"""Rewriting a model, without changing its function, so that outliers spread over all channels."""

import hashlib
from functools import cache

import numpy as np

from npu_assets.models.architecture import Decoder, LayerSpec
from npu_assets.models.tensors import Floats
from npu_assets.models.weights import Layer
from npu_assets.quantize.arithmetic import copy_transposed

_READERS = {"attention": ("q", "k", "v"), "mlp": ("gate", "up")}
_LARGEST_FACTOR = 64


def _make_flat_matrix(size: int) -> Floats:
    """An orthogonal matrix with no large entry: Hadamard for a power of two, else Hartley."""
    index = np.arange(size)
    if size & (size - 1) == 0:
        matrix = (-1.0) ** np.bitwise_count(index[:, None] & index)
    else:
        phases = np.exp(2j * np.pi * (np.outer(index, index) % size) / size)
        matrix = phases.real + phases.imag
    return np.asarray(matrix / np.sqrt(size), np.float32)


@cache
def make_rotation_factors(size: int) -> tuple[Floats, Floats, Floats]:
    """Return the signs, and the symmetric matrices that mix across and within runs of channels."""
    inner = min(size & -size, _LARGEST_FACTOR)
    coins = np.frombuffer(hashlib.shake_128(b"signs").digest(size), np.uint8) & 1
    return (
        1 - 2 * coins.astype(np.float32),
        _make_flat_matrix(size // inner),
        _make_flat_matrix(inner),
    )


def rotate(x: Floats, size: int | None = None) -> Floats:
    """Multiply each run of `size` values in the last axis by one fixed orthogonal matrix.

    The matrix is random signs and a Kronecker product, so it is never written out.
    """
    signs, outer, inner = make_rotation_factors(size or x.shape[-1])
    mixed = (x.reshape(-1, len(signs)) * signs).reshape(-1, len(inner)) @ inner
    if len(outer) > 1:
        mixed = outer @ mixed.reshape(-1, len(outer), len(inner))
    return mixed.reshape(x.shape)


def unrotate(x: Floats) -> Floats:
    """Undo `rotate` on the whole last axis."""
    signs, outer, inner = make_rotation_factors(x.shape[-1])
    mixed = outer @ x.reshape(-1, len(outer), len(inner)) @ inner
    restored: Floats = mixed.reshape(x.shape) * signs
    return restored


def _rotate_outputs(layer: Layer, name: str, size: int | None = None) -> None:
    layer.matrices[name] = copy_transposed(rotate(copy_transposed(layer.matrices[name]), size))
    if name in layer.biases:
        layer.biases[name] = rotate(layer.biases[name], size)


def scale_outputs(layer: Layer, name: str, by: Floats) -> None:
    """Multiply each output channel of a projection, after its norm if it has one."""
    if name in layer.norm_weights:
        layer.norm_weights[name] = layer.norm_weights[name] * by
        return
    layer.matrices[name] *= by[:, None]
    if name in layer.biases:
        layer.biases[name] *= by


def rotate_layer(layer: Layer, decoder: Decoder, spec: LayerSpec) -> Layer:
    """Rotate the residual stream and each value head, in place.

    Norm weights and multipliers are folded into the matrices. A QK norm keeps its weight, with a
    value for every channel of every head. A norm that ends a block keeps its weight too, and the
    block's output is rotated after it, as it runs.
    """
    for norm, names in _READERS.items():
        norm_weight = layer.norm_weights.pop(norm)
        for name in names:
            layer.matrices[name] = rotate(layer.matrices[name] * norm_weight)
    _rotate_outputs(layer, "v", decoder.head_size)
    layer.matrices["o"] = rotate(layer.matrices["o"], decoder.head_size)
    for name in ("o", "down"):
        scale_outputs(layer, name, np.full(decoder.hidden_size, spec.branch_scale, np.float32))
        if name not in layer.norm_weights:
            _rotate_outputs(layer, name)
    for name in {"q", "k"} & layer.norm_weights.keys():
        layer.norm_weights[name] = np.tile(
            layer.norm_weights[name], decoder.shapes[name][0] // decoder.head_size
        )
    scale_outputs(layer, "q", np.full(decoder.shapes["q"][0], spec.score_scale, np.float32))
    return layer
