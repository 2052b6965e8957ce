"""The mixers that keep running state, in float32 and a token at a time, for `models.reference`."""

from collections.abc import Iterator

import numpy as np

from npu_assets.models.architecture import Activation
from npu_assets.models.functions import activate, rms_norm, sigmoid, softplus
from npu_assets.models.mixers import GatedDeltaSpec, Mamba2Spec, RecurrenceSpec
from npu_assets.models.tensors import Floats
from npu_assets.models.weights import Layer

Past = dict[str, Floats]
"""This is the state that a layer keeps of a sequence. It is empty at the start."""

L2_EPSILON = 1e-6
"""Gated DeltaNet adds this to the squared length of each query and key."""


def list_convolution_terms(x: Floats, layer: Layer, past: Past) -> Iterator[Floats]:
    """Yield the terms, [tokens, channels], whose sum is the layer's causal convolution of `x`."""
    kernel = layer.parameters["conv_kernel"][:, 0].T
    earlier = past.get("conv", np.zeros((len(kernel) - 1, x.shape[1]), np.float32))
    rows = np.concatenate([earlier, x])
    past["conv"] = rows[len(x) :].copy()
    for tap, weights in enumerate(kernel):
        yield rows[tap : tap + len(x)] * weights
    if "conv_bias" in layer.parameters:
        yield layer.parameters["conv_bias"]


def _convolve(x: Floats, layer: Layer, past: Past) -> Floats:
    return sum(list_convolution_terms(x, layer, past), np.zeros_like(x))


def scan(
    spec: RecurrenceSpec,
    state: Floats,
    queries: Floats,
    keys: Floats,
    values: Floats,
    log_decays: Floats,
    betas: Floats | None = None,
) -> Iterator[tuple[Floats, Floats]]:
    """Update `state`, [heads, value size, key size], in place. Each input has a row for a token.

    Each token yields what it wrote and what its query read, both as [heads, value size]. With
    `betas`, the delta rule writes that share of what its key lacks of its value.
    """
    queries, keys = (x.reshape(len(x), spec.key_heads, -1) for x in (queries, keys))
    queries, keys = (x.repeat(spec.heads // spec.key_heads, axis=1) for x in (queries, keys))
    values = values.reshape(len(values), spec.heads, -1)
    for token, decays in enumerate(np.exp(log_decays)):
        state *= decays[:, None, None]
        written = values[token]
        if betas is not None:
            written = betas[token][:, None] * (written - np.matvec(state, keys[token]))
        state += written[:, :, None] * keys[token][:, None, :]
        yield written, np.matvec(state, queries[token])


def _recur(spec: RecurrenceSpec, past: Past, *inputs: Floats) -> Floats:
    state = past.setdefault("recurrent", np.zeros(spec.list_states()["recurrent"][1:], np.float32))
    return np.stack([read for _, read in scan(spec, state, *inputs)])


def _compute_steps(layer: Layer, projected: dict[str, Floats]) -> tuple[Floats, Floats]:
    """Return each head's step size, and the logarithm of its decay."""
    dt = softplus(projected["dt"] + layer.parameters["dt_bias"])
    return dt, -np.exp(layer.parameters["log_rate"]) * dt


def normalize_length(x: Floats, size: int) -> Floats:
    """Divide each run of `size` channels by its Euclidean length."""
    heads = x.reshape(len(x), -1, size)
    normed: Floats = heads / np.sqrt(np.square(heads).sum(axis=-1, keepdims=True) + L2_EPSILON)
    return normed.reshape(x.shape)


def mix_short_conv(layer: Layer, projected: dict[str, Floats], past: Past) -> Floats:
    """Return the input of LFM2's output projection."""
    return projected["out_gate"] * _convolve(projected["in_gate"] * projected["x"], layer, past)


def mix_gated_delta(
    spec: GatedDeltaSpec,
    layer: Layer,
    projected: dict[str, Floats],
    past: Past,
    activation: Activation,
    epsilon: float,
) -> Floats:
    """Return the input of Gated DeltaNet's output projection."""
    mixed = activate(_convolve(projected["conv_input"], layer, past), activation)
    queries, keys, values = np.split(mixed, [spec.key_channels, 2 * spec.key_channels], axis=1)
    queries = normalize_length(queries, spec.key_size) * spec.key_size**-0.5
    keys = normalize_length(keys, spec.key_size)
    _, log_decays = _compute_steps(layer, projected)
    heads = _recur(spec, past, queries, keys, values, log_decays, sigmoid(projected["beta"]))
    normed = rms_norm(heads, epsilon) * layer.parameters["out_norm"]
    return normed.reshape(len(mixed), -1) * activate(projected["out_gate"], "silu")


def mix_mamba2(
    spec: Mamba2Spec,
    layer: Layer,
    projected: dict[str, Floats],
    past: Past,
    activation: Activation,
    epsilon: float,
) -> Floats:
    """Return the input of Mamba2's output projection."""
    mixed = activate(_convolve(projected["conv_input"], layer, past), activation)
    values, keys, queries = np.split(mixed, [spec.value_channels, -spec.key_channels], axis=1)
    values = values.reshape(len(mixed), spec.heads, -1)
    dt, log_decays = _compute_steps(layer, projected)
    heads = _recur(spec, past, queries, keys, values * dt[:, :, None], log_decays)
    heads += values * layer.parameters["skip"][:, None]
    gated = heads.reshape(len(mixed), -1) * activate(projected["out_gate"], "silu")
    normed = rms_norm(gated.reshape(len(mixed), spec.key_heads, -1), epsilon)
    return normed.reshape(len(mixed), -1) * layer.parameters["out_norm"]
