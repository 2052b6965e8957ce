"""The back end that computes a layer's blocks in NumPy, and shows each activation to a probe."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from npu_assets.models import functions, reference, reference_mixers
from npu_assets.models.architecture import Activation, Decoder, LayerSpec
from npu_assets.models.mixers import RecurrenceSpec
from npu_assets.models.tensors import Floats
from npu_assets.models.weights import Layer
from npu_assets.qnn.tensor_names import StateKind
from npu_assets.quantize.frames.frame import FRAMED, read_frame
from npu_assets.quantize.recurrence import Recurrence
from npu_assets.quantize.rotation import make_rotation_factors, rotate

Probe = Callable[[str, Floats], Floats]
"""A probe takes an activation's name and values, and returns the values to go on with."""


def _pass_through(name: str, values: Floats) -> Floats:
    return values


@dataclass
class NumpyOps:
    """These `Ops` compute on one whole sequence, [tokens, channels], in float32."""

    decoder: Decoder
    spec: LayerSpec
    layer: Layer
    cos: Floats
    sin: Floats
    probe: Probe = field(default=_pass_through)
    groups: dict[str, int] = field(default_factory=dict)
    """The probe also sees what the frames of these matrices make of their inputs."""
    earlier_tokens: int = 0
    """A recurrence starts as if repeats of the sequence had filled this many positions."""

    def has_matrix(self, name: str) -> bool:
        """Tell whether the layer has a matrix of this name."""
        return name in self.layer.matrices

    def has_norm_weight(self, name: str) -> bool:
        """Tell whether a norm follows the projection of this name."""
        return name in self.layer.norm_weights

    def linear(self, name: str, x: Floats) -> Floats:
        """Multiply by a matrix. The product before any bias is an activation of its own."""
        if group := self.groups.get(name):
            self.probe(name + FRAMED, read_frame(group).apply(x))
        y = x @ self.layer.matrices[name].T
        if name in self.layer.biases:
            y = self.probe(f"{name}_unbiased", y) + self.layer.biases[name]
        return self.probe(name, y)

    def add(self, name: str, left: Floats, right: Floats) -> Floats:
        """Add two activations."""
        return self.probe(name, left + right)

    def multiply(self, name: str, left: Floats, right: Floats) -> Floats:
        """Multiply two activations, element by element."""
        return self.probe(name, left * right)

    def activate(self, x: Floats, activation: Activation) -> Floats:
        """Apply an activation function."""
        return functions.activate(x, activation)

    def sigmoid(self, x: Floats) -> Floats:
        """Apply the logistic function."""
        return functions.sigmoid(x)

    def scale(self, name: str, x: Floats, parameter: str) -> Floats:
        """Multiply each channel by its own value of a parameter."""
        return self.probe(name, x * self.layer.parameters[parameter])

    def rms_norm(self, name: str, x: Floats) -> Floats:
        """Divide each token by its RMS."""
        return self.probe(name, functions.rms_norm(x, self.decoder.epsilon))

    def normalize_groups(self, name: str, x: Floats, size: int, epsilon: float) -> Floats:
        """Divide each run of `size` channels by its RMS."""
        return self.probe(name, functions.rms_norm(x.reshape(-1, size), epsilon).reshape(x.shape))

    def normalize_length(self, x: Floats, size: int) -> Floats:
        """Divide each run of `size` channels by its Euclidean length."""
        return reference_mixers.normalize_length(x, size)

    def scale_and_rotate(self, name: str, x: Floats) -> Floats:
        """Scale and rotate. The probe also sees the graph's step between the rotation's factors."""
        scaled = self.probe(f"{name}_scaled", x * self.layer.norm_weights[name])
        signs, _, inner = make_rotation_factors(x.shape[1])
        self.probe(f"{name}_half_rotated", (scaled * signs).reshape(-1, len(inner)) @ inner)
        return self.probe(f"{name}_rotated", rotate(scaled))

    def split_heads(self, x: Floats, heads_per_kv_head: int) -> Floats:
        """Arrange channels as [KV heads, heads_per_kv_head, tokens, head size]."""
        return reference.split_heads(x, self.decoder)

    def normalize_heads(self, name: str, heads: Floats) -> Floats:
        """Apply RMSNorm to each head."""
        weights = self.layer.norm_weights[name].reshape(*heads.shape[:2], 1, -1)
        return functions.rms_norm(heads, self.decoder.epsilon) * weights

    def apply_rope(self, name: str, heads: Floats, rotary_size: int) -> Floats:
        """Apply RoPE from position 0. The tables cover `rotary_size` channels."""
        tokens = heads.shape[2]
        return self.probe(name, reference.apply_rope(heads, self.cos[:tokens], self.sin[:tokens]))

    def store(self, kind: StateKind, heads: Floats) -> Floats:
        """Return the entries as they are, since a whole sequence needs no KV cache."""
        return heads

    def attend(self, queries: Floats, keys: Floats, values: Floats) -> Floats:
        """Attend under the causal mask. The probe sees the scores before it is applied."""
        scores = self.probe("scores", queries @ keys.swapaxes(2, 3))
        weights = functions.softmax(reference.apply_causal_mask(scores, self.spec.sliding_window))
        return self.probe("attended", reference.join_heads(weights @ values))

    def convolve(self, x: Floats, outputs: Mapping[str, int]) -> list[Floats]:
        """Convolve from an empty state. The probe sees the largest term or partial sum."""
        total, largest = np.zeros_like(x), np.zeros_like(x)
        for term in reference_mixers.list_convolution_terms(x, self.layer, {}):
            total += term
            largest = np.maximum(largest, np.maximum(np.abs(term), np.abs(total)))
        edges = np.cumsum(list(outputs.values()))[:-1]
        for name, magnitudes in zip(outputs, np.split(largest, edges, axis=1), strict=True):
            self.probe(f"{name}_convolved", magnitudes)
        return np.split(total, edges, axis=1)

    def recur(
        self,
        spec: RecurrenceSpec,
        queries: Floats,
        keys: Floats,
        values: Floats,
        dt: Floats,
        betas: Floats | None = None,
    ) -> Floats:
        """Run the recurrence. The probe also sees what the graph computes on the way."""
        recurrence = Recurrence(spec, self.layer.parameters, queries, keys, values, dt, betas)
        heads, inner_peaks = recurrence.run(self.earlier_tokens)
        for name, peaks in inner_peaks.items():
            self.probe(name, peaks)
        return self.probe("recurred", heads)


def measure_relative_error(exact: Floats, noisy: Floats) -> float:
    """Return noise power over signal power, averaged by token so that no outlier decides it."""
    power = np.square(exact).sum(axis=1) + 1e-20
    return float(np.mean(np.square(noisy - exact).sum(axis=1) / power))
