"""This counts the activations that pass their static 16-bit range, on text not calibrated on.

At 4 bits the weights' own error can hide clipping from a limit on the KL divergence. The 8-bit KV
cache is not counted: it is meant to clip its rarest values, which buys precision for all others.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from npu_assets.bundle.results import Check, judge
from npu_assets.models.tensors import Floats
from npu_assets.quantize.quantized import read_activation_ranges
from npu_assets.validate.quantized_model import Run, read_head, run_layers

# A weighted mean of the cache's values has their range, and so passes it only where they do.
_CACHE_RANGED = "attended"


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

    def add(self, other: "Clipping") -> None:
        """Take in what another sequence of the same text did."""
        self.count += other.count
        if other.overshoot > self.overshoot:
            self.overshoot, self.activation = other.overshoot, other.activation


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
    found = {name: Clipping() for name in texts}
    owners = [found[name] for name, sequences in texts.items() for _ in sequences]
    tallies = [Clipping() for _ in owners]  # one for each sequence, since threads share none
    sequences = chain.from_iterable(texts.values())
    runs = [
        Run(ids, partial(_LayerProbe, own)) for ids, own in zip(sequences, tallies, strict=True)
    ]
    states = run_layers(quantized, runs, context_length, threads, "Counting clipped activations")
    max_logit = read_activation_ranges(quantized / "head.safetensors")["head"]
    with threadpool_limits(threads):
        for _, head in read_head(quantized):
            for tally, normed in zip(tallies, states, strict=True):
                tally.observe("the logits", normed @ head.T, max_logit)
    for owner, tally in zip(owners, tallies, strict=True):
        owner.add(tally)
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
