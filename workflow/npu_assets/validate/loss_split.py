"""This measures where a model's loss comes from, by quantising one thing at a time."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from npu_assets.llm.divergence import kl_divergence
from npu_assets.models.tensors import Floats
from npu_assets.models.weights import Weights
from npu_assets.quantize.numpy_ops import Probe
from npu_assets.quantize.ranges import list_kv_cache_grids, make_grid_probe
from npu_assets.quantize.rotation import read_rotated_head
from npu_assets.validate.quantized_model import Run, read_head, run_layers

_POSITIONS = 128


def _round_nothing(index: int, ranges: Mapping[str, float]) -> Probe:
    return make_grid_probe({})


def _round_kv_cache(index: int, ranges: Mapping[str, float]) -> Probe:
    return make_grid_probe(list_kv_cache_grids(ranges))


def _round_activations(index: int, ranges: Mapping[str, float]) -> Probe:
    """What attention gives has the cache's range, so its clipping counts as the cache's."""
    return make_grid_probe({name: (ranges[name], 32767) for name in ranges.keys() - {"attended"}})


def measure_loss_split(
    quantized: Path,
    checkpoint: Path,
    tokens: Sequence[int],
    float_logits: Floats,
    context_length: int,
    threads: int,
) -> dict[str, float]:
    """Return the mean KL divergence that each source of error causes on the start of a text.

    The layers' weights are held against the float model. Each other source is added to those
    weights alone, and held against them. The parts then roughly add up to the twin's loss.
    """
    probes = _round_nothing, _round_kv_cache, _round_activations
    runs = [Run(tokens[:_POSITIONS], probe) for probe in probes]
    states = np.stack(run_layers(quantized, runs, context_length, threads, "Splitting the loss"))
    weights, wanted = Weights(checkpoint), float_logits[:_POSITIONS]
    logits = np.empty((len(runs), *wanted.shape), np.float32)
    by_quantized_head = np.empty_like(wanted)
    with threadpool_limits(threads):
        for rows, head in read_head(quantized):
            logits[..., rows] = states @ read_rotated_head(weights, rows).T
            by_quantized_head[:, rows] = states[0] @ head.T
    plain, with_kv_cache, with_activations = logits
    pairs = {
        "weights": (wanted, plain),
        "head": (plain, by_quantized_head),
        "kv_cache": (plain, with_kv_cache),
        "activations": (plain, with_activations),
    }
    return {source: float(kl_divergence(*pair).mean()) for source, pair in pairs.items()}
