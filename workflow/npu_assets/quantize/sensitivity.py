"""Measuring how much each matrix of a model loses at 4 bits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from npu_assets.base.progress import track
from npu_assets.models.architecture import Decoder
from npu_assets.models.blocks.layer import Block, make_blocks, run_block
from npu_assets.models.tensors import Floats
from npu_assets.quantize.arithmetic import Workers, max_of_last_axis, split_into_tiles
from npu_assets.quantize.bit_allocation import BLOCK, has_blocks
from npu_assets.quantize.numpy_ops import NumpyOps, measure_relative_error

_CACHED_ROWS = 16


def _round_quickly(weights: Floats, block_scales: bool) -> Floats:
    """Return a likeness of the 4-bit matrix, by nearest rounding."""
    size = BLOCK if has_blocks(weights.shape, 4, block_scales) else weights.shape[1]
    rounded = np.empty(weights.shape, np.float32)
    for rows in split_into_tiles(len(weights), _CACHED_ROWS):
        blocks = weights[rows].reshape(-1, size)
        scales = max_of_last_axis(np.abs(blocks))[:, None] / 7.5 + 1e-12
        rounded[rows] = (np.rint(blocks / scales) * scales).reshape(-1, weights.shape[1])
    return rounded


@dataclass
class _CachingOps(NumpyOps):
    """These ops for one sequence multiply by each of the `unchanged` matrices only once."""

    unchanged: frozenset[str] = frozenset()
    products: dict[str, Floats] = field(default_factory=dict)

    def linear(self, name: str, x: Floats) -> Floats:
        if name not in self.unchanged:
            return super().linear(name, x)
        if name not in self.products:
            self.products[name] = super().linear(name, x)
        return self.products[name]


def _measure_block(
    block: Block, ops: NumpyOps, inputs: Sequence[Floats], block_scales: bool, workers: Workers
) -> tuple[dict[str, float], list[Floats]]:
    """Return the stream's error when each matrix alone has 4 bits, and the exact outputs."""
    readers = frozenset(block.readers)
    cached = [_CachingOps(**vars(ops), unchanged=readers) for _ in inputs]
    outputs = workers.map(lambda i: run_block(block, cached[i], inputs[i]), range(len(inputs)))

    def measure(name: str) -> float:
        rounded = {name: _round_quickly(ops.layer.matrices[name], block_scales)}
        layer = replace(ops.layer, matrices=ops.layer.matrices | rounded)
        errors = []
        for exact_ops, hidden, wanted in zip(cached, inputs, outputs, strict=True):
            noisy_ops = replace(exact_ops, layer=layer, unchanged=readers - {name})
            errors.append(measure_relative_error(wanted, run_block(block, noisy_ops, hidden)))
        return sum(errors)

    names = (*block.readers, block.writer)
    return dict(zip(names, workers.map(measure, names), strict=True)), outputs


def measure_sensitivity(
    decoder: Decoder,
    load_layer: Callable[[int], NumpyOps],
    states: Sequence[Floats],
    block_scales: bool,
    workers: Workers,
) -> list[dict[str, float]]:
    """Return the error of each matrix of each layer, on the embedded sequences `states`."""
    by_layer = []
    for index in track(range(decoder.layers), "Measuring sensitivity"):
        ops, by_matrix = load_layer(index), dict[str, float]()
        for block in make_blocks(decoder, index):
            errors, states = _measure_block(block, ops, states, block_scales, workers)
            by_matrix |= errors
        by_layer.append(by_matrix)
    return by_layer
