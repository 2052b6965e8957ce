"""This measures how much more the float model itself reacts to noise on one text than on another.

In a long repeat, later tokens can stand on the edge of becoming attention sinks. A small error then
tips them either way, and the logits have nothing more to do with the float model's.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from npu_assets.llm.divergence import kl_divergence
from npu_assets.models.functions import rms_norm
from npu_assets.models.reference import compute_float_logits
from npu_assets.models.tensors import Floats

_NOISE = 0.005  # after each layer, in times the median token of the ordinary text
_DRAWS = 4


def _add_noise(index: int, states: list[Floats]) -> list[Floats]:
    """Each draw has two streams, the ordinary text's first. The noise is a shuffle of a token.

    So like tokens get like errors, as they do from rounded weights.
    """
    size = _NOISE * np.median(np.sqrt(np.square(states[0]).mean(axis=1)))
    noisy = []
    for number, hidden in enumerate(states):
        random = np.random.default_rng([number // 2, index])
        channels = hidden.shape[1]
        shuffled = rms_norm(hidden, 1e-12)[:, random.permutation(channels)]
        noisy.append(
            hidden + shuffled * random.choice(np.array([-size, size], np.float32), channels)
        )
    return noisy


def measure_amplification(
    checkpoint: Path,
    ordinary: tuple[Sequence[int], Floats],
    other: tuple[Sequence[int], Floats],
    context_length: int,
    threads: int,
) -> NDArray[np.float64]:
    """Return the KL that noise causes at each position of `other`, over its mean on `ordinary`.

    Each is a text's tokens with the float model's logits for them.
    """
    sequences, exact = zip(*[ordinary, other] * _DRAWS, strict=True)
    rows = [range(len(tokens)) for tokens in sequences]
    noisy = compute_float_logits(
        checkpoint, sequences, rows, context_length, threads, after_layer=_add_noise
    )
    kl = [kl_divergence(*pair) for pair in zip(exact, noisy, strict=True)]
    return np.asarray(np.mean(kl[1::2], axis=0) / max(np.mean(kl[::2]), 1e-12))
