import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_assets.quantize.arithmetic import Workers, copy_transposed
from npu_assets.quantize.frames.frame import read_frame
from npu_assets.quantize.rotation import rotate, unrotate
from npu_assets.quantize.rounding import Gptq, round_to_int8
from npu_assets.quantize.widths import INT4, INT8, ROUNDING_ERROR, Width, count_stored_bits

WORKERS = Workers(1)
FRAMED_WIDTHS = [width for width in ROUNDING_ERROR if width.group]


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
    np.testing.assert_allclose(unrotate(matrix), np.eye(size), atol=1e-5)


def round_without_feedback(weights, width):
    return Gptq([[np.eye(weights.shape[1], dtype=np.float32)]], WORKERS).round(weights, width)


@pytest.mark.parametrize("width", [INT4, Width(4, 32), Width(4, 8)])
def test_gptq_beats_nearest_rounding_on_unseen_inputs(width):
    mixing = normal(0, 320, 320) * np.geomspace(1, 0.01, 320, dtype=np.float32)[:, None]
    seen, unseen, weights = (
        normal(1, 2000, 320) @ mixing,
        normal(2, 500, 320) @ mixing,
        normal(3, 40, 320),
    )
    matrix = Gptq([[seen[:1000]], [seen[1000:]]], WORKERS).round(weights.copy(), width)
    assert (matrix.codes.min(), matrix.codes.max()) == (-8, 7)
    nearest = round_without_feedback(weights, width).dequantize()
    assert output_error(unseen, weights, matrix.dequantize()) < 0.5 * output_error(
        unseen, weights, nearest
    )


@pytest.mark.parametrize("width", ROUNDING_ERROR)
def test_each_width_has_the_size_and_error_that_bits_are_spent_by(width):
    weights = normal(0, 64, 1024)
    matrix = round_without_feedback(weights, width)
    assert matrix.stored_bits == count_stored_bits(weights.shape, width)
    error = np.square(matrix.dequantize() - weights).mean()
    assert error == pytest.approx(ROUNDING_ERROR[width], rel=0.08, abs=1e-4)


def test_a_frame_takes_heavy_tails_and_dead_rows():
    weights = np.random.default_rng(0).standard_t(4, (600, 128)).astype(np.float32)
    weights[7] = 0
    rounded = round_without_feedback(weights, Width(4, 8)).dequantize()
    assert np.abs(rounded[7]).max() < 1e-9
    assert np.square(rounded - weights).sum() < 0.0045 * np.square(weights).sum()


@pytest.mark.parametrize("width", FRAMED_WIDTHS)
def test_the_graphs_8_bit_frame_adds_little_error(width):
    weights, frame = normal(0, 64, 256), read_frame(width.group).matrix
    matrix = round_without_feedback(weights, width)
    tiles = (matrix.codes * matrix.scales[:, None]).reshape(-1, frame.shape[1])
    in_graph = (tiles @ round_to_int8(frame.T).dequantize()).reshape(weights.shape)
    planned = np.square(matrix.dequantize() - weights).sum()
    assert np.square(in_graph - weights).sum() < 1.05 * planned


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("width", FRAMED_WIDTHS)
def test_a_frame_takes_one_row_whose_inputs_never_vary(width):
    weights = normal(0, 1, 512)
    matrix = Gptq([[np.zeros((4, 512), np.float32)]], WORKERS).round(weights, width)
    assert np.square(matrix.dequantize() - weights).mean() < 1.5 * ROUNDING_ERROR[width]


@pytest.mark.parametrize(("outlier", "most"), [(20, 0.012), (300, 0.016), (1000, 0.005)])
def test_a_frame_keeps_an_outlier_weight(outlier, most):
    weights = normal(0, 16, 1024)
    weights[:, 100] = outlier
    rounded = round_without_feedback(weights, Width(4, 8)).dequantize()
    assert np.square(rounded - weights).sum() < most * np.square(weights).sum()


@pytest.mark.parametrize("group", [32, 8])
def test_a_frame_leaves_next_to_no_error_along_an_attention_sink(group):
    seen, weights = normal(0, 2000, 256), normal(1, 100, 256)
    seen[0] *= 1000
    rounded = Gptq([[seen]], WORKERS).round(weights, Width(4, group)).dequantize()
    assert output_error(seen[:1], weights, rounded) < 0.05 * output_error(
        seen[1:], weights, rounded
    )


def test_an_outlier_channel_does_not_drown_what_the_others_share():
    mixing = normal(0, 128, 128) * np.geomspace(1, 0.02, 128, dtype=np.float32)[:, None]
    mixing[:, 5] *= 100
    seen, unseen = rotate(normal(1, 600, 128) @ mixing), rotate(normal(2, 600, 128) @ mixing)
    weights = normal(3, 200, 128)
    plain, shrunk = (
        Gptq([[seen]], WORKERS, shrink=shrink).round(weights, Width(4, 8)).dequantize()
        for shrink in (False, True)
    )
    assert output_error(unseen, weights, shrunk) < 0.8 * output_error(unseen, weights, plain)


def test_weights_make_up_for_an_error_from_earlier_layers():
    x, weights, drift = normal(0, 40000, 64), normal(1, 16, 64), normal(2, 16, 64)
    corrected = Gptq([[x, x @ drift.T]], WORKERS).correct_for_outputs(weights)
    assert output_error(x, weights + drift, corrected) < 0.005


def test_inputs_that_never_vary_do_not_stop_rounding():
    weights = normal(0, 8, 64)
    matrix = Gptq([[np.zeros((4, 64), np.float32)]], WORKERS).round(weights.copy(), INT8)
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
    gram = np.zeros((columns, columns), np.float32)
    for batch in np.array_split(x, 2):
        workers.add_gram(gram, batch)
    workers.mirror(gram)
    np.testing.assert_allclose(gram, x.T @ x, atol=1e-4)
