"""Choosing the integers of a weight matrix."""

from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_assets.models.tensors import Floats
from npu_assets.quantize.arithmetic import (
    Workers,
    copy_transposed,
    round_and_saturate,
    split_into_tiles,
)
from npu_assets.quantize.frames.frame import read_frame
from npu_assets.quantize.frames.search import FrameSearch, Tile
from npu_assets.quantize.quantized import QuantizedMatrix
from npu_assets.quantize.rotation import rotate, unrotate
from npu_assets.quantize.scales import choose_frame_scales, choose_int4_scales, choose_int8_scales
from npu_assets.quantize.widths import TILE, Width

_TINY = 1e-12
_FEEDBACK_COLUMNS = 128
_GATHERED_ROWS = 16  # reordering a few at a time is faster than np.ix_
_FEW_TOKENS = 0.6  # times the channels. Below it, a regression is cheaper among the tokens
# Both are times the mean input power, and times channels over tokens: the fewer the tokens, the
# less their statistics are trusted. A prediction overfits far sooner than a rounding does.
_ROUNDING_DAMPING = 1.2
_PREDICTION_DAMPING = 24
# Times each unrotated channel's own power: so much for text of another kind than the calibration's,
# and so much more times channels over tokens.
_SHRINKAGE, _SHRINKAGE_FOR_FEW_TOKENS = 0.5, 1.5
_LEAST_DAMPING = 1e-3


def round_to_int8(weights: Floats) -> QuantizedMatrix:
    """Round to the nearest 8-bit weights, with a scale for each output."""
    scales = choose_int8_scales(weights)
    return QuantizedMatrix(np.rint(weights / scales[:, None]).astype(np.int8), scales, 8)


def _cholesky(hessian: Floats, order: NDArray[np.intp], damping: float) -> Floats:
    """The lower factor of the reordered, damped matrix."""
    from scipy import linalg  # slow to load, and most who import this module round to nearest

    while True:
        damped = np.empty_like(hessian)
        for rows in split_into_tiles(len(hessian), _GATHERED_ROWS):
            hessian[order[rows]].take(order, axis=1, out=damped[rows], mode="clip")
        damped[np.diag_indices(len(hessian))] += damping * hessian.diagonal().mean() + _TINY
        try:
            upper: Floats = linalg.cholesky(damped.T, overwrite_a=True, check_finite=False)
        except linalg.LinAlgError:
            damping *= 4
        else:
            return upper.T


def _shrink_to_unrotated_diagonal(hessian: Floats, strength: float) -> Floats:
    """Damp each channel of the original residual stream in proportion to its own power.

    A few outlier channels make up most of the mean power. Damping by that mean would drown all that
    the others share, and still leave the outliers' errors too cheap.
    """
    powers = unrotate(copy_transposed(unrotate(hessian))).diagonal()
    prior = rotate(copy_transposed(rotate(np.diag(strength * powers))))
    return hessian + prior


class _Factors(NamedTuple):
    """These are a Hessian's LDL factors, with the inputs in some order."""

    feedback: Floats
    """How much of each later input's error an input makes up for."""
    importance: Floats
    """What an error of each input still costs after that."""

    @classmethod
    def of(cls, lower: Floats) -> "_Factors":
        pivots = lower.diagonal().copy()
        lower /= pivots
        return cls(lower.T, np.square(pivots / pivots.max()))


