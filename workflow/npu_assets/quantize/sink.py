"""Compressing the direction of a very large attention sink in the 16-bit residual stream.

Granite 4 350M's first token is some 2,000 times the RMS of the others. In one range with it, they
keep only 30 dB at each sum, and those errors add up. A sink has one direction, so from the layer
that makes it the stream has that direction shrunk, and it is stretched again before each norm.

Such a layer is saved as its graphs compute it: the matrices and biases that write to the stream are
compressed, and the sums have the compressed stream's range.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from npu_assets.models.blocks.ops import OUTLIER_MLP
from npu_assets.models.tensors import Floats
from npu_assets.quantize.numpy_ops import NumpyOps

DIRECTION = "sink_direction"
"""A layer whose stream is compressed has this parameter."""
SUMS = ("after_o", "after_out", "after_down", "before_outliers")
"""These activations are the residual stream."""
COMPRESSION = 16
"""Stretching magnifies the rounding along one direction, so more would give back what it gains."""

_WRITERS = ("o", "out", "down", f"{OUTLIER_MLP}down")
_LEAST_RATIO = 512  # below this, each rounding of the stream leaves about 45 dB or more
# The graph compresses the stream as it enters that layer. A sink in it would spoil that step.
_MOST_RATIO_BEFORE = 32


def _measure_first_tokens(streams: Iterable[Floats]) -> tuple[list[Floats], float]:
    """Return the first tokens, and the median ratio of their peak to the other tokens' RMS."""
    firsts, ratios = [], []
    for stream in (stream for stream in streams if len(stream) > 1):
        firsts.append(stream[0].copy())
        usual = np.median(np.sqrt(np.square(stream[1:]).mean(axis=1)))
        ratios.append(np.abs(stream[0]).max() / (usual + 1e-20))
    return firsts, float(np.median(ratios))


@dataclass(frozen=True)
class Sink:
    """This is a sink's direction in the rotated stream, with 8-bit values and a length near 1."""

    direction: Floats

    @classmethod
    def of(cls, parameters: Mapping[str, Floats]) -> Self | None:
        """Return the sink that is compressed in the layer with these parameters, if any is."""
        return cls(parameters[DIRECTION]) if DIRECTION in parameters else None

    @classmethod
    def find(cls, entering: Iterable[Floats], leaving: Iterable[Floats]) -> Self | None:
        """Return the sink that a layer makes in some sequences, if it needs compressing."""
        firsts, ratio = _measure_first_tokens(leaving)
        if ratio < _LEAST_RATIO or _measure_first_tokens(entering)[1] > _MOST_RATIO_BEFORE:
            return None
        total = np.sum(firsts, axis=0)
        codes = np.rint(total * (127 / np.abs(total).max()))
        return cls(codes / np.linalg.norm(codes))

    def _stretch(self, x: Floats, factor: float) -> Floats:
        stretched = x + (factor - 1) * (x @ self.direction)[..., None] * self.direction
        return stretched.astype(np.float32, copy=False)

    def compress(self, x: Floats) -> Floats:
        """Shrink the sink's direction in the last axis."""
        return self._stretch(x, 1 / COMPRESSION)

    def expand(self, x: Floats) -> Floats:
        """Undo `compress`."""
        return self._stretch(x, COMPRESSION)


def compress_weights(name: str, weights: Floats, sink: Sink | None) -> Floats:
    """Return a matrix, [outputs, inputs], or its bias, in the form in which it is saved."""
    if not sink or name not in _WRITERS:
        return weights
    return np.ascontiguousarray(sink.compress(weights.T).T)


def expand_weights(name: str, weights: Floats, sink: Sink | None) -> Floats:
    """Undo `compress_weights`."""
    return sink.expand(weights.T).T if sink and name in _WRITERS else weights


class CompressedNumpyOps(NumpyOps):
    """These `Ops` compute a saved layer that reads and writes the compressed stream."""

    def rms_norm(self, name: str, x: Floats) -> Floats:
        """Divide each token of the true stream by its RMS."""
        return super().rms_norm(name, Sink(self.layer.parameters[DIRECTION]).expand(x))
