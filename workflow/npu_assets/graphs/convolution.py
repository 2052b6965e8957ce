"""The operators of a causal depthwise convolution, whose state is its last inputs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from npu_assets.graphs.qdq import (
    CLOSED_UNIT_INTERVAL,
    SIGNED_UNIT_INTERVAL,
    Graph,
    Tensor,
    uint16_encoding,
)
from npu_assets.qnn.tensor_names import name_state
from npu_assets.quantize.quantized import QuantizedLayer

_IDLE_SHAPE = (1, 1, 1, 1)
# Each token's channels are folded into this many rows. As one row, they fill an eighth of each of
# the NPU's tiles, and Qwen3.5's spill.
_FOLDS = 8


@dataclass
class ConvolutionEmitter:
    """This adds the convolution of layer `index` to `graph`."""

    graph: Graph
    window: int
    index: int
    layer: QuantizedLayer
    real_rows: Tensor | None

    def __post_init__(self) -> None:
        self._kernel = self.layer.parameters["conv_kernel"][:, 0].T

    def emit(self, x: Tensor, outputs: Mapping[str, int]) -> list[Tensor]:
        """Convolve `x`, [1, window, channels], and give each run of `outputs` its own range."""
        graph, (taps, channels) = self.graph, self._kernel.shape
        state_in, state_out = name_state("conv", self.index)
        shape = [1, taps - 1, channels]
        inputs = graph.input(state_in, shape, x.encoding), x
        results, kept, start = [], [], 0
        for name, size in outputs.items():
            span, folds = slice(start, start + size), math.gcd(size, _FOLDS)
            pieces = [
                t if size == channels else graph.slice(t, 2, start, span.stop) for t in inputs
            ]
            rows = graph.concat([graph.reshape(t, 1, -1, folds, size // folds) for t in pieces], 1)
            results.append(graph.reshape(self._add_up_taps(name, rows, span, folds), 1, -1, size))
            kept.append(graph.reshape(self._select_last_rows(rows), 1, -1, size))
            start += size
        graph.output(graph.concat(kept, 2), state_out, shape)
        return results

    def emit_idle_recurrent_state(self) -> None:
        """Add a recurrent state of one number. Genie drops a convolution's state that has none."""
        graph, (state_in, state_out) = self.graph, name_state("recurrent", self.index)
        idle = graph.input(state_in, _IDLE_SHAPE, SIGNED_UNIT_INTERVAL)
        halved = graph.op("Mul", [idle, graph.number(0.5)], idle.encoding)
        graph.output(halved, state_out, _IDLE_SHAPE)

    def _add_up_taps(self, name: str, rows: Tensor, span: slice, folds: int) -> Tensor:
        graph, stem, terms = self.graph, f"layer_{self.index}_{name}_conv", []
        encoding = uint16_encoding(self.layer.activation_ranges[f"{name}_convolved"])
        for tap, weights in enumerate(self._kernel[:, span]):
            shifted = graph.slice(rows, 1, tap, tap + self.window)
            factors = graph.real_constant(f"{stem}_{tap}", weights.reshape(folds, -1))
            terms.append(graph.op("Mul", [shifted, factors], encoding))
        if (bias := self.layer.parameters.get("conv_bias")) is not None:
            terms.append(graph.real_constant(f"{stem}_bias", bias[span].reshape(folds, -1)))
        total = terms[0]
        for term in terms[1:]:
            total = graph.op("Add", [total, term], encoding)
        return total

    @cached_property
    def _last_token(self) -> Tensor | None:
        """This is 1 in the row of the last token, which padding may follow, and 0 in all others."""
        graph, window = self.graph, self.window
        if self.real_rows is None:
            return None
        real = graph.reshape(self.real_rows, 1, window, 1, 1)
        leading, following = graph.slice(real, 1, 0, window - 1), graph.slice(real, 1, 1, window)
        before_padding = graph.op("Sub", [leading, following], CLOSED_UNIT_INTERVAL)
        return graph.concat([before_padding, graph.slice(real, 1, window - 1, window)], 1)

    def _select_last_rows(self, rows: Tensor) -> Tensor:
        """Return the rows that end at the last token."""
        graph, taps = self.graph, len(self._kernel)
        if self._last_token is None:
            return graph.slice(rows, 1, 1, taps)
        kept = []
        for tap in range(1, taps):
            shifted = graph.slice(rows, 1, tap, tap + self.window)
            picked = graph.op("Mul", [shifted, self._last_token], rows.encoding)
            kept.append(graph.op("ReduceSum", [picked, graph.integers(1)], rows.encoding))
        return graph.concat(kept, 1)
