"""Token states become one embedding, through the modules of sentence-transformers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]

DENSE_WEIGHTS = "dense.npz"
POOLINGS: dict[str, Callable[[Floats], Floats]] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.max(axis=0),
    "mean": lambda states: states.mean(axis=0),
    "mean_sqrt_len_tokens": lambda states: states.sum(axis=0) / len(states) ** 0.5,
    "weightedmean": lambda states: np.average(states, 0, np.arange(1, len(states) + 1)),
    "lasttoken": lambda states: states[-1],
}
ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
}


def pool(
    states: Floats, modules: Sequence[Mapping[str, Any]], weights: Mapping[str, Floats]
) -> Floats:
    """Apply `modules` of task.json to the states of a text's own tokens, without its padding."""
    values = states
    for number, module in enumerate(modules):
        if module["type"] == "Pooling":
            values = np.concatenate([POOLINGS[mode](values) for mode in module["modes"]])
        elif module["type"] == "Dense":
            values = weights[f"{number}.weight"] @ values + weights[f"{number}.bias"]
            values = ACTIVATIONS[module["activation"]](values)
        elif module["type"] == "Truncate":
            values = values[: module["dimensions"]]
        else:
            values = values / max(float(np.linalg.norm(values)), 1e-12)
    return values
