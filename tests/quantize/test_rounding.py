import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_assets.quantize.arithmetic import Workers, copy_transposed, max_of_last_axis
from npu_assets.quantize.rotation import rotate
from npu_assets.quantize.rounding import Gptq

WORKERS = Workers(1)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def output_error(x, weights, rounded):
    return np.square(x @ (weights - rounded).T).sum() / np.square(x @ weights.T).sum()


@settings(max_examples=25)
@given(st.integers(1, 200))
def test_a_rotation_keeps_products_and_spreads_an_outlier(size):
    matrix = rotate(np.eye(size, dtype=np.float32))
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(size), atol=1e-5)
    assert np.abs(matrix).max() <= 1.001 * (2 / size) ** 0.5


@pytest.mark.parametrize("block_scales", [True, False])
def test_gptq_beats_nearest_rounding_on_unseen_inputs(block_scales):
    mixing = normal(0, 320, 320) * np.geomspace(1, 0.01, 320, dtype=np.float32)[:, None]
    seen, unseen, weights = (
        normal(1, 2000, 320) @ mixing,
        normal(2, 500, 320) @ mixing,
        normal(3, 40, 320),
    )
    matrix = Gptq([[seen[:1000]], [seen[1000:]]], WORKERS).round(weights.copy(), 4, block_scales)
    assert matrix.codes.min() == -8
    assert matrix.codes.max() == 7
    scales = np.repeat(matrix.block_scales, 320 // matrix.block_scales.shape[1], axis=1)
    nearest = np.clip(np.rint(weights / scales), -8, 7) * scales
    assert output_error(unseen, weights, matrix.dequantize()) < 0.5 * output_error(
        unseen, weights, nearest
    )


def test_block_steps_are_what_the_provider_can_recover():
    weights = normal(0, 30, 128) * np.repeat(np.float32([1, 0.001, 0.3, 0]), 32)
    weights[7] = 0
    matrix = Gptq([[normal(1, 300, 128)]], WORKERS).round(weights.copy(), 4, block_scales=True)
    assert matrix.steps.min() == 1
    assert (matrix.steps.max(axis=1) == 16).all()
    assert np.abs(matrix.dequantize()[7]).max() < 1e-9


def test_weights_make_up_for_an_error_from_earlier_layers():
    x, weights, drift = normal(0, 40000, 64), normal(1, 16, 64), normal(2, 16, 64)
    corrected = Gptq([[x, x @ drift.T]], WORKERS).correct_for_outputs(weights)
    assert output_error(x, weights + drift, corrected) < 0.005


def test_inputs_that_never_vary_do_not_stop_rounding():
    weights = normal(0, 8, 64)
    matrix = Gptq([[np.zeros((4, 64), np.float32)]], WORKERS).round(weights.copy(), 8, False)
    np.testing.assert_allclose(matrix.dequantize(), weights, atol=0.02)


def test_weights_make_up_for_an_error_in_their_inputs():
    x, weights, drift = normal(0, 40000, 64), normal(1, 16, 64), normal(2, 64, 64) / 20
    adjusted = Gptq([[x, x @ drift.T]], WORKERS).correct_for_inputs(weights)
    wanted = weights + weights @ drift
    assert output_error(x, wanted, adjusted) < 0.01 * output_error(x, wanted, weights)


def test_few_tokens_are_not_trusted_to_predict_noise():
    x, noise, weights = normal(0, 80, 64), normal(1, 80, 16), normal(2, 16, 64)
    corrected = Gptq([[x, noise]], WORKERS).correct_for_outputs(weights)
    fitted = weights + np.linalg.lstsq(x, noise)[0].T
    unseen = normal(3, 500, 64)
    assert output_error(unseen, weights, corrected) < 0.01 * output_error(unseen, weights, fitted)


def test_few_tokens_are_regressed_among_themselves_to_the_same_result(monkeypatch):
    x, shortfall, weights = normal(1, 60, 256), normal(2, 60, 24), normal(3, 24, 256)
    batches = [[x[:25], shortfall[:25]], [x[25:], shortfall[25:]]]
    found = []
    for share in (0.6, 0.15, 0):  # never, midway and at once among the channels
        monkeypatch.setattr("npu_assets.quantize.rounding._FEW_TOKENS", share)
        found.append(Gptq(batches, WORKERS).correct_for_outputs(weights) - weights)
    assert np.abs(found[0]).max() > 1e-4
    np.testing.assert_allclose(found[1:], found[:1] * 2, atol=1e-6)


@settings(max_examples=20)
@given(st.integers(1, 70), st.integers(1, 1100))
def test_the_quick_array_helpers_give_what_numpy_does(rows, columns):
    x, workers = normal(rows, rows, columns), Workers(2)
    assert np.array_equal(copy_transposed(x), x.T)
    assert np.array_equal(max_of_last_axis(x), x.max(axis=1))
    gram = np.zeros((columns, columns), np.float32)
    for batch in np.array_split(x, 2):
        workers.add_gram(gram, batch)
    workers.mirror(gram)
    np.testing.assert_allclose(gram, x.T @ x, atol=1e-4)
