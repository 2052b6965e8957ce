"""How far one model's logits are from another's."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def log_softmax(logits: ArrayLike) -> NDArray[np.float32]:
    shifted = np.asarray(logits, np.float32) - np.max(logits, axis=-1, keepdims=True)
    total = np.exp(shifted).sum(axis=-1, keepdims=True, dtype=np.float64)
    result: NDArray[np.float32] = shifted - np.log(total).astype(np.float32)
    return result


def kl_divergence(reference: ArrayLike, other: ArrayLike) -> NDArray[np.float64]:
    """For each row of logits, KL(reference || other) in nats."""
    p, q = log_softmax(reference), log_softmax(other)
    return np.asarray((np.exp(p) * (p - q)).sum(axis=-1, dtype=np.float64))


def surprise(logits: ArrayLike, tokens: ArrayLike) -> NDArray[np.float32]:
    """For each row of logits, the negative log likelihood of its token."""
    return -np.take_along_axis(log_softmax(logits), np.asarray(tokens)[:, None], axis=1)[:, 0]
