"""These operations calibrate a plain transformer, and write it at w8a16, in a single pass."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from npu_assets.base.errors import BuildError
from npu_assets.graphs.qdq import UNIT_INTERVAL, Encoding, uint8_encoding, uint16_encoding
from npu_assets.graphs.qdq_ops import MASK_GAP
from npu_assets.graphs.transformer_ops import (
    Balance,
    Fp16Ops,
    ScoreEncodings,
    Value,
    name_norm_operator,
)
from npu_assets.models import transformer_reference as reference
from npu_assets.models.tensors import Floats
from npu_assets.models.transformer import Linear, Norm
from npu_assets.quantize.ranges import add_headroom
from npu_assets.quantize.rounding import Gptq
from npu_assets.quantize.stream_basis import rotate_reader, rotate_rows, rotate_writer
from npu_assets.quantize.widths import INT8

_HEADROOM, _SCORE_HEADROOM = 2.5, 1.5
# A channel of keys or values gets room for this many standard deviations, if it showed fewer.
_LEAST_DEVIATIONS, _BALANCE_HEADROOM = 4.5, 1.15
_HESSIAN_ROWS = 4096
_ONES = Encoding(1 / 255, 0, np.uint8)


def _measure_peak(samples: Sequence[Floats]) -> float:
    peak = float(np.max([(sample.max(), -sample.min()) for sample in samples]))
    if not np.isfinite(peak):
        raise BuildError("The model overflows in float32. Check the checkpoint's weights.")
    return peak


def _pick_rows(samples: Sequence[Floats]) -> Floats:
    """Return rows from all over the samples, few enough for a quick Hessian."""
    step = -(-sum(map(len, samples)) // _HESSIAN_ROWS)
    return np.concatenate([sample[start % step :: step] for start, sample in enumerate(samples)])


class QuantizingOps(Fp16Ops):
    """This back end rotates the residual stream, and rounds weights to 8 bits with GPTQ.

    Activations have 16 bits. Keys and values have 8, since Hexagon v68 cannot multiply two 16-bit
    tensors, but each of their channels is centred and scaled by the layers around them.
    """

    mask_encoding = Encoding(1 / 65535, 65535)
    probability_encoding = UNIT_INTERVAL

    def choose_encoding(self, samples: Sequence[Floats]) -> Encoding:
        """Return the encoding of an activation that has these samples."""
        return uint16_encoding(add_headroom(_measure_peak(samples), _HEADROOM))

    def choose_score_encodings(self, largest_score: float) -> ScoreEncodings:
        """Return the encodings of an attention whose samples have no larger score."""
        limit = add_headroom(largest_score, _SCORE_HEADROOM)
        floor = 2 * limit + MASK_GAP  # it takes the highest score to the bottom of `masked`
        return ScoreEncodings(
            scores=uint16_encoding(limit),
            mask=Encoding(floor / 65535, 65535),
            masked=uint16_encoding(limit + MASK_GAP),
            attended=uint16_encoding(1),  # a weighted mean of balanced values
            mask_floor=-floor,
        )

    def choose_constant_encoding(self, values: Floats) -> Encoding:
        """Return the encoding of a bias or a table."""
        return uint16_encoding(add_headroom(_measure_peak([values]), 1))

    def rebase(self, rows: Floats) -> Floats:
        """Return rows of the checkpoint's residual stream as the graphs' stream holds them."""
        return rotate_rows(rows, self._width)

    def rebase_writer(self, linear: Linear) -> Linear:
        """Return a layer that writes to the graphs' residual stream what `linear` would."""
        return rotate_writer(linear, self._width)

    def rebase_reader(self, norm: Norm, linear: Linear) -> Linear:
        """Return the layer that, behind `normalize`, gives what `linear` gives behind `norm`."""
        return rotate_reader(norm, linear, self._width)

    def enter_stream(self, x: Value) -> Value:
        """Start the residual stream with a value that no linear layer has written."""
        identity = Linear(np.eye(x.channels, dtype=np.float32), np.zeros(x.channels, np.float32))
        return self.linear(x, self.rebase_writer(identity))

    def measure_balance(self, x: Value, linear: Linear, rope_heads: int = 0) -> Balance:
        """Say how to store the keys or values that `linear` makes of `x`, so as to fill [-1, 1].

        Keys that RoPE will rotate, in `rope_heads` heads, are scaled by pairs and not centred.
        """
        rows = np.concatenate(self.map(lambda sample: reference.project(sample, linear), x))
        if rope_heads:
            pairs = rows.reshape(len(rows), rope_heads, 2, -1)
            lengths = np.linalg.norm(pairs, axis=2, keepdims=True).max(axis=0)
            centre, spread = np.zeros_like(linear.bias), lengths.repeat(2, axis=1).ravel()
        else:
            low, high = rows.min(axis=0), rows.max(axis=0)
            centre = (low + high) / 2
            spread = np.maximum((high - low) / 2, _LEAST_DEVIATIONS * rows.std(axis=0))
        return Balance(centre, np.maximum(spread * _BALANCE_HEADROOM, 1e-6))

    def narrow(self, x: Value) -> Value:
        """Give balanced keys or values the type in which attention takes them."""
        return replace(x, tensor=self.graph.convert(x.tensor, uint8_encoding(1)))

    def linear(self, x: Value, linear: Linear) -> Value:
        """Emit a MatMul, and an Add of a bias that also cancels the mean error of rounding."""
        rows = _pick_rows(x.samples)
        mean = rows.mean(axis=0)
        matrix = Gptq([[rows - mean]], self.workers).round(linear.weight, INT8)
        weight = matrix.dequantize()
        inputs = x.tensor, self.graph.weights(next(self._names), matrix)
        like = replace(x, channels=len(weight))
        product = self.emit("MatMul", inputs, like, self.map(lambda row: row @ weight.T, x))
        return self.add_constant(product, linear.bias + (linear.weight - weight) @ mean)

    def normalize(self, x: Value, norm: Norm) -> Value:
        """Emit a norm with no weights. `rebase_reader` folds those into the layers that read it."""
        bare = replace(norm, weight=np.ones_like(norm.weight), bias=np.zeros_like(norm.bias))
        ones = self.graph.constant(next(self._names), _ONES.encode(bare.weight), _ONES)
        samples = self.map(lambda sample: reference.normalize(sample, bare), x)
        kind = name_norm_operator(norm)
        return self.emit(kind, [x.tensor, ones], x, samples, axis=-1, epsilon=norm.epsilon)
