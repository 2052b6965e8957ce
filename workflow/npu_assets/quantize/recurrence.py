"""A recurrence in NumPy, with the magnitudes for which its graph needs ranges."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from npu_assets.models.functions import softplus
from npu_assets.models.mixers import RecurrenceSpec
from npu_assets.models.reference_mixers import scan
from npu_assets.models.tensors import Floats

SCALED_BY_HEAD = ("recurrent", "update", "readout", "write_strength")
"""The graph holds these activations multiplied by the parameter `state_scale`."""


def _measure_peaks(x: Floats) -> Floats:
    rows = x.reshape(len(x), -1)
    peaks: Floats = np.maximum(rows.max(axis=1), -rows.min(axis=1))
    return peaks


@dataclass
class Recurrence:
    """This holds one sequence's inputs to `Ops.recur`, and the layer's parameters."""

    spec: RecurrenceSpec
    parameters: Mapping[str, Floats]
    queries: Floats
    keys: Floats
    values: Floats
    dt: Floats
    betas: Floats | None

    def __post_init__(self) -> None:
        self._steps = softplus(self.dt)
        self._values = self.values.reshape(len(self.values), self.spec.heads, -1)
        if self.betas is None:
            self._values = self._values * self._steps[:, :, None]

    def _scan(self, state: Floats) -> Iterator[tuple[Floats, Floats]]:
        log_decays = -np.exp(self.parameters["log_rate"]) * self._steps
        return scan(self.spec, state, self.queries, self.keys, self._values, log_decays, self.betas)

    def _advance(self, state: Floats) -> Floats:
        after = state.copy()
        deque(self._scan(after), maxlen=0)
        return after

    def _predict_state(self, earlier_tokens: int) -> Floats:
        """Return the state after repeats of the sequence, which is extrapolated from two of them.

        Each repeat adds a fixed share of what the one before it added. For Mamba2 that is exact.
        """
        empty = np.zeros(self.spec.list_states()["recurrent"][1:], np.float32)
        if earlier_tokens <= 0:
            return empty
        first = self._advance(empty)
        added = self._advance(first) - first
        shares = np.minimum(_measure_peaks(added) / (_measure_peaks(first) + 1e-20), 1)
        later_repeats = np.arange(math.ceil(earlier_tokens / len(self.values)) - 1)
        growth = (shares[:, None] ** later_repeats).sum(axis=1, dtype=np.float32)
        predicted: Floats = first + added * growth[:, None, None]
        return predicted

    def _measure_affinities(self) -> Floats:
        queries, keys = (
            x.reshape(len(x), self.spec.key_heads, -1).swapaxes(0, 1)
            for x in (self.queries, self.keys)
        )
        return _measure_peaks(queries @ keys.swapaxes(1, 2))[None]

    def run(self, earlier_tokens: int) -> tuple[Floats, dict[str, Floats]]:
        """Return the heads' outputs, and each inner activation's peaks with a column for a head."""
        state, outputs, rows = self._predict_state(earlier_tokens), [], []
        for value, (written, read) in zip(self._values, self._scan(state), strict=True):
            outputs.append(read)
            rows.append([_measure_peaks(x) for x in (state, value, written, read)])
        states, values, updates, readouts = np.array(rows).swapaxes(0, 1)
        peaks = {"recurrent": states, "readout": readouts}
        if self.betas is None:
            peaks |= {"update": updates, "write_strength": self._steps}
        else:  # one range holds a value, what its key recalls, and their difference
            peaks["update"] = np.maximum.reduce([values, updates, readouts])
        scaled = {name: x * self.parameters["state_scale"] for name, x in peaks.items()}
        heads = np.stack(outputs).reshape(len(outputs), -1)
        if self.betas is None:  # the delta rule's queries and keys have a length of 1
            scaled["affinity"] = self._measure_affinities()
        return heads, scaled
