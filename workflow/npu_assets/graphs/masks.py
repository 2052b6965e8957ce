"""A graph's attention mask, and what the graph derives from it so that no runtime need feed it."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npu_assets.graphs.qdq import CLOSED_UNIT_INTERVAL, Encoding, Graph, Tensor
from npu_assets.qnn.tensor_names import MASK

_VISIBLE = 65535
# This is fine enough to hold 1 exactly, and takes a hidden position to some value below 0.
_SHIFTED_MASK = Encoding(1 / 512, 60000)


class Masks:
    """These are the masks of one graph. A derived one is added when it is first asked for.

    A mask is [1, 1, window, context]. Its columns are the KV cache's slots, and then the window.
    """

    def __init__(self, graph: Graph, window: int, context_length: int, encoding: Encoding) -> None:
        self._graph, self._window, self._encoding = graph, window, encoding
        self.context_length = context_length
        self._slots = context_length - window
        self.causal = graph.input(MASK, [1, 1, window, context_length], encoding)
        """The runtime feeds this mask."""
        self._sliding: dict[int, Tensor] = {}

    @cached_property
    def real_rows(self) -> Tensor | None:
        """A tensor [1, window, 1] that is 1 for a token and 0 for padding. One token needs none.

        Both runtimes hide everything from a row of padding, even the window's first token.
        """
        if self._window == 1:
            return None
        graph = self._graph
        first_column = graph.slice(self.causal, 3, self._slots, self._slots + 1)
        shifted = graph.op("Add", [first_column, graph.number(1)], _SHIFTED_MASK)
        return graph.reshape(graph.op("Relu", [shifted], CLOSED_UNIT_INTERVAL), 1, self._window, 1)

    def get_sliding(self, sliding_window: int) -> Tensor:
        """Return the mask under which a token sees only the last `sliding_window` positions."""
        if sliding_window not in self._sliding:
            self._sliding[sliding_window] = self._derive_sliding(sliding_window)
        return self._sliding[sliding_window]

    def _derive_sliding(self, sliding_window: int) -> Tensor:
        """Token i lies in slot i. So a slot is too old if one far enough after it is in use."""
        graph, window, context = self._graph, self._window, self.context_length
        first_row = graph.slice(self.causal, 2, 0, 1) if window > 1 else self.causal
        # A Slice would also take the window out, but with the Concat it compiles wrongly.
        used = self._intersect(first_row, self._constant("slots", np.arange(context) < self._slots))
        beyond = self._constant(f"beyond_{sliding_window}", np.zeros(sliding_window))
        used = graph.concat([used, beyond], 3)
        distances = (max(sliding_window - 1 - row, 0) for row in range(window))
        too_old = graph.concat([graph.slice(used, 3, at, at + context) for at in distances], 2)
        recent = graph.op("Sub", [self._constant("hidden", np.zeros(1)), too_old], self._encoding)
        mask = self._intersect(self.causal, recent)
        if sliding_window >= window:
            return mask
        ages = np.arange(self._slots, context)[:, None] - np.arange(context)
        is_near = (ages < sliding_window) | (np.arange(context) < self._slots)
        return self._intersect(mask, self._constant(f"near_{sliding_window}", is_near))

    def _intersect(self, first: Tensor, second: Tensor) -> Tensor:
        return self._graph.op("Min", [first, second], self._encoding)

    def _constant(self, name: str, is_visible: NDArray[Any]) -> Tensor:
        codes = np.where(is_visible, _VISIBLE, 0).astype(np.uint16)
        shaped = codes.reshape(1, 1, -1, codes.shape[-1])
        return self._graph.constant(f"mask_{self._window}_{name}", shaped, self._encoding)
