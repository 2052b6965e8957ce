import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_assets.quantize.frames.frame import read_frame
from npu_assets.quantize.frames.search import FrameSearch, Tile
from npu_assets.quantize.widths import ROUNDING_ERROR, TILE

GROUPS = [width.group for width in ROUNDING_ERROR if width.group]


def make_plain_tile(weights):
    ones = np.ones(TILE, np.float32)
    return Tile(weights, 0 * weights, np.diag(ones), ones)


def draw_weights(seed, outputs, deviation):
    return deviation * np.random.default_rng(seed).standard_normal((TILE, outputs), np.float32)


@pytest.mark.parametrize("group", GROUPS)
def test_a_frame_is_a_tree_code_whose_groups_cover_the_tile(group):
    frame = read_frame(group)
    assert frame.group == group
    inputs = [i for each in reversed(frame.spans) for i in range(each.start, each.stop)]
    assert inputs == list(range(TILE))
    assert np.abs(frame.matrix).max() < 0.5  # so it halves an outlier, at the least


@settings(max_examples=30)
@given(st.sampled_from(GROUPS), st.integers(1, 40), st.sampled_from([0, 0.1, 3, 12, 1e4]))
def test_any_tile_gets_4_bit_codes_and_the_errors_that_they_leave(group, outputs, deviation):
    random, frame = np.random.default_rng(outputs), read_frame(group)
    feedback = np.triu(random.standard_normal((TILE, TILE), np.float32), 1) / 4
    importance = 10 ** random.uniform(-8, 0, TILE).astype(np.float32)
    weights, owed = draw_weights(0, outputs, deviation), draw_weights(1, outputs, 0.5)
    tile = Tile(weights, owed, feedback + np.eye(TILE, dtype=np.float32), importance)
    codes, errors = FrameSearch(frame).round(tile)
    assert set(codes.ravel()) <= set(range(-8, 8))
    rounded = codes[:TILE] + frame.shifts.T @ codes[TILE:]
    np.testing.assert_allclose(weights - rounded, errors, atol=1e-4 + 1e-6 * deviation)


def test_the_search_comes_near_the_best_of_all_offsets():
    frame = read_frame(16)
    weights = draw_weights(0, 300, 1 / frame.step)
    pairs = np.mgrid[-8:8, -8:8].reshape(2, -1).T
    targets = weights - (pairs @ frame.shifts)[:, :, None]
    least = np.square(targets - np.rint(targets).clip(-8, 7)).sum(axis=1).min(axis=0).sum()
    found = np.square(FrameSearch(frame).round(make_plain_tile(weights))[1]).sum()
    assert least <= found < 1.05 * least


def test_an_output_is_rounded_alike_whatever_others_share_its_tile():
    search, weights = FrameSearch(read_frame(8)), draw_weights(0, 50, 3)
    whole, part = (search.round(make_plain_tile(x))[0] for x in (weights, weights[:, :7]))
    assert np.array_equal(whole[:, :7], part)


def test_a_tile_makes_up_for_what_it_owes():
    search, weights, owed = FrameSearch(read_frame(8)), *(draw_weights(n, 200, 2) for n in (0, 1))
    _, errors = search.round(make_plain_tile(weights)._replace(owed=owed))
    assert np.square(errors + owed).mean() < 0.05
