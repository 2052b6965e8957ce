"""Quantising one layer from the activations that reach it.

Two residual streams pass through the model: `exact`, from the float weights, and `noisy`, from the
layers quantised so far. Both stay on disk, a file for each sequence, so memory does not grow with
the amount of text.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from npu_assets.models.blocks.layer import Block, LayerBlocks, run_block
from npu_assets.models.blocks.ops import OUTLIER_MLP
from npu_assets.models.image_rows import ImageRows
from npu_assets.models.tensors import Floats
from npu_assets.quantize.arithmetic import Workers, split_into_tiles
from npu_assets.quantize.frames.frame import FRAMED
from npu_assets.quantize.numpy_ops import NumpyOps, measure_relative_error
from npu_assets.quantize.observer import Observer
from npu_assets.quantize.outliers import separate_mlp_outliers, separate_norm_outliers
from npu_assets.quantize.quantized import QuantizedLayer, QuantizedMatrix
from npu_assets.quantize.ranges import (
    choose_frame_ranges,
    choose_ranges,
    make_rounding_probe,
)
from npu_assets.quantize.rounding import Gptq, round_to_int8
from npu_assets.quantize.sink import (
    DIRECTIONS,
    SUMS,
    Sink,
    compress_weights,
    expand_weights,
)
from npu_assets.quantize.smoothing import smooth_layer
from npu_assets.quantize.widths import INT8, Width

_BATCH_SEQUENCES = 4
# Every later token attends to the first, whose value must stay near zero. Scaling its input by this
# much leaves its keys and values nearly exact, at no cost to the others.
_SINK_WEIGHT = 5

Sample = Callable[[int], Sequence[Floats]]
"""It gives a sequence's inputs to a matrix and, optionally, a shortfall to make up."""


@dataclass(frozen=True)
class ActivationStore:
    """A store is a folder that holds named activations of each calibration sequence."""

    folder: Path

    def read(self, name: str, sequence: int) -> Floats:
        """Load one sequence's activation."""
        values: Floats = np.load(self.folder / f"{name}_{sequence}.npy")
        return values

    def write(self, name: str, sequence: int, values: Floats) -> None:
        """Save one sequence's activation."""
        np.save(self.folder / f"{name}_{sequence}.npy", values)


@dataclass(frozen=True)
class DeepStackStore(ActivationStore):
    """Streams that are read from this store have the rows that DeepStack adds before a layer."""

    layer: int
    images: Mapping[int, ImageRows]

    def read(self, name: str, sequence: int) -> Floats:
        """Load one sequence's stream, as it enters the layer."""
        values, images = super().read(name, sequence), self.images.get(sequence)
        return images.add_deepstack(values, self.layer) if images else values


def fit_gptq(sample: Sample, sequences: int, workers: Workers, *, shrink: bool = False) -> Gptq:
    """Accumulate GPTQ's Hessian over all sequences, a few at a time."""

    def batches() -> Iterator[list[Floats]]:
        for span in split_into_tiles(sequences, _BATCH_SEQUENCES):
            samples = workers.map(sample, range(span.start, span.stop))
            yield [np.concatenate(arrays) for arrays in zip(*samples, strict=True)]

    return Gptq(batches(), workers, shrink=shrink)


def _measure_token_rms(x: Floats) -> Floats:
    rms: Floats = np.sqrt(np.square(x).mean(axis=1, keepdims=True) + 1e-12)
    return rms


