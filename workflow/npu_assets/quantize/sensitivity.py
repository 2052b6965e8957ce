"""Measuring which matrices of a 4-bit model need 8 bits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from npu_assets.base.progress import track
from npu_assets.models.architecture import Decoder
from npu_assets.models.families import PROJECTIONS
from npu_assets.models.tensors import Floats
from npu_assets.quantize.arithmetic import Workers, peaks, tiles
from npu_assets.quantize.bit_allocation import BLOCK, has_blocks
from npu_assets.quantize.forward import Forward, relative_error

_CACHED_ROWS = 16


def _coarse(weights: Floats, block_scales: bool) -> Floats:
    """A quick likeness of the 4-bit matrix."""
    size = BLOCK if has_blocks(weights.shape, 4, block_scales) else weights.shape[1]
    rounded = np.empty(weights.shape, np.float32)
    for rows in tiles(len(weights), _CACHED_ROWS):
        blocks = weights[rows].reshape(-1, size)
        scales = peaks(np.abs(blocks))[:, None] / 7.5 + 1e-12
        rounded[rows] = (np.rint(blocks / scales) * scales).reshape(-1, weights.shape[1])
    return rounded


@dataclass
class _Remembering(Forward):
    """For one sequence. What reads the stream is computed once, unless it is the `changed` one."""

    known: dict[str, Floats] = field(default_factory=dict)
    changed: str = ""

    def project(self, name: str, x: Floats) -> Floats:
        if name in ("o", "down", self.changed):
            return super().project(name, x)
        if name not in self.known:
            self.known[name] = super().project(name, x)
        return self.known[name]


def _harm(
    forward: Forward, states: Sequence[Floats], block_scales: bool, workers: Workers
) -> tuple[dict[str, float], list[Floats]]:
    """The error in the residual stream when each matrix alone has 4 bits; and the exact output."""

    def block(model: Forward, name: str, hidden: Floats) -> Floats:
        if name in ("q", "k", "v", "o"):
            return model.add("o", hidden, model.attend(hidden))
        return model.add("down", hidden, model.expand(hidden))

    models, each = [_Remembering(**vars(forward)) for _ in states], range(len(states))
    middles = workers.map(lambda i: block(models[i], "o", states[i]), each)
    outputs = workers.map(lambda i: block(models[i], "down", middles[i]), each)

    def measure(name: str) -> float:
        layer = forward.layer
        matrices = layer.matrices | {name: _coarse(layer.matrices[name], block_scales)}
        coarse = [replace(m, layer=replace(layer, matrices=matrices), changed=name) for m in models]
        ends = (states, middles) if name in ("q", "k", "v", "o") else (middles, outputs)
        runs = zip(coarse, *ends, strict=True)
        return sum(relative_error(y, block(model, name, x)) for model, x, y in runs)

    return dict(zip(PROJECTIONS, workers.map(measure, PROJECTIONS), strict=True)), outputs


def measure_harm(
    decoder: Decoder,
    forward: Callable[[int], Forward],
    states: Sequence[Floats],
    block_scales: bool,
    workers: Workers,
) -> list[dict[str, float]]:
    """For each matrix of each layer. `states` are a few embedded sequences."""
    harm = []
    for index in track(range(decoder.layers), "Measuring sensitivity"):
        errors, states = _harm(forward(index), states, block_scales, workers)
        harm.append(errors)
    return harm
