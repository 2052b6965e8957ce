"""The norms and activation functions of a decoder, in float32."""

import math

import numpy as np

from npu_assets.models.architecture import Activation
from npu_assets.models.tensors import Floats

_GELU = 2 * math.sqrt(2 / math.pi)


def rms_norm(x: Floats, epsilon: float) -> Floats:
    """Divide by the RMS over the last axis."""
    normed: Floats = x / np.sqrt(np.mean(np.square(x), axis=-1, keepdims=True) + epsilon)
    return normed


def sigmoid(x: Floats) -> Floats:
    """Compute the logistic function without overflow."""
    result: Floats = 1 / (1 + np.exp(np.clip(-x, -np.inf, 80)))
    return result


def activate(x: Floats, kind: Activation) -> Floats:
    """Apply SiLU or the tanh form of GELU.

    Both are x times a sigmoid, since (1 + tanh(u)) / 2 is the sigmoid of 2u.
    """
    result: Floats = x * sigmoid(x if kind == "silu" else _GELU * x * (1 + 0.044715 * x * x))
    return result


def softmax(x: Floats) -> Floats:
    """Compute the softmax over the last axis."""
    weights: Floats = np.exp(x - x.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


def softplus(x: Floats) -> Floats:
    """Compute log(1 + exp(x)) without overflow."""
    result: Floats = np.logaddexp(x, np.float32(0))
    return result
