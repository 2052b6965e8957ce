"""The operators of a causal depthwise convolution, whose state is its last inputs."""

from collections.abc import Mapping
from dataclasses import dataclass

from npu_assets.graphs.qdq import (
    CLOSED_UNIT_INTERVAL,
    SIGNED_UNIT_INTERVAL,
    Encoding,
    Graph,
    Tensor,
    uint16_encoding,
)
from npu_assets.qnn.tensor_names import name_state
from npu_assets.quantize.quantized import QuantizedLayer

_IDLE_SHAPE = (1, 1, 1, 1)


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
        rows = graph.concat([graph.input(state_in, shape, x.encoding), x], 1)
        results, start = [], 0
        for name, size in outputs.items():
            some = rows if size == channels else graph.slice(rows, 2, start, start + size)
            encoding = uint16_encoding(self.layer.activation_ranges[f"{name}_convolved"])
            results.append(self._add_up_taps(name, some, slice(start, start + size), encoding))
            start += size
        graph.output(self._select_last_rows(rows), state_out, shape)
        return results

    def emit_idle_recurrent_state(self) -> None:
        """Add a recurrent state of one number. Genie drops a convolution's state that has none."""
        graph, (state_in, state_out) = self.graph, name_state("recurrent", self.index)
        idle = graph.input(state_in, _IDLE_SHAPE, SIGNED_UNIT_INTERVAL)
        halved = graph.op("Mul", [idle, graph.number(0.5)], idle.encoding)
        graph.output(halved, state_out, _IDLE_SHAPE)

    def _add_up_taps(self, name: str, rows: Tensor, channels: slice, encoding: Encoding) -> Tensor:
        graph, stem, terms = self.graph, f"layer_{self.index}_{name}_conv", []
        for tap, weights in enumerate(self._kernel[:, channels]):
            shifted = graph.slice(rows, 1, tap, tap + self.window)
            factors = graph.real_constant(f"{stem}_{tap}", weights)
            terms.append(graph.op("Mul", [shifted, factors], encoding))
        if (bias := self.layer.parameters.get("conv_bias")) is not None:
            terms.append(graph.real_constant(f"{stem}_bias", bias[channels]))
        total = terms[0]
        for term in terms[1:]:
            total = graph.op("Add", [total, term], encoding)
        return total

    def _select_last_rows(self, rows: Tensor) -> Tensor:
        """Return the rows that end at the last token. Padding may follow it."""
        graph, window, taps = self.graph, self.window, len(self._kernel)
        if self.real_rows is None:
            return graph.slice(rows, 1, 1, taps)
        leading = graph.slice(self.real_rows, 1, 0, window - 1)
        following = graph.slice(self.real_rows, 1, 1, window)
        before_padding = graph.op("Sub", [leading, following], CLOSED_UNIT_INTERVAL)
        is_last = graph.concat(
            [before_padding, graph.slice(self.real_rows, 1, window - 1, window)], 1
        )
        kept = []
        for tap in range(1, taps):
            shifted = graph.slice(rows, 1, tap, tap + window)
            picked = graph.op("Mul", [shifted, is_last], rows.encoding)
            kept.append(graph.op("ReduceSum", [picked, graph.integers(1)], rows.encoding))
        return graph.concat(kept, 1)
