"""Frame quantisation: a few extra inputs that let 4-bit weights land between their own steps.

A matrix's inputs are rotated in tiles of 32, which makes its weights nearly Gaussian. Each group of
rotated inputs then gets one more: a fixed weighted sum of the group. That input's 4-bit weight, the
offset, shifts the whole group's grid, and of its 16 values the one that fits best is kept.

The NPU sees a plain matrix with a scale for each output. For the same bytes its error is a quarter
below that of block scales, which choose among only three or four useful steps with each byte.
"""

from functools import cache

import numpy as np

from npu_assets.models.tensors import Floats
from npu_assets.quantize.rotation import rotate
from npu_assets.quantize.widths import TILE

FRAMED = "_framed"
"""After a matrix's name, this names the activation that its frame makes."""

# In thousandths of a step, the shift of each weight of a group for each unit of its offset. Their
# sizes were fitted to standard normal weights by alternating least squares, from random starts.
# Their signs keep the frame's entries small, so that no outlier input makes a large sum.
_SHIFTS = {
    2: "-438 -630",
    4: "-500 -566 741 -631",
    8: "-380 306 -455 -441 -243 -497 -358 416",
    16: "298 -364 -288 346 -200 -447 445 157 -391 402 -209 251 -422 -299 -345 -486",
    32: "-395 425 -285 -339 -449 -345 -472 -258 -374 219 -289 186 263 -311 -162 361"
    " -351 -450 223 457 391 176 -324 317 212 -253 -308 389 281 -184 426 -196",
}
_OFFSETS = np.arange(-8, 8, dtype=np.float32)


@cache
def _read_shifts(group: int) -> Floats:
    return np.array(_SHIFTS[group].split(), np.float32) / np.float32(1000)


@cache
def make_frame(group: int) -> Floats:
    """Return the matrix that takes a tile of inputs to its rotated inputs and its groups' sums."""
    sums = np.kron(np.eye(TILE // group, dtype=np.float32), _read_shifts(group)[:, None])
    rotation = rotate(np.eye(TILE, dtype=np.float32))
    return np.hstack([rotation, rotation @ sums])


def apply_frame(x: Floats, group: int) -> Floats:
    """Return the inputs that the NPU's matrix gets, from the model's own [tokens, channels]."""
    return (x.reshape(-1, TILE) @ make_frame(group)).reshape(len(x), -1)


def measure_frame_gain(group: int) -> float:
    """Return a bound on a frame's outputs, in times the norm of its inputs."""
    return float(np.linalg.norm(make_frame(group), axis=0).max())


def round_group(targets: Floats, metric: Floats) -> tuple[Floats, Floats, Floats]:
    """Round one group of rotated inputs [group, outputs], whose weights are given in steps.

    The cost of an error is the squared norm of its product with `metric`. Return the codes, each
    output's offset, and the weights that the two stand for together.
    """
    shifts = _read_shifts(len(targets))[:, None]
    errors = targets - _OFFSETS[:, None, None] * shifts
    candidates = np.rint(errors)
    errors -= candidates.clip(-8, 7, out=candidates)
    weighted = np.matmul(metric, errors, out=candidates)
    offsets = _OFFSETS[np.einsum("kgo,kgo->ko", weighted, weighted).argmin(axis=0)]
    shifted = offsets * shifts
    codes = np.rint(targets - shifted).clip(-8, 7)
    return codes, offsets, codes + shifted
