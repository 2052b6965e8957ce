"""The rotated layer as the NPU graph computes it, in stages, with a probe on each activation."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from npu_assets.models.architecture import Decoder, LayerSpec
from npu_assets.models.reference import (
    activate,
    hide,
    join_heads,
    rms_norm,
    softmax,
    split_heads,
    turn,
)
from npu_assets.models.tensors import Floats
from npu_assets.models.weights import Layer
from npu_assets.quantize.quantized import LOUD, SPIKE
from npu_assets.quantize.rotation import factors, rotate

# Takes an activation's name and values, and returns the values to go on with.
Probe = Callable[[str, Floats], Floats]


def _unchanged(name: str, x: Floats) -> Floats:
    return x


@dataclass
class Forward:
    """Every method takes one sequence, [tokens, channels]."""

    decoder: Decoder
    spec: LayerSpec
    layer: Layer
    cos: Floats
    sin: Floats
    probe: Probe = field(default=_unchanged)

    def project(self, name: str, x: Floats) -> Floats:
        y = x @ self.layer.matrices[name].T
        if name in self.layer.biases:
            y = self.probe(f"{name}_unbiased", y) + self.layer.biases[name]
        return self.probe(name, y)

    def norm(self, name: str, hidden: Floats) -> Floats:
        return self.probe(name, rms_norm(hidden, self.decoder.epsilon))

    def _turned(self, name: str, x: Floats) -> Floats:
        y = self.project(name, x)
        if name in self.layer.gains:
            normed = rms_norm(y.reshape(len(y), -1, self.decoder.head_size), self.decoder.epsilon)
            y = normed.reshape(y.shape) * self.layer.gains[name]
        heads = split_heads(y, self.decoder)
        return self.probe(f"{name}_turned", turn(heads, self.cos[: len(x)], self.sin[: len(x)]))

    def attend(self, hidden: Floats) -> Floats:
        """The input of the `o` projection."""
        x = self.norm("attention_norm", hidden)
        queries, keys = self._turned("q", x), self._turned("k", x)
        values = split_heads(self.project("v", x), self.decoder)
        weights = softmax(hide(queries @ keys.swapaxes(2, 3), self.spec.window))
        return self.probe("attended", join_heads(weights @ values))

    def expand(self, middle: Floats, branch: str = "") -> Floats:
        """The input of the `down` projection."""
        x = self.norm("mlp_norm", middle)
        gate = activate(self.project(f"{branch}gate", x), self.spec.activation)
        return self.probe(f"{branch}gated", gate * self.project(f"{branch}up", x))

    def spikes(self, middle: Floats) -> Floats:
        return self.project(f"{SPIKE}down", self.expand(middle, SPIKE))

    def add(self, name: str, hidden: Floats, x: Floats) -> Floats:
        """Add the `o` or `down` projection of `x` to the residual stream."""
        if name in self.layer.gains:
            return self._add_normed(name, hidden, self.project(name, x))
        total = hidden + self.project(name, x)
        if f"{SPIKE}{name}" in self.layer.matrices:
            total = self.probe("before_spikes", total) + self.spikes(hidden)
        return self.probe(f"after_{name}", total)

    def _add_normed(self, name: str, hidden: Floats, y: Floats) -> Floats:
        """The loud channels, if any are set apart, are scaled and rotated by themselves."""
        if f"{SPIKE}{name}" in self.layer.matrices:
            y = self.probe(f"{name}_whole", y + self.spikes(hidden))
        normed, (signs, _, inner) = self.norm(f"{name}_norm", y), factors(y.shape[1])
        for branch in (branch for branch in (name, LOUD + name) if branch in self.layer.gains):
            scaled = self.probe(f"{branch}_scaled", normed * self.layer.gains[branch])
            self.probe(f"{branch}_mixed", (scaled * signs).reshape(-1, len(inner)) @ inner)
            rotated = self.probe(f"{branch}_rotated", rotate(scaled))
            hidden = self.probe(f"with_{branch}", hidden + rotated)
        return self.probe(f"after_{name}", hidden)

    def run(self, hidden: Floats) -> Floats:
        middle = self.add("o", hidden, self.attend(hidden))
        return self.add("down", middle, self.expand(middle))


def relative_error(exact: Floats, noisy: Floats) -> float:
    """Noise power over signal power, averaged by token so that no outlier token decides it."""
    power = np.square(exact).sum(axis=1) + 1e-20
    return float(np.mean(np.square(noisy - exact).sum(axis=1) / power))
