"""The quantised weights run in NumPy here, a layer at a time, with a probe on each activation."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from threadpoolctl import threadpool_limits

from npu_assets.base.progress import track
from npu_assets.models.architecture import read_decoder
from npu_assets.models.blocks.layer import make_blocks, run_layer
from npu_assets.models.functions import rms_norm
from npu_assets.models.reference import make_rope_tables
from npu_assets.models.tensors import Floats
from npu_assets.models.weights import Layer
from npu_assets.quantize.arithmetic import split_into_tiles
from npu_assets.quantize.numpy_ops import NumpyOps, Probe
from npu_assets.quantize.quantized import QuantizedLayer
from npu_assets.quantize.sink import CompressedNumpyOps, Sink

_HEAD_ROWS = 4096


class Run(NamedTuple):
    """A run takes one sequence through the model, with float activations but for its probes."""

    tokens: Sequence[int]
    make_probe: Callable[[int, Mapping[str, float]], Probe]
    """It takes a layer's index and its activation ranges."""


def run_layers(
    quantized: Path, runs: Sequence[Run], context_length: int, threads: int, activity: str
) -> list[Floats]:
    """Return the normalised stream that each run brings to the head."""
    decoder = read_decoder(quantized)
    table = QuantizedLayer.load(quantized / "embedding.safetensors").matrices["embedding"]
    states = [table.codes[list(ids)] * table.scales[list(ids), None] for ids, _ in runs]
    del table

    def advance(
        index: int, ops: NumpyOps, ranges: Mapping[str, float], run: Run, hidden: Floats
    ) -> Floats:
        probed = replace(ops, probe=run.make_probe(index, ranges))
        run_blocks = partial(run_layer, make_blocks(decoder, index), probed)
        if sink := Sink.of(ops.layer.parameters):
            return sink.expand(run_blocks(sink.compress(hidden)))
        return run_blocks(hidden)

    with threadpool_limits(1), ThreadPoolExecutor(threads) as pool:
        for index in track(range(decoder.layers), activity):
            saved = QuantizedLayer.load(quantized / f"layer_{index}.safetensors")
            matrices = {name: matrix.dequantize() for name, matrix in saved.matrices.items()}
            layer = Layer(matrices, saved.biases, saved.norm_weights, saved.parameters)
            tables = make_rope_tables(decoder.specs[index], context_length)
            make_ops = CompressedNumpyOps if Sink.of(saved.parameters) else NumpyOps
            ops = make_ops(decoder, decoder.specs[index], layer, *tables, groups=saved.groups)
            step = partial(advance, index, ops, saved.activation_ranges)
            states = list(pool.map(step, runs, states))
    return [rms_norm(hidden, decoder.epsilon) for hidden in states]


def read_head(quantized: Path) -> Iterator[tuple[slice, Floats]]:
    """Yield the quantised head's weights, some rows at a time."""
    head = QuantizedLayer.load(quantized / "head.safetensors").matrices["head"]
    for rows in split_into_tiles(len(head.codes), _HEAD_ROWS):
        yield rows, head.rows(rows).dequantize()
