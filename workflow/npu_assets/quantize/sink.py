"""Compressing the directions of a very large attention sink in the 16-bit residual stream.

Granite 4 350M's first token is some 2,000 times the RMS of the others. In one range with it, they
keep only 30 dB at each sum, and those errors add up. Its sinks all lie in two directions. From the
layer that makes them the stream has those shrunk, and they are stretched again before each norm.

Such a layer is saved as its graphs compute it: the matrices and biases that write to the stream are
compressed, and the sums have the compressed stream's range.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from npu_assets.models.blocks.ops import OUTLIER_MLP
from npu_assets.models.tensors import Floats
from npu_assets.quantize.numpy_ops import NumpyOps

DIRECTIONS = "sink_directions"
"""A layer whose stream is compressed has this parameter."""
SUMS = ("after_o", "after_out", "after_down", "before_outliers")
"""These activations are the residual stream."""
COMPRESSION = 16
"""Stretching magnifies the rounding along each direction, so more would give back what it gains."""

_WRITERS = ("o", "out", "down", f"{OUTLIER_MLP}down")
_LEAST_RATIO = 512  # below this, each rounding of the stream leaves about 45 dB or more
# The graph compresses the stream as it enters that layer. A sink in it would spoil that step.
_MOST_RATIO_BEFORE = 32
_MOST_DIRECTIONS = 3
_LEAST_GAIN = 2  # a further direction costs operators, so it must halve the stream's range


class _Outliers(NamedTuple):
    """These are the tokens of some sequences that are, or may be, attention sinks."""

    firsts: Floats
    later: Floats
    ratio: float
    """This is the median ratio of a first token's peak to the other tokens' RMS."""


def _gather_outliers(streams: Iterable[Floats]) -> _Outliers:
    firsts, later, ratios = [], [], []
    for stream in (stream for stream in streams if len(stream) > 1):
        usual = np.median(np.sqrt(np.square(stream[1:]).mean(axis=1))) + 1e-20
        peaks = np.abs(stream).max(axis=1) / usual
        firsts.append(stream[0].copy())
        later.append(stream[1:][peaks[1:] > _MOST_RATIO_BEFORE])
        ratios.append(peaks[0])
    return _Outliers(np.stack(firsts), np.concatenate(later), float(np.median(ratios)))


def _round_direction(vector: Floats) -> Floats:
    """Return a unit vector that 8-bit weights hold exactly."""
    codes = np.rint(vector * (127 / np.abs(vector).max()))
    direction: Floats = codes / np.linalg.norm(codes)
    return direction


@dataclass(frozen=True)
class Sink:
    """A sink lies in a few directions of the rotated stream, which are nearly orthonormal."""

    directions: Floats

    @classmethod
    def of(cls, parameters: Mapping[str, Floats]) -> Self | None:
        """Return the sink that is compressed in the layer with these parameters, if any is."""
        return cls(parameters[DIRECTIONS]) if DIRECTIONS in parameters else None

    @classmethod
    def find(cls, entering: Iterable[Floats], leaving: Iterable[Floats]) -> Self | None:
        """Return the sink that a layer makes in some sequences, if it needs compressing.

        The first direction is that of the first tokens. A later token that becomes a sink, as in a
        repeat, can have another.
        """
        firsts, later, ratio = _gather_outliers(leaving)
        if ratio < _LEAST_RATIO or _gather_outliers(entering).ratio > _MOST_RATIO_BEFORE:
            return None
        sink, tokens = cls(_round_direction(firsts.sum(axis=0))[None]), np.vstack([firsts, later])
        while len(sink.directions) < _MOST_DIRECTIONS:
            rest = tokens - tokens @ sink.directions.T @ sink.directions
            largest = rest[np.abs(rest).max(axis=1).argmax()]
            wider = cls(np.vstack([sink.directions, _round_direction(largest)]))
            before, after = (np.abs(each.compress(tokens)).max() for each in (sink, wider))
            if not after * _LEAST_GAIN < before:
                break
            sink = wider
        return sink

    @property
    def compression_steps(self) -> Floats:
        """Compressing adds each of these to a token, times its component in that direction."""
        return self.directions * np.float32(1 / COMPRESSION - 1)

    @property
    def expansion_steps(self) -> Floats:
        """These steps undo the compression exactly, by the Woodbury identity."""
        directions = self.directions.astype(np.float64)
        inner = np.eye(len(directions)) / (1 - 1 / COMPRESSION) - directions @ directions.T
        return np.linalg.solve(inner, directions).astype(np.float32)

    def compress(self, x: Floats) -> Floats:
        """Shrink the sink's directions in the last axis."""
        return x + x @ self.directions.T @ self.compression_steps

    def expand(self, x: Floats) -> Floats:
        """Undo `compress`."""
        return x + x @ self.directions.T @ self.expansion_steps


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
        return super().rms_norm(name, Sink(self.layer.parameters[DIRECTIONS]).expand(x))
