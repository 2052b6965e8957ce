"""A convolution or a dense layer is seen here as a matrix times rows of inputs, in any format."""

import base64
import hashlib
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from npu_assets.base.errors import BuildError
from npu_assets.boards.interface import Array
from npu_assets.boards.ranges import Rounding

_HIGHEST_CODE = 127


class Window(NamedTuple):
    """A window says how a convolution slides over the axes after the channels."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[Sequence[int]] | None
    """What is added before and after each axis. `None` keeps the size."""

    def view_patches(self, inputs: Array) -> Array:
        """Return a view with the axes batch, output positions, channel and kernel positions."""
        pairs = zip(self.kernel, self.dilations, strict=True)
        spans = [(size - 1) * dilation + 1 for size, dilation in pairs]
        pads = self.pads or [((span - 1) // 2, span // 2) for span in spans]
        padded = np.pad(inputs, np.array([(0, 0), (0, 0), *pads]))
        axes = tuple(range(2, inputs.ndim))
        windows = np.lib.stride_tricks.sliding_window_view(padded, spans, axes)
        steps = tuple(slice(None, None, step) for step in (1, 1, *self.strides, *self.dilations))
        return np.moveaxis(windows[steps], 1, inputs.ndim - 1)


class LinearLayer(Protocol):
    """A linear layer multiplies an activation with constant float weights."""

    @property
    def input_name(self) -> str:
        """The name of the activation that it reads."""

    @property
    def groups(self) -> int:
        """The number of groups of outputs, each with its own inputs."""

    @property
    def has_bias(self) -> bool:
        """Whether it has a constant bias, which can be corrected."""

    def read_matrix(self) -> Array:
        """Return the weights with a row for each output."""

    def view_rows(self, inputs: Array) -> tuple[Array, int]:
        """Return what the matrix is multiplied with, and how many leading axes count its rows."""


def sample_rows(layer: LinearLayer, inputs: Array, count: int, seed: int) -> Array:
    """Draw at most `count` of the rows that a layer makes of one activation."""
    rows, axes = layer.view_rows(inputs)
    chosen = np.random.default_rng(seed).permutation(math.prod(rows.shape[:axes]))[:count]
    return np.asarray(rows[np.unravel_index(chosen, rows.shape[:axes])].reshape(len(chosen), -1))


def digest_matrix(matrix: Array) -> str:
    """Identify weights by their content, whatever a graph calls them."""
    return hashlib.sha256(repr(matrix.shape).encode() + matrix.tobytes()).hexdigest()[:16]


def find_scales(matrix: Array) -> Array:
    """Return the step of each row's symmetric 8-bit grid, as a column."""
    return np.asarray(np.maximum(np.abs(matrix).max(axis=1, keepdims=True), 1e-12) / _HIGHEST_CODE)


def to_codes(matrix: Array, scales: Array) -> Array:
    """Round to the nearest 8-bit codes, without -128, which LiteRT forbids."""
    return np.asarray(np.rint(matrix / scales).clip(-_HIGHEST_CODE, _HIGHEST_CODE), np.int8)


def pack(values: Array) -> str:
    """Compress an array's bytes into text. Most are 0, 1 or -1, with no runs worth a search."""
    compressor = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
    return base64.b64encode(compressor.compress(values.tobytes()) + compressor.flush()).decode()


def _unpack(text: str, dtype: str, shape: tuple[int, ...]) -> Array:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(text), size + 1)
        return np.frombuffer(data, dtype).reshape(shape)
    except (ValueError, zlib.error) as error:
        raise BuildError(
            "The `rounding` of ranges.json is damaged. Copy the file again, or remove `ranges`."
        ) from error


class Correction(NamedTuple):
    """A correction holds what a layer gets in place of the nearest weights and its own bias."""

    weights: Array | None
    """These lie on the 8-bit grid, with a row for each output."""
    bias_shift: Array | None


def read_correction(layer: LinearLayer, roundings: Mapping[str, Rounding]) -> Correction:
    """Return what calibration chose for the layer's weights, if it has seen these very weights."""
    matrix, weights, bias_shift = layer.read_matrix(), None, None
    rounding = roundings.get(digest_matrix(matrix), Rounding())
    if rounding.steps:
        scales = find_scales(matrix)
        weights = (to_codes(matrix, scales) + _unpack(rounding.steps, "i1", matrix.shape)) * scales
    if rounding.bias_shift and layer.has_bias:
        bias_shift = _unpack(rounding.bias_shift, "<f4", matrix.shape[:1])
    return Correction(weights, bias_shift)
