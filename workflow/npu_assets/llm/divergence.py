"""How far one model's logits are from another's."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def log_softmax(logits: ArrayLike) -> NDArray[np.float32]:
    """Return the log probabilities of each row of logits. The sum is taken in float64."""
    shifted = np.asarray(logits, np.float32) - np.max(logits, axis=-1, keepdims=True)
    total = np.exp(shifted).sum(axis=-1, keepdims=True, dtype=np.float64)
    result: NDArray[np.float32] = shifted - np.log(total).astype(np.float32)
    return result


def kl_divergence(reference: ArrayLike, other: ArrayLike) -> NDArray[np.float64]:
    """Return the KL divergence of `other` from `reference` in nats, for each row of logits."""
    p, q = log_softmax(reference), log_softmax(other)
    return np.asarray((np.exp(p) * (p - q)).sum(axis=-1, dtype=np.float64))


def negative_log_likelihood(logits: ArrayLike, tokens: ArrayLike) -> NDArray[np.float32]:
    """Return the negative log likelihood of each token under its row of logits."""
    return -np.take_along_axis(log_softmax(logits), np.asarray(tokens)[:, None], axis=1)[:, 0]
