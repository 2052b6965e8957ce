"""The peer at four bits: llama.cpp's Q4_0, simulated with float activations and cache."""

from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

import numpy as np

from npu_assets.models.reference import float_logits
from npu_assets.models.tensors import ALL, EMBEDDING, HEAD, Floats
from npu_assets.models.weights import Weights

_BLOCK = 32


def _rounded(weights: Floats, bits: int) -> Floats:
    """Q4_0 puts a block's extreme value at -8; Q8_0 its magnitude at 127. Scales are float16."""
    blocks = weights.reshape(-1, _BLOCK)
    extreme = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1, keepdims=True), axis=1)
    scales = extreme / -8 if bits == 4 else np.abs(extreme) / 127
    codes = np.rint(np.divide(blocks, scales, out=np.zeros_like(blocks), where=scales != 0))
    codes = np.minimum(codes, 7) if bits == 4 else codes
    return np.asarray(codes * scales.astype(np.float16), np.float32).reshape(weights.shape)


def logits(checkpoint: Path, windows: Sequence[Sequence[int]]) -> Floats:
    """The layers at Q4_0, and the embedding and head at Q8_0."""
    exact = Weights.read

    def read(self: Weights, name: str, rows: slice = ALL) -> Floats:
        values = exact(self, name, rows)
        return (
            _rounded(values, 8 if name in (EMBEDDING, HEAD) else 4) if values.ndim > 1 else values
        )

    rows = [range(len(window)) for window in windows]
    with patch.object(Weights, "read", read):
        return np.concatenate(float_logits(checkpoint, windows, rows, len(windows[0])))
