"""Rewriting a model, without changing its function, so that outliers spread over all channels."""

import hashlib
from functools import cache

import numpy as np

from npu_assets.models.architecture import Decoder, LayerSpec
from npu_assets.models.mixers import AttentionSpec, RecurrenceSpec
from npu_assets.models.tensors import FINAL_NORM, HEAD, Floats
from npu_assets.models.weights import Layer, Weights
from npu_assets.quantize.arithmetic import copy_transposed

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


def read_rotated_head(weights: Weights, rows: slice) -> Floats:
    """Return rows of the head for the rotated stream, with the final norm's weight folded in."""
    norm_weight = weights.read_norm_weight(FINAL_NORM) * weights.decoder.logit_scale
    return rotate(weights.read(HEAD, rows) * norm_weight)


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


def _rotate_values(layer: Layer, attention: AttentionSpec) -> None:
    if not attention.has_output_gate:  # a gate works channel by channel, so it fixes the basis
        _rotate_outputs(layer, "v", attention.head_size)
        layer.matrices["o"] = rotate(layer.matrices["o"], attention.head_size)


def _fold_into_queries_and_keys(layer: Layer, spec: LayerSpec, head_size: int) -> None:
    for name in {"q", "k"} & layer.norm_weights.keys():
        heads = spec.shapes[name][0] // head_size
        layer.norm_weights[name] = np.tile(layer.norm_weights[name], heads)
    scale_outputs(layer, "q", np.full(spec.shapes["q"][0], spec.score_scale, np.float32))


def _fold_into_recurrence(layer: Layer, recurrence: RecurrenceSpec) -> None:
    parameters = layer.parameters
    layer.biases["dt"] = layer.biases.get("dt", 0) + parameters.pop("dt_bias")
    out_norm = np.resize(parameters.pop("out_norm"), recurrence.value_channels)
    layer.matrices["out"] = layer.matrices["out"] * out_norm
    if "skip" in parameters:
        parameters["skip"] = parameters["skip"].repeat(recurrence.value_size)
    parameters["state_scale"] = np.ones(recurrence.heads, np.float32)


def rotate_layer(layer: Layer, decoder: Decoder, spec: LayerSpec) -> Layer:
    """Rotate the residual stream and each value head, in place.

    Norm weights and multipliers are folded into the matrices. A QK norm keeps its weight, with a
    value for every channel of every head. A norm that ends a block keeps its weight too, and the
    block's output is rotated after it, as it runs.
    """
    mixer = spec.mixer
    readers = [name for name in mixer.list_matrices(decoder.hidden_size) if name != mixer.writer]
    for norm, names in (("attention", readers), ("mlp", ["gate", "up"])):
        norm_weight = layer.norm_weights.pop(norm)
        for name in names:
            layer.matrices[name] = rotate(layer.matrices[name] * norm_weight)
    if isinstance(mixer, AttentionSpec):
        _rotate_values(layer, mixer)
        _fold_into_queries_and_keys(layer, spec, mixer.head_size)
    elif isinstance(mixer, RecurrenceSpec):
        _fold_into_recurrence(layer, mixer)
    for name in (mixer.writer, "down"):
        scale_outputs(layer, name, np.full(decoder.hidden_size, spec.branch_scale, np.float32))
        if name not in layer.norm_weights:
            _rotate_outputs(layer, name)
    return layer
