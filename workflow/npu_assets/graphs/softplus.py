"""Softplus from other operators, since the NPU's own is up to 9% off."""

import numpy as np

from npu_assets.graphs.qdq import (
    CLOSED_UNIT_INTERVAL,
    SIGNED_UNIT_INTERVAL,
    Encoding,
    Graph,
    Tensor,
)
from npu_assets.models.tensors import Floats

LOGARITHMS = Encoding(16 / 65535, 65535)
"""This holds the logarithms of the unit interval. It saturates where 16 bits hold nothing more."""

# log(1 + e) / e from 0 to 1, highest power first (Abramowitz and Stegun, 4.1.43).
_LOG1P_RATIO = (0.03215845, -0.13606275, 0.28947478, -0.49190896, 0.99949556)
# With a larger share, any positive input saturates the result, since softplus(0) is 0.69.
_LARGEST_SHARE = 1.5


def _emit_log1p_ratio(graph: Graph, e: Tensor) -> Tensor:
    result = graph.number(_LOG1P_RATIO[0])
    for coefficient in _LOG1P_RATIO[1:]:
        product = graph.op("Mul", [e, result], SIGNED_UNIT_INTERVAL)
        result = graph.op("Add", [product, graph.number(coefficient)], SIGNED_UNIT_INTERVAL)
    return result


def _emit_product(graph: Graph, name: str, x: Tensor, factors: Floats) -> Tensor:
    """Factors of very different sizes are rounded up to one grid, and a first Mul corrects that."""
    grid = Encoding(float(factors.max()) / 65534, 0)
    rounded = np.ceil(factors / grid.scale) * grid.scale
    corrections = graph.real_constant(f"{name}_fine", factors / rounded, CLOSED_UNIT_INTERVAL)
    corrected = graph.op("Mul", [x, corrections], x.encoding)
    coarse = graph.real_constant(f"{name}_coarse", rounded, grid)
    return graph.op("Mul", [corrected, coarse], CLOSED_UNIT_INTERVAL)


def emit_scaled_softplus(
    graph: Graph, name: str, x: Tensor, factors: Floats, encoding: Encoding
) -> Tensor:
    """Emit factors * softplus(x), in an encoding that has 0 at one end and the factors' sign.

    Softplus is relu(x) + e * log(1 + e) / e, with e = exp(-|x|). A factor goes into the exponent of
    the first e, so a large factor does not magnify the rounding of a small softplus.
    """
    unit = CLOSED_UNIT_INTERVAL
    far_end = encoding.scale * (65535 - 2 * encoding.zero_point)
    shares = np.maximum(factors / far_end, 1e-9)
    magnitude = graph.op("Abs", [x], x.encoding)
    e = graph.op("Exp", [graph.op("Mul", [magnitude, graph.number(-1)], LOGARITHMS)], unit)
    log_shares = graph.real_constant(f"{name}_log", np.log(shares))
    scaled_e = graph.op("Exp", [graph.op("Sub", [log_shares, magnitude], LOGARITHMS)], unit)
    curved = graph.op("Mul", [scaled_e, _emit_log1p_ratio(graph, e)], unit)
    positive = graph.op("Relu", [x], x.encoding)
    straight = _emit_product(graph, name, positive, np.minimum(shares, _LARGEST_SHARE))
    total = graph.op("Add", [straight, curved], unit)
    return graph.op("Mul", [total, graph.number(far_end)], encoding)
