"""When a repeat's loss is the build's fault, and when it is the float model's own."""

from types import SimpleNamespace

import numpy as np
import pytest

from npu_assets.validate.clipping import Clipping
from npu_assets.validate.text_kinds import check_text_kinds

REPEAT, TOKENS = "a repeated word", [0, 1, 1, 1, 1, 1]


def judge(name, float_best, twin_best):
    """Each model is given by its best token at each position. Where they differ, KL is 3.9."""
    exact, got = (4 * np.eye(2, dtype=np.float32)[best] for best in (float_best, twin_best))
    twin = SimpleNamespace(start=lambda: SimpleNamespace(score=lambda tokens: got))
    return check_text_kinds(twin, {name: TOKENS}, {name: exact}, {name: Clipping()}, 0.1)


@pytest.mark.parametrize(
    ("float_best", "twin_best", "stable"),
    [
        ([0, 0, 1, 1, 0, 1], [0, 0, 1, 1, 1, 1], 4),
        ([0, 0, 1, 1, 0, 1], [0, 0, 1, 1, 0, 0], 4),
        ([0, 0, 0, 0, 0, 0], [0, 0, 1, 1, 1, 1], 2),
    ],
)
def test_a_repeat_is_excused_from_where_the_float_model_breaks_off(float_best, twin_best, stable):
    check = judge(REPEAT, float_best, twin_best)
    assert check.status == "warning" and f"only {stable} of its 6 positions" in check.detail
    assert check.metrics["kinds"][REPEAT]["stable_kl"] == 0


@pytest.mark.parametrize(
    ("name", "float_best", "twin_best"),
    [
        (REPEAT, [0, 0, 1, 1, 1, 1], [0, 0, 1, 1, 1, 0]),
        (REPEAT, [1, 0, 1, 1, 1, 1], [1, 0, 1, 1, 1, 0]),
        (REPEAT, [0, 0, 1, 1, 0, 1], [0, 0, 1, 0, 0, 1]),
        (REPEAT, [0, 0, 0, 0, 0, 0], [1, 0, 0, 0, 0, 0]),
        ("Thai", [0, 0, 1, 1, 0, 1], [0, 0, 1, 1, 1, 1]),
    ],
)
def test_no_earlier_position_and_no_other_text_is_excused(name, float_best, twin_best):
    assert judge(name, float_best, twin_best).status == "failed"
