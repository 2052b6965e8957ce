"""This counts the activations that pass their static 16-bit range, on text not calibrated on.

At 4 bits the weights' own error can hide clipping from a limit on the KL divergence. The 8-bit KV
cache is not counted: it is meant to clip its rarest values, which buys precision for all others.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from npu_assets.base.progress import track
from npu_assets.bundle.results import Check, judge
from npu_assets.models.architecture import read_decoder
from npu_assets.models.blocks.layer import make_blocks, run_layer
from npu_assets.models.functions import rms_norm
from npu_assets.models.reference import make_rope_tables
from npu_assets.models.tensors import Floats
from npu_assets.models.weights import Layer
from npu_assets.quantize.arithmetic import split_into_tiles
from npu_assets.quantize.numpy_ops import NumpyOps
from npu_assets.quantize.quantized import QuantizedLayer

# A weighted mean of the cache's values has their range, and so passes it only where they do.
_CACHE_RANGED = "attended"
_HEAD_ROWS = 4096


@dataclass
class Clipping:
    """This records what one text does to the activation ranges."""

    count: int = 0
    """The number of values outside their range."""
    overshoot: float = 0.0
    """The largest ratio of a value to its range. Below 1, nothing is clipped."""
    activation: str = ""
    """The activation that has that ratio."""

    def observe(self, activation: str, values: Floats, max_abs: float) -> None:
        """Take in some values of an activation whose range is [-max_abs, max_abs]."""
        overshoot = max(float(values.max()), -float(values.min())) / max_abs
        if overshoot > 1:
            self.count += int(np.count_nonzero(np.abs(values) > max_abs))
        if overshoot > self.overshoot:
            self.overshoot, self.activation = overshoot, activation


@dataclass
class _LayerProbe:
    """This holds one sequence's activations in one layer against their ranges, and changes none."""

    clipping: Clipping
    layer: int
    ranges: Mapping[str, float]

    def __call__(self, name: str, values: Floats) -> Floats:
        if name in self.ranges and name != _CACHE_RANGED:
            unmasked = np.tril(values) if name == "scores" else values
            self.clipping.observe(f"`{name}` in layer {self.layer}", unmasked, self.ranges[name])
        return values


def measure_clipping(
    quantized: Path, texts: Mapping[str, Sequence[list[int]]], context_length: int, threads: int = 1
) -> dict[str, Clipping]:
    """Run the quantised weights with float activations over each text's sequences."""
    decoder = read_decoder(quantized)
    found = {name: Clipping() for name in texts}
    table = QuantizedLayer.load(quantized / "embedding.safetensors").matrices["embedding"]
    states = {
        name: [table.codes[ids] * table.scales[ids, None] for ids in sequences]
        for name, sequences in texts.items()
    }
    del table

    def measure_layer(index: int, layer: Layer, saved: QuantizedLayer, name: str) -> None:
        spec, groups = decoder.specs[index], saved.groups
        probe = _LayerProbe(found[name], index, saved.activation_ranges)
        ops = NumpyOps(decoder, spec, layer, *make_rope_tables(spec, context_length), probe, groups)
        states[name] = [
            run_layer(make_blocks(decoder, index), ops, hidden) for hidden in states[name]
        ]

    def measure_head(weights: Floats, max_abs: float, name: str) -> None:
        for hidden in states[name]:
            found[name].observe(
                "the logits", rms_norm(hidden, decoder.epsilon) @ weights.T, max_abs
            )

    with threadpool_limits(1), ThreadPoolExecutor(threads) as pool:
        for index in track(range(decoder.layers), "Counting clipped activations"):
            saved = QuantizedLayer.load(quantized / f"layer_{index}.safetensors")
            matrices = {name: matrix.dequantize() for name, matrix in saved.matrices.items()}
            layer = Layer(matrices, saved.biases, saved.norm_weights, saved.parameters)
            list(pool.map(partial(measure_layer, index, layer, saved), texts))
        head = QuantizedLayer.load(quantized / "head.safetensors")
        for rows in split_into_tiles(decoder.vocab_size, _HEAD_ROWS):
            weights = head.matrices["head"].rows(rows).dequantize()
            list(pool.map(partial(measure_head, weights, head.activation_ranges["head"]), texts))
    return found


def _describe(text: str, clipping: Clipping) -> str:
    return (
        f"On {text}, {clipping.activation} reaches {clipping.overshoot:.2f} times its range"
        f" (clipped values: {clipping.count})."
    )


def check_clipping(found: Mapping[str, Clipping], max_overshoot: float) -> Check:
    """Fail if a value is over `max_overshoot` times its range, and warn of any lesser clipping."""
    worst_first = sorted(found.items(), key=lambda item: -item[1].overshoot)
    described = [_describe(text, clipping) for text, clipping in worst_first if clipping.count]
    metrics = {
        "texts": {text: asdict(clipping) for text, clipping in found.items()},
        "max_overshoot": max_overshoot,
    }
    overshoot = worst_first[0][1].overshoot
    if not described:
        success = (
            f"No 16-bit activation is clipped; the largest fills {overshoot:.0%} of its range."
        )
        return judge("clipping", "twin", [], success, metrics=metrics)
    summary = (
        f"Activations are clipped on {len(described)} of {len(found)} texts. Add such text to"
        f" `calibration`. validation.max_overshoot allows {max_overshoot:g} times the range."
    )
    check = judge("clipping", "twin", [summary, *described], "", metrics=metrics)
    if overshoot <= max_overshoot:
        check.status = "warning"
    return check