@dataclass
class LayerCalibration:
    """This quantises a layer. It reads the streams from `before`, and leaves them in `after`.

    The first `noisy_sequences` have a noisy stream.

    Call `start`, `observe` and `quantize` in turn. The first two need only the exact stream, so
    the next layer can start while this one is quantised, much of which takes one thread.
    """

    blocks: LayerBlocks
    exact: NumpyOps
    before: ActivationStore
    between: ActivationStore
    """The streams between the two blocks are kept here."""
    after: ActivationStore
    sequences: int
    noisy_sequences: int
    workers: Workers
    new_sink: Sink | None = field(default=None, init=False)
    """`observe` finds the sink that the layer makes, if that is large enough to be compressed."""

    def start(self) -> None:
        """Let idle threads take the exact stream through the layer."""
        self._finish_observing = self.workers.start(self._observe_layer, range(self.sequences))

    def observe(self) -> None:
        """Finish the exact stream, and set any outlier channels apart."""
        layer, every = self.exact.layer, range(self.sequences)
        observed = Observer.merge(self._finish_observing())
        self.new_sink = self._find_sink()
        has_mlp_outliers = separate_mlp_outliers(layer, observed, makes_sink=bool(self.new_sink))
        has_norm_outliers = separate_norm_outliers(layer, observed)
        is_mlp_normed = self.exact.has_norm_weight(self.blocks.mlp.writer)
        if has_norm_outliers or (has_mlp_outliers and is_mlp_normed):
            observed = Observer.merge(self.workers.map(self._observe_layer, every))
        elif has_mlp_outliers:
            observed = Observer.merge([observed, *self.workers.map(self._observe_outliers, every)])
        self._observed = observed

    def _find_sink(self) -> Sink | None:
        every = range(self.sequences)
        entering = (self.before.read("exact", i) for i in every)
        return Sink.find(entering, (self.after.read("exact", i) for i in every))

    def quantize(
        self, widths: Mapping[str, Width] | None, sink: Sink | None
    ) -> tuple[QuantizedLayer, float]:
        """Return the quantised layer, with any `sink` compressed, and its output's SQNR in dB.

        With `widths`, each matrix gets its own width and makes up for the errors before it.
        Without, all get 8 bits, whose errors are too small to repay that, and the noisy stream
        only serves the report.
        """
        layer, self._widths, self._sink = self.exact.layer, widths, sink
        if sink:
            layer.parameters[DIRECTIONS] = sink.directions
            observe = partial(self._observe_compressed, sink)
            compressed = Observer.merge(self.workers.map(observe, range(self.sequences)))
            self._observed.peaks |= compressed.peaks
            self._observed.sink_ratios |= compressed.sink_ratios
        smooth_layer(layer, self._observed, self.exact.decoder)
        ranges = choose_ranges(self._observed)
        # The noisy stream is the true one, which the compressed stream's ranges would clip.
        rounded = {name: ranges[name] for name in ranges.keys() - SUMS} if sink else ranges
        biases = {name: compress_weights(name, bias, sink) for name, bias in layer.biases.items()}
        self._quantized = QuantizedLayer({}, biases, layer.norm_weights, ranges, layer.parameters)
        round_activation, frame_peaks = make_rounding_probe(rounded), list[tuple[str, float]]()

        def probe(name: str, values: Floats) -> Floats:
            if name.endswith(FRAMED):
                frame_peaks.append((name, float(np.abs(values).max())))
            return round_activation(name, values)

        unrounded = replace(layer, matrices={})
        self._noisy = replace(self.exact, layer=unrounded, probe=probe, groups={})
        if self.exact.has_matrix(OUTLIER_MLP + self.blocks.mlp.writer):
            self._round_outliers()
        self._quantize_block(self.blocks.mixer, self.before, self.between)
        self._quantize_block(self.blocks.mlp, self.between, self.after)
        ranges |= choose_frame_ranges(frame_peaks, self._observed)
        errors = [
            measure_relative_error(self.after.read("exact", i), self.after.read("noisy", i))
            for i in range(self.noisy_sequences)
        ]
        return self._quantized, -10 * math.log10(max(sum(errors) / len(errors), 1e-12))

    def _observe_layer(self, i: int) -> Observer:
        observer = Observer(rotary_size=2 * self.exact.cos.shape[1])
        ops, hidden = replace(self.exact, probe=observer), self.before.read("exact", i)
        for block, store in zip(self.blocks, (self.between, self.after), strict=True):
            hidden = run_block(block, ops, hidden)
            store.write("exact", i, hidden)
        if "recurrent" in observer.peaks:
            return Observer.merge([observer, self._observe_end_of_context(i)])
        return observer

    def _observe_end_of_context(self, i: int) -> Observer:
        """A head that forgets slowly goes on filling its state long after a sequence has ended."""
        observer, mixer, hidden = Observer(), self.blocks.mixer, self.before.read("exact", i)
        ops = replace(self.exact, probe=observer, earlier_tokens=len(self.exact.cos) - len(hidden))
        mixer.compute_inner(ops, ops.rms_norm(mixer.norm, hidden))
        return observer

    def _observe_outliers(self, i: int) -> Observer:
        """Observe what separating the outliers adds or changes, without the rest of the MLP."""
        observer, mlp = Observer(), self.blocks.mlp
        ops, hidden = replace(self.exact, probe=observer), self.between.read("exact", i)
        outliers = mlp.compute_outliers(ops, ops.rms_norm(mlp.norm, hidden))
        partial_sum = observer("before_outliers", self.after.read("exact", i) - outliers)
        down = observer("down", partial_sum - hidden)
        observer("down_unbiased", down - self.exact.layer.biases.get("down", 0))
        return observer

    def _observe_compressed(self, sink: Sink, i: int) -> Observer:
        """Observe the activations that hold the sink, as the graph will hold them."""
        observer, mlp, hidden = Observer(), self.blocks.mlp, self.between.read("exact", i)
        observer(f"after_{self.blocks.mixer.writer}", sink.compress(hidden))
        after = observer(f"after_{mlp.writer}", sink.compress(self.after.read("exact", i)))
        if self.exact.has_matrix(name := OUTLIER_MLP + mlp.writer):
            outliers = mlp.compute_outliers(self.exact, self.exact.rms_norm(mlp.norm, hidden))
            observer("before_outliers", after - observer(name, sink.compress(outliers)))
        return observer

    def _round_outliers(self) -> None:
        """Round them to 8 bits, letting the copies of a channel make up for each other's error.

        A late layer takes the attention sink out of the stream again, and leaves its rounding
        error. With nearest rounding that decides the logits of the first token, and of every token
        in a text that repeats its first.
        """
        mlp, floats = self.blocks.mlp, self.exact.layer.matrices

        def sample(i: int) -> list[Floats]:
            normed = self.exact.rms_norm(mlp.norm, self.between.read("exact", i))
            return [mlp.compute_inner(self.exact, normed, OUTLIER_MLP)]

        for name in mlp.readers:
            self._keep(OUTLIER_MLP + name, round_to_int8(floats[OUTLIER_MLP + name]))
        gptq, writer = fit_gptq(sample, self.sequences, self.workers), OUTLIER_MLP + mlp.writer
        self._keep(writer, gptq.round(compress_weights(writer, floats[writer], self._sink), INT8))

    def _quantize_block(
        self, block: Block, source: ActivationStore, target: ActivationStore
    ) -> None:
        """Round a block's matrices, and take the noisy stream through it."""

        def compute_inner(i: int) -> None:
            normed = self._noisy.rms_norm(block.norm, source.read("noisy", i))
            self.between.write("inner", i, block.compute_inner(self._noisy, normed))

        def write_output(i: int) -> None:
            target.write("noisy", i, self._finish_block(block, self._noisy, source, i))

        self._round_readers(block, source)
        self.workers.map(compute_inner, range(self.noisy_sequences))
        self._round_writer(block, source, target)
        self.workers.map(write_output, range(self.noisy_sequences))

    def _finish_block(self, block: Block, ops: NumpyOps, source: ActivationStore, i: int) -> Floats:
        """Add a block's output, from its stored inner activation, to the noisy stream."""
        hidden, inner = source.read("noisy", i), self.between.read("inner", i)
        return block.write_output(ops, hidden, ops.rms_norm(block.norm, hidden), inner)

    def _round_readers(self, block: Block, source: ActivationStore) -> None:
        def sample(i: int) -> list[Floats]:
            exact = self.exact.rms_norm(block.norm, source.read("exact", i))
            if self._widths is None:
                return [exact]
            noisy = self.exact.rms_norm(block.norm, source.read("noisy", i))
            exact[0] *= _SINK_WEIGHT
            noisy[0] *= _SINK_WEIGHT
            return [noisy, exact - noisy]

        floats = self.exact.layer.matrices
        gptq = fit_gptq(sample, self.sequences, self.workers, shrink=self._widths is not None)
        if self._widths is None:
            self._round_together(gptq, {name: floats.pop(name) for name in block.readers})
            return
        for name in block.readers:
            corrected = gptq.correct_for_inputs(floats.pop(name))
            self._keep(name, gptq.round(corrected, self._widths[name]))

    def _round_together(self, gptq: Gptq, floats: Mapping[str, Floats]) -> None:
        """Round to 8 bits. Rows are independent, so one pass over the inputs serves all."""
        whole = gptq.round(np.concatenate(list(floats.values())), INT8)
        start = 0
        for name, weights in floats.items():
            self._keep(name, whole.rows(slice(start, start + len(weights))))
            start += len(weights)

    def _round_writer(self, block: Block, source: ActivationStore, target: ActivationStore) -> None:
        def sample(i: int) -> list[Floats]:
            inner = self.between.read("inner", i)
            if self.exact.has_norm_weight(block.writer):  # behind a norm, no shortfall is linear
                return [inner / _measure_token_rms(self.exact.linear(block.writer, inner))]
            wanted = target.read("exact", i)
            shortfall = wanted - self._finish_block(block, self.exact, source, i)
            # Whatever reads the stream normalises it, so an error counts against a token's size.
            weight = 1 / _measure_token_rms(wanted)
            return [inner * weight, shortfall * weight]

        floats, name = self.exact.layer.matrices, block.writer
        if self._widths is None:
            self._keep(name, round_to_int8(compress_weights(name, floats.pop(name), self._sink)))
            return
        gptq = fit_gptq(sample, self.sequences, self.workers)
        corrected = compress_weights(name, gptq.correct_for_outputs(floats.pop(name)), self._sink)
        self._keep(name, gptq.round(corrected, self._widths[name]))

    def _keep(self, name: str, matrix: QuantizedMatrix) -> None:
        self._quantized.matrices[name] = matrix
        self._noisy.layer.matrices[name] = expand_weights(name, matrix.dequantize(), self._sink)
        self._noisy.groups[name] = matrix.group
