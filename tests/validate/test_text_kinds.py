"""When a repeat's loss is the build's fault, and when it is the float model's own."""

from types import SimpleNamespace

import numpy as np
import pytest

from npu_assets.validate.clipping import Clipping
from npu_assets.validate.text_kinds import check_text_kinds

REPEAT, TOKENS = "a repeated word", [0] + [1] * 19
FOLLOWS = "001111111111111"


def judge(name, float_best, twin_best):
    """Each model is given by its best token at each position. Where they differ, KL is 3.9."""
    one_hot = 4 * np.eye(2, dtype=np.float32)
    exact, got = (one_hot[list(map(int, best))] for best in (float_best, twin_best))
    twin = SimpleNamespace(start=lambda: SimpleNamespace(score=lambda tokens: got))
    return check_text_kinds(twin, {name: TOKENS}, {name: exact}, {name: Clipping()}, 0.05)


@pytest.mark.parametrize("twin_ending", ["11111", "00000"])
def test_a_repeat_is_excused_from_where_the_float_model_breaks_off(twin_ending):
    check = judge(REPEAT, FOLLOWS + "01111", FOLLOWS + twin_ending)
    assert check.status == "warning" and "only 15 of its 20 positions" in check.detail
    assert check.metrics["kinds"][REPEAT]["stable_kl"] == 0


@pytest.mark.parametrize(
    ("name", "float_best", "twin_best"),
    [
        (REPEAT, FOLLOWS + "11111", FOLLOWS + "11110"),
        (REPEAT, FOLLOWS + "01111", FOLLOWS[:-1] + "001111"),
        (REPEAT, "0" * 20, "00" + "1" * 18),
        (REPEAT, "010" + "1" * 17, "01" + "0" * 18),
        ("Thai", FOLLOWS + "01111", FOLLOWS + "11111"),
    ],
    ids=["no break", "before the break", "never followed", "one flicker", "no repeat"],
)
def test_nothing_else_is_excused(name, float_best, twin_best):
    assert judge(name, float_best, twin_best).status == "failed"
