"""8-bit weights are rounded by GPTQ, and each bias takes up the mean error that is left.

Both work from the float model's activations on the calibration samples.
"""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from npu_assets.base import progress
from npu_assets.boards.interface import Array
from npu_assets.boards.linear_layers import (
    LinearLayer,
    digest_matrix,
    find_scales,
    pack,
    sample_rows,
    to_codes,
)
from npu_assets.boards.ranges import Rounding
from npu_assets.quantize.arithmetic import Workers
from npu_assets.quantize.rounding import Gptq
from npu_assets.quantize.widths import INT8

_ROWS = 4096  # of each layer's inputs, over all samples
_FEWEST_ROWS = 16  # below it, the error of their mean costs more than the correction gains
_MAX_INPUTS = 8192  # the Hessian then takes 268 MB
_MAX_WEIGHTS = 600_000_000  # of a model; more would make ranges.json too large to read


def _round_with_gptq(matrix: Array, rows: Array) -> Array:
    rounded = Gptq([[rows]], Workers(1)).round(matrix, INT8)
    return np.asarray(rounded.codes * rounded.scales[:, None])


def _choose_rounding(layers: Sequence[LinearLayer], rows: Array, *, compensate: bool) -> Rounding:
    """Round the weights that `layers` share. A bias takes the mean, so GPTQ gets the rest."""
    matrix, groups = layers[0].read_matrix(), layers[0].groups
    scales, mean, rounding = find_scales(matrix), rows.mean(axis=0), Rounding()
    codes = nearest = to_codes(matrix, scales)
    has_bias = all(layer.has_bias for layer in layers)
    if compensate and groups == 1 and matrix.shape[1] <= _MAX_INPUTS:
        codes = to_codes(_round_with_gptq(matrix, rows - mean if has_bias else rows), scales)
        rounding.steps = pack(codes - nearest)
    if has_bias:
        errors = (matrix - codes * scales).reshape(groups, -1, matrix.shape[1])
        rounding.bias_shift = pack((errors @ mean.reshape(groups, -1, 1)).astype("<f4"))
    return rounding


def choose_roundings(
    layers: Sequence[LinearLayer], runs: Iterable[Mapping[str, Array]], count: int, scratch: Path
) -> dict[str, Rounding]:
    """Return the rounding of each matrix, by its digest.

    `runs` gives the layers' inputs for each of `count` samples. Their rows wait on disk.
    """
    users, sizes = defaultdict[str, list[LinearLayer]](list), {}
    for layer in layers:
        matrix = layer.read_matrix()
        digest = digest_matrix(matrix)
        sizes[digest] = matrix.shape
        if all(other.groups == layer.groups for other in users[digest]):
            users[digest].append(layer)
    compensate = sum(outputs * inputs for outputs, inputs in sizes.values()) <= _MAX_WEIGHTS
    with tempfile.TemporaryDirectory(dir=scratch) as folder, threadpool_limits(1):
        for number, activations in enumerate(runs):
            for digest, sharing in users.items():
                share = max(_ROWS // (count * len(sharing)), 1)
                with Path(folder, digest).open("ab") as file:
                    for layer in sharing:
                        sample_rows(layer, activations[layer.input_name], share, number).tofile(
                            file
                        )
        roundings = {}
        for digest in progress.track(sorted(users), "rounding weights"):
            width = sizes[digest][1] * users[digest][0].groups
            rows = np.fromfile(Path(folder, digest), np.float32).reshape(-1, width)
            if len(rows) >= _FEWEST_ROWS:
                roundings[digest] = _choose_rounding(users[digest], rows, compensate=compensate)
    return roundings
