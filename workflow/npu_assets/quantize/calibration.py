"""Quantising one layer from the activations that reach it.

Two streams pass through the model: `exact`, from the float weights, and `noisy`, from the layers
quantised so far. Both stay on disk, a file for each sequence, so memory does not grow with the
amount of text.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from npu_assets.models.reference import rms_norm
from npu_assets.models.tensors import Floats
from npu_assets.models.weights import Layer
from npu_assets.quantize.arithmetic import Workers, tiles
from npu_assets.quantize.bit_allocation import Width
from npu_assets.quantize.forward import Forward, relative_error
from npu_assets.quantize.limits import (
    Peaks,
    balance,
    layer_limits,
    rounding_probe,
    separate_loud,
    separate_spikes,
)
from npu_assets.quantize.quantized import SPIKE, Matrix, Piece
from npu_assets.quantize.rounding import Gptq, round_to_bytes

_BATCH_SEQUENCES = 4

Sample = Callable[[int], Sequence[Floats]]


@dataclass(frozen=True)
class Spool:
    """Named activations of each sequence, in a folder."""

    folder: Path

    def read(self, name: str, sequence: int) -> Floats:
        values: Floats = np.load(self.folder / f"{name}_{sequence}.npy")
        return values

    def write(self, name: str, sequence: int, values: Floats) -> None:
        np.save(self.folder / f"{name}_{sequence}.npy", values)


def fit(sample: Sample, sequences: int, workers: Workers) -> Gptq:
    """`sample` gives a sequence's inputs to a matrix and, optionally, a shortfall to make up."""

    def batches() -> Iterator[list[Floats]]:
        for span in tiles(sequences, _BATCH_SEQUENCES):
            samples = workers.map(sample, range(span.start, span.stop))
            yield [np.concatenate(arrays) for arrays in zip(*samples, strict=True)]

    return Gptq(batches(), workers)