class Gptq:
    """GPTQ rounds input channels one by one, largest first, and the rest make up for each error.

    This is its LDL form, which needs one Cholesky factor and no inverse. A batch holds
    inputs [tokens, channels] and may hold a shortfall: what the outputs lack against the float
    model's, or the inputs against its inputs. Ridge regression predicts that from the inputs.
    With `shrink`, the inputs are the rotated residual stream, and are damped in its original basis.
    """

    def __init__(
        self, batches: Iterable[Sequence[Floats]], workers: Workers, *, shrink: bool = False
    ) -> None:
        self._workers = workers
        sums: list[Floats] = []
        held: list[Sequence[Floats]] = []
        tokens = 0
        for batch in batches:
            x = batch[0]
            tokens += len(x)
            sums = sums or [np.zeros((y.shape[1], x.shape[1]), np.float32) for y in batch]
            workers.add_gram(sums[0], x)
            if len(batch) > 1:
                held.append(batch)
            while held and tokens > _FEW_TOKENS * x.shape[1]:
                inputs, shortfall = held.pop(0)
                workers.add_product(sums[1], shortfall.T, inputs)
        hessian = sums.pop(0)
        workers.mirror(hessian)
        self._order = np.argsort(hessian.diagonal(), kind="stable")
        channels_per_token = len(hessian) / tokens
        self._prediction = sums[0] if sums else None
        prediction_damping = channels_per_token * _PREDICTION_DAMPING
        if held:
            self._regress_among_tokens(held, prediction_damping, sums[0])
        elif sums:
            self._solve(_cholesky(hessian, self._order, prediction_damping), self._order, sums[0])
        self._hessian, self._damping = hessian, channels_per_token * _ROUNDING_DAMPING
        if shrink:
            strength = _SHRINKAGE + _SHRINKAGE_FOR_FEW_TOKENS * channels_per_token
            self._hessian = _shrink_to_unrotated_diagonal(hessian, strength)
            self._damping = _LEAST_DAMPING

    @cached_property
    def _by_size(self) -> _Factors:
        return _Factors.of(_cholesky(self._hessian, self._order, self._damping))

    @cached_property
    def _in_tiles(self) -> _Factors:
        rotated = rotate(copy_transposed(rotate(self._hessian, TILE)), TILE)
        return _Factors.of(_cholesky(rotated, np.arange(len(rotated)), self._damping))

    def _regress_among_tokens(
        self, batches: list[Sequence[Floats]], damping: float, prediction: Floats
    ) -> None:
        """S'X(X'X + d)^-1 is S'(XX' + d)^-1 X, whose matrix has a row for each token."""
        x, shortfall = (np.concatenate(arrays) for arrays in zip(*batches, strict=True))
        batches.clear()
        kernel, order = np.zeros((len(x), len(x)), np.float32), np.arange(len(x))
        self._workers.add_gram(kernel, x.T)
        self._workers.mirror(kernel)
        lower = _cholesky(kernel, order, damping * len(x) / x.shape[1])
        self._solve(lower, order, shortfall.T)
        self._workers.add_product(prediction, shortfall.T, x)

    def _solve(self, lower: Floats, order: NDArray[np.intp], moments: Floats) -> None:
        """Solve the ridge regression, in place."""
        from scipy import linalg

        def solve(rows: slice) -> None:
            ordered = moments[rows][:, order].T
            solved = linalg.cho_solve((lower.T, False), ordered, check_finite=False)
            moments[rows][:, order] = solved.T

        self._workers.map(solve, split_into_tiles(len(moments)))

    def correct_for_outputs(self, weights: Floats) -> Floats:
        """Return weights that make up for the predictable part of a shortfall in their outputs."""
        return weights if self._prediction is None else weights + self._prediction

    def correct_for_inputs(self, weights: Floats) -> Floats:
        """Return weights that make up for the predictable part of a shortfall in their inputs."""
        if self._prediction is None:
            return weights
        result = weights.copy()
        self._workers.add_product(result, weights, self._prediction)
        return result

    def round(self, weights: Floats, width: Width) -> QuantizedMatrix:
        """Choose the scales, and then the codes."""
        if not width.group:
            return self._round_by_input(weights, width.bits)
        search = FrameSearch(read_frame(width.group))
        round_rows = partial(_round_into_frame, self._in_tiles, search)
        parts = [weights[rows] for rows in split_into_tiles(len(weights))]
        return QuantizedMatrix.stack(self._workers.map(round_rows, parts))

    def _round_by_input(self, weights: Floats, bits: int) -> QuantizedMatrix:
        feedback, importance = self._by_size
        if bits == 8:
            scales = choose_int8_scales(weights)
        else:
            scales = choose_int4_scales(weights, importance[np.argsort(self._order)])
        # A row of `errors` holds an input's weights until it is rounded, and its error after.
        errors = copy_transposed(weights)[self._order]
        codes = np.empty(errors.shape, np.int8)
        for span in reversed(split_into_tiles(len(errors), _FEEDBACK_COLUMNS)):
            wanted = errors[span].copy()
            self._workers.add_product(
                wanted.T, errors[span.stop :].T, feedback[span, span.stop :].T
            )
            for i in reversed(range(span.start, span.stop)):
                done = slice(i + 1, span.stop)
                target = wanted[i - span.start] + feedback[i, done] @ errors[done]
                codes[self._order[i]] = rounded = round_and_saturate(target / scales, bits)
                errors[i] -= rounded * scales
        return QuantizedMatrix(copy_transposed(codes), scales, bits)


def _round_into_frame(factors: _Factors, search: FrameSearch, weights: Floats) -> QuantizedMatrix:
    """This is GPTQ by tiles: each is searched whole, and earlier ones make up for its errors."""
    (feedback, importance), frame = factors, search.frame
    rotated = rotate(weights, TILE)
    scales = choose_frame_scales(rotated, importance, frame)
    # A tile of `errors` holds its weights until it is rounded, and their errors after.
    errors = copy_transposed(rotated) / scales
    codes = np.empty((len(errors) // TILE, frame.matrix.shape[1], len(weights)), np.int8)
    for span in reversed(split_into_tiles(len(errors), _FEEDBACK_COLUMNS)):
        from_later = feedback[span, span.stop :] @ errors[span.stop :]
        for start in reversed(range(span.start, span.stop, TILE)):
            inputs, done = slice(start, start + TILE), slice(start + TILE, span.stop)
            owed = from_later[start - span.start :][:TILE] + feedback[inputs, done] @ errors[done]
            tile = Tile(errors[inputs], owed, feedback[inputs, inputs], importance[inputs])
            codes[start // TILE], errors[inputs] = search.round(tile)
    return QuantizedMatrix(copy_transposed(codes.reshape(-1, len(weights))), scales, 4, frame.group)
