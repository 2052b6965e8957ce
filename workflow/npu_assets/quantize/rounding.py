"""Choosing the integers and scales of a weight matrix."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from npu_assets.models.tensors import Floats
from npu_assets.quantize.arithmetic import (
    Workers,
    copy_transposed,
    max_of_last_axis,
    split_into_tiles,
)
from npu_assets.quantize.bit_allocation import BLOCK, has_blocks
from npu_assets.quantize.quantized import LARGEST_BLOCK_STEP, QuantizedMatrix

_TINY = 1e-12
_ROW_CLIPS = (1.0, 0.9, 0.8, 0.72, 0.64, 0.56, 0.48)
_BLOCK_CLIPS = (1.06, 1.0, 0.94, 0.88)
_FEEDBACK_COLUMNS = 128
_SEARCH_VALUES = 1 << 16
_GATHERED_ROWS = 16  # reordering a few at a time is faster than np.ix_
_FEW_TOKENS = 0.6  # times the channels. Below it, a regression is cheaper among the tokens
# Both are times the mean input power, and times channels over tokens: the fewer the tokens, the
# less their statistics are trusted. A prediction overfits far sooner than a rounding does.
_ROUNDING_DAMPING = 1.2
_PREDICTION_DAMPING = 24


def _round(x: Floats, bits: int) -> Floats:
    """Round and saturate, in place."""
    highest = (1 << bits - 1) - 1
    return np.rint(x, out=x).clip(-highest - 1, highest, out=x)


def _pick_best_scales(blocks: Floats, importance: Floats, candidates: Sequence[Floats]) -> Floats:
    """For each block [rows, blocks, values], the 4-bit scale with the least weighted error."""
    errors = []
    for scales in candidates:
        exact = blocks / scales[..., None]
        exact -= _round(exact.copy(), 4)
        errors.append(np.einsum("rbv,rbv,bv->rb", exact, exact, importance) * scales**2)
    best: Floats = np.choose(np.argmin(errors, axis=0), candidates)
    return best


def _search_scales(
    weights: Floats, importance: Floats, blocks: bool
) -> tuple[Floats, NDArray[np.uint8]]:
    size = BLOCK if blocks else weights.shape[1]
    grouped, importance = weights.reshape(len(weights), -1, size), importance.reshape(-1, size)
    full: Floats = np.maximum(max_of_last_axis(np.maximum(grouped / 7, grouped / -8)), _TINY)
    clips = _BLOCK_CLIPS if blocks else _ROW_CLIPS
    free = _pick_best_scales(grouped, importance, [full * clip for clip in clips])
    if not blocks:
        return free[:, 0], np.ones(free.shape, np.uint8)
    unit = free.max(axis=1, keepdims=True) / LARGEST_BLOCK_STEP
    near = [np.clip(np.rint(free / unit) + d, 1, LARGEST_BLOCK_STEP) * unit for d in (0, 1, -1)]
    steps = np.rint(_pick_best_scales(grouped, importance, near) / unit).astype(np.uint8)
    # The provider recovers a row's unit as a sixteenth of its largest block scale.
    steps[np.arange(len(steps)), free.argmax(axis=1)] = LARGEST_BLOCK_STEP
    return unit[:, 0], steps


def round_to_int8(weights: Floats) -> QuantizedMatrix:
    """Round to the nearest 8-bit weights, with a scale for each output."""
    scales = np.maximum(np.abs(weights).max(axis=1), _TINY) / 127
    return QuantizedMatrix(np.rint(weights / scales[:, None]).astype(np.int8), scales, 8)


def _choose_scales(
    weights: Floats, importance: Floats, bits: int, block_scales: bool, workers: Workers
) -> QuantizedMatrix:
    """A matrix whose scales are final and whose codes are yet to be chosen."""
    if bits == 8:
        return round_to_int8(weights)
    blocks = has_blocks(weights.shape, bits, block_scales)
    chunks = split_into_tiles(len(weights), max(1, _SEARCH_VALUES // weights.shape[1]))
    found = workers.map(lambda rows: _search_scales(weights[rows], importance, blocks), chunks)
    scales, steps = (np.concatenate(parts) for parts in zip(*found, strict=True))
    return QuantizedMatrix(
        np.empty(weights.shape, np.int8), scales, bits, steps if blocks else None
    )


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


class Gptq:
    """GPTQ rounds input channels one by one, largest first, and the rest make up for each error.

    This is its LDL form, which needs one Cholesky factor and no inverse. A batch holds
    inputs [tokens, channels] and may hold a shortfall: what the outputs lack against the float
    model's, or the inputs against its inputs. Ridge regression predicts that from the inputs.
    """

    def __init__(self, batches: Iterable[Sequence[Floats]], workers: Workers) -> None:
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
        dampings = [channels_per_token * _ROUNDING_DAMPING]
        if sums:
            dampings.append(channels_per_token * _PREDICTION_DAMPING)
        self._prediction = sums[0] if sums else None
        if held:
            self._regress_among_tokens(held, dampings.pop(), sums[0])
        lower, *ridge = workers.map(partial(_cholesky, hessian, self._order), dampings)
        del hessian
        if ridge:
            self._solve(ridge.pop(), self._order, sums[0])
        pivots = lower.diagonal().copy()
        lower /= pivots
        self._feedback = lower.T
        self._importance = np.empty_like(pivots)
        self._importance[self._order] = np.square(pivots / pivots.max())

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

    def round(self, weights: Floats, bits: int, block_scales: bool) -> QuantizedMatrix:
        """Choose the scales, and then the codes."""
        matrix = _choose_scales(weights, self._importance, bits, block_scales, self._workers)
        scales = np.ascontiguousarray(matrix.block_scales.T)
        block = weights.shape[1] // len(scales)
        # A row of `errors` holds an input's weights until it is rounded, and its error after.
        errors = copy_transposed(weights)[self._order]
        codes = np.empty(errors.shape, np.int8)
        for span in reversed(split_into_tiles(len(errors), _FEEDBACK_COLUMNS)):
            wanted = errors[span].copy()
            earlier = self._feedback[span, span.stop :]
            self._workers.add_product(wanted.T, errors[span.stop :].T, earlier.T)
            for i in reversed(range(span.start, span.stop)):
                done, column = slice(i + 1, span.stop), self._order[i]
                scale = scales[column // block]
                target = wanted[i - span.start] + self._feedback[i, done] @ errors[done]
                codes[column] = rounded = _round(target / scale, bits)
                errors[i] -= rounded * scale
        matrix.codes = copy_transposed(codes)
        return matrix
