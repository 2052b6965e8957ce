"""Measuring how much of the final KL divergence each matrix of a model causes at 4 bits.

It is the product of two things: the error that the matrix leaves in the residual stream, and what
an error of that size, at that depth, does to the logits. The second varies tenfold over a model.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate

import numpy as np

from npu_assets.base.progress import track
from npu_assets.models.architecture import Decoder
from npu_assets.models.blocks.layer import Block, make_blocks, run_block, run_layer
from npu_assets.models.tensors import Floats
from npu_assets.quantize.arithmetic import Workers, split_into_tiles
from npu_assets.quantize.numpy_ops import NumpyOps, measure_relative_error

_CACHED_ROWS = 16
_STEP = 1 / 3  # of a 4-bit row, in times its RMS
_NOISE = 0.05  # times a token's norm

Divergences = Callable[[Floats, Sequence[Floats]], list[float]]
"""It takes the exact final stream and noisy ones, and gives each one's mean KL divergence."""


def _round_quickly(weights: Floats) -> Floats:
    """Return a likeness of the 4-bit matrix, by nearest rounding."""
    rounded = np.empty(weights.shape, np.float32)
    for rows in split_into_tiles(len(weights), _CACHED_ROWS):
        steps = _STEP * np.sqrt(np.square(weights[rows]).mean(axis=1, keepdims=True)) + 1e-12
        rounded[rows] = np.rint(weights[rows] / steps) * steps
    return rounded


def _find_steady_directions(inputs: Sequence[Floats]) -> Floats:
    """Return an orthonormal basis [channels, directions] of the mean input and the first tokens'.

    These hold most of a normalised stream's power, and GPTQ leaves next to no error along them.
    """
    mean = np.concatenate([x[1:] for x in inputs]).sum(axis=0)
    basis: Floats = np.linalg.qr(np.stack([mean, *(x[0] for x in inputs)], axis=1)).Q
    return basis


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
    block: Block, ops: NumpyOps, inputs: Sequence[Floats], workers: Workers
) -> tuple[dict[str, float], list[Floats]]:
    """Return the stream's error when each matrix alone has 4 bits, and the exact outputs."""
    readers = frozenset(block.readers)
    cached = [_CachingOps(**vars(ops), unchanged=readers) for _ in inputs]
    outputs = workers.map(lambda i: run_block(block, cached[i], inputs[i]), range(len(inputs)))
    steady = _find_steady_directions([ops.rms_norm(block.norm, hidden) for hidden in inputs])

    def measure(name: str) -> float:
        weights = ops.layer.matrices[name]
        rounded = _round_quickly(weights)
        if name in readers:
            rounded -= (rounded @ steady - weights @ steady) @ steady.T
        layer = replace(ops.layer, matrices=ops.layer.matrices | {name: rounded})
        errors = []
        for exact_ops, hidden, wanted in zip(cached, inputs, outputs, strict=True):
            noisy_ops = replace(exact_ops, layer=layer, unchanged=readers - {name})
            errors.append(measure_relative_error(wanted, run_block(block, noisy_ops, hidden)))
        return sum(errors)

    names = (*block.readers, block.writer)
    return dict(zip(names, workers.map(measure, names), strict=True)), outputs


def _choose_noisy_depths(layers: int) -> set[int]:
    """Return after which layers to add noise: densely near the end, where that costs little."""
    return {max(layers - 1 - distance, 0) for distance in accumulate(range(layers))}


def _add_noise(hidden: Floats) -> Floats:
    """Give every token noise that is sized for the median one, which no attention sink sways."""
    rms = np.median(np.sqrt(np.square(hidden).mean(axis=1)))
    noise = np.random.default_rng(0).standard_normal(hidden.shape, np.float32)
    return hidden + noise * np.float32(_NOISE * rms)


def measure_sensitivity(
    decoder: Decoder,
    load_layer: Callable[[int], NumpyOps],
    states: Sequence[Floats],
    measure_divergences: Divergences,
    workers: Workers,
) -> list[dict[str, float]]:
    """Return the loss of each matrix of each layer, on the embedded sequences `states`."""
    depths = sorted(_choose_noisy_depths(decoder.layers))
    by_layer: list[list[dict[str, float]]] = []
    noisy: list[Floats] = []
    for index in track(range(decoder.layers), "Measuring sensitivity"):
        ops, blocks = load_layer(index), make_blocks(decoder, index)
        by_layer.append([])
        for block in blocks:
            errors, states = _measure_block(block, ops, states, workers)
            by_layer[-1].append(errors)
        noisy = workers.map(partial(run_layer, blocks, ops), noisy)
        if index in depths:
            noisy.append(_add_noise(states[0]))
    log_gains = np.log(np.maximum(measure_divergences(states[0], noisy), 1e-12) / _NOISE**2)

    def weigh(errors: dict[str, float], depth: int) -> dict[str, float]:
        gain = math.exp(np.interp(depth, depths, log_gains))
        return {name: gain * error for name, error in errors.items()}

    return [
        weigh(mixer, index - 1) | weigh(mlp, index) for index, (mixer, mlp) in enumerate(by_layer)
    ]