@dataclass
class LayerCalibration:
    """Reads the streams from `before` and leaves them, a layer on, in `after`.

    The first `followed` sequences have a noisy stream. With `bits`, each matrix gets that width
    and makes up for the errors before it. Without, all get 8 bits, whose errors are too small to
    repay that, and the noisy stream only serves the report.

    Call `start`, `observe` and `quantize` in turn. The first two need only the exact stream, so
    the next layer can start while this one is quantised, much of which takes one thread.
    """

    exact: Forward
    before: Spool
    after: Spool
    scratch: Spool
    sequences: int
    followed: int
    bits: Mapping[str, Width] | None
    workers: Workers

    def start(self) -> None:
        self._observed = self.workers.start(self._observe, range(self.sequences))

    def observe(self) -> None:
        """Finish the exact stream."""
        layer, seen = self.exact.layer, Peaks.merge(self._observed())
        has_spikes = separate_spikes(layer, seen)
        if separate_loud(layer, seen) or (has_spikes and "down" in layer.gains):
            seen = Peaks.merge(self.workers.map(self._observe, range(self.sequences)))
        elif has_spikes:
            seen = Peaks.merge([seen, *self.workers.map(self._spikes, range(self.sequences))])
        self._seen = seen

    def quantize(self) -> tuple[Piece, float]:
        """The quantised layer, and the signal-to-noise ratio of its output in dB."""
        layer, seen = self.exact.layer, self._seen
        balance(layer, seen, self.exact.decoder)
        self._piece = Piece({}, layer.biases, layer.gains, layer_limits(seen))
        self._noisy = replace(
            self.exact,
            layer=Layer({}, layer.biases, layer.gains),
            probe=rounding_probe(self._piece.limits),
        )
        if f"{SPIKE}down" in layer.matrices:
            self._round_spike_branch()
        self._block(("q", "k", "v"), "o", self._noisy.attend, self.before, self.scratch)
        self._block(("gate", "up"), "down", self._noisy.expand, self.scratch, self.after)
        errors = [
            relative_error(self.after.read("exact", i), self.after.read("noisy", i))
            for i in range(self.followed)
        ]
        return self._piece, -10 * math.log10(max(sum(errors) / len(errors), 1e-12))

    def _observe(self, i: int) -> Peaks:
        seen = Peaks(2 * self.exact.cos.shape[1])
        forward, hidden = replace(self.exact, probe=seen), self.before.read("exact", i)
        middle = forward.add("o", hidden, forward.attend(hidden))
        self.scratch.write("exact", i, middle)
        self.after.write("exact", i, forward.add("down", middle, forward.expand(middle)))
        return seen

    def _spikes(self, i: int) -> Peaks:
        """The ranges that a spike branch adds or changes, without running the whole MLP again."""
        seen, middle = Peaks(), self.scratch.read("exact", i)
        rest = self.after.read("exact", i) - replace(self.exact, probe=seen).spikes(middle)
        down = seen("down", seen("before_spikes", rest) - middle)
        seen("down_unbiased", down - self.exact.layer.biases.get("down", 0))
        return seen

    def _round_spike_branch(self) -> None:
        """Round it to 8 bits, letting the copies of a channel make up for each other's error.

        A late layer takes the attention sink out of the stream again, and leaves its rounding
        error. With nearest rounding that decides the logits of the first token, and of every token
        in a text that repeats its first.
        """

        def sample(i: int) -> list[Floats]:
            return [self.exact.expand(self.scratch.read("exact", i), SPIKE)]

        floats = self.exact.layer.matrices
        for name in (f"{SPIKE}gate", f"{SPIKE}up"):
            self._keep(name, round_to_bytes(floats[name]))
        gptq = fit(sample, self.sequences, self.workers)
        self._keep(f"{SPIKE}down", gptq.round(floats[f"{SPIKE}down"], 8, False))

    def _block(
        self,
        readers: tuple[str, ...],
        writer: str,
        inner: Callable[[Floats], Floats],
        source: Spool,
        target: Spool,
    ) -> None:
        """Quantise the attention or the MLP, and take the noisy stream through it."""

        def enter(i: int) -> None:
            self.scratch.write("inner", i, inner(source.read("noisy", i)))

        def leave(i: int) -> None:
            x = self.scratch.read("inner", i)
            target.write("noisy", i, self._noisy.add(writer, source.read("noisy", i), x))

        def reader_sample(i: int) -> list[Floats]:
            hidden = source.read("noisy" if self.bits else "exact", i)
            x = rms_norm(hidden, self.exact.decoder.epsilon)
            if not self.bits:
                return [x]
            return [x, rms_norm(source.read("exact", i), self.exact.decoder.epsilon) - x]

        def writer_sample(i: int) -> list[Floats]:
            x, wanted = self.scratch.read("inner", i), target.read("exact", i)
            if writer in self.exact.layer.gains:  # its own norm follows, so no shortfall is linear
                y = self.exact.project(writer, x)
                return [x / np.sqrt(np.square(y).mean(axis=1, keepdims=True) + 1e-12)]
            # Whatever reads the stream normalises it, so an error counts against a token's size.
            weight = 1 / np.sqrt(np.square(wanted).mean(axis=1, keepdims=True) + 1e-12)
            missing = wanted - self.exact.add(writer, source.read("noisy", i), x)
            return [x * weight, missing * weight]

        floats = self.exact.layer.matrices
        gptq = fit(reader_sample, self.sequences, self.workers)
        if self.bits is None:
            self._round_together(gptq, {name: floats.pop(name) for name in readers})
        else:
            for name in readers:
                self._keep(name, gptq.round(gptq.adjusted(floats.pop(name)), *self.bits[name]))
        self.workers.map(enter, range(self.followed))
        if self.bits is None:
            self._keep(writer, round_to_bytes(floats.pop(writer)))
        else:
            gptq = fit(writer_sample, self.sequences, self.workers)
            self._keep(writer, gptq.round(gptq.corrected(floats.pop(writer)), *self.bits[writer]))
        del gptq
        self.workers.map(leave, range(self.followed))

    def _round_together(self, gptq: Gptq, floats: Mapping[str, Floats]) -> None:
        """To 8 bits. Rows are rounded independently, so one pass over the inputs serves all."""
        whole, start = gptq.round(np.concatenate(list(floats.values())), 8, False), 0
        for name, weights in floats.items():
            self._keep(name, whole.rows(slice(start, start + len(weights))))
            start += len(weights)

    def _keep(self, name: str, matrix: Matrix) -> None:
        self._piece.matrices[name] = matrix
        self._noisy.layer.matrices[name] = matrix.values()
