"""Clipped activations are counted, and ranges get the headroom of their kind."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npu_assets.quantize.observer import Observer
from npu_assets.quantize.ranges import choose_ranges
from npu_assets.validate.clipping import Clipping, check_clipping


@given(st.lists(st.lists(st.integers(-40, 40), min_size=1, max_size=9), min_size=1, max_size=4))
def test_the_count_and_the_overshoot_do_not_depend_on_how_values_arrive(batches):
    clipping = Clipping()
    for number, batch in enumerate(batches):
        clipping.observe(f"batch {number}", np.float32(batch), 16)
    sizes = [abs(value) for batch in batches for value in batch]
    assert clipping.count == sum(size > 16 for size in sizes)
    assert clipping.overshoot == max(sizes) / 16


@pytest.mark.parametrize(("value", "status"), [(-10, "passed"), (12, "warning"), (-13, "failed")])
def test_slight_clipping_warns_and_more_fails(value, status):
    clipping = Clipping()
    clipping.observe("`gated` in layer 3", np.float32([1, value]), 10)
    check = check_clipping({"prose": Clipping(), "Thai": clipping}, max_overshoot=1.25)
    assert check.status == status
    assert ("max_overshoot allows 1.25" in check.detail) == (status != "passed")
    assert ("On Thai, `gated` in layer 3" in check.detail) == (status != "passed")


def headroom(activation, *planted):
    """The limit of `activation` over its peak, on unit noise with (sequence, token, size) in it."""
    values = np.random.default_rng(0).standard_normal((5, 64, 4096), np.float32)
    for sequence, token, size in planted:
        values[sequence, token, 0] = size
    observed = []
    for sequence in values:
        observed.append(peaks := Observer())
        for name in {"gated", "v", activation}:
            peaks(name, sequence)
        peaks.peaks["k_rope"] = peaks.peaks["scores"] = peaks.peaks["v"]
    return choose_ranges(Observer.merge(observed))[activation] / np.abs(values).max()


@pytest.mark.parametrize("activation", ["gated", "down"])
def test_the_mlp_gets_as_much_headroom_as_its_precision_affords(activation):
    assert headroom(activation) == pytest.approx(10)
    assert headroom(activation, (0, 9, 128)) == pytest.approx(4, rel=0.02)
    assert headroom(activation, (0, 9, 500)) == pytest.approx(2)


def test_only_an_attention_sink_gets_less_than_twice_its_size():
    sinks = [(sequence, 0, 1000) for sequence in range(5)]
    assert headroom("after_down", *sinks) == pytest.approx(1.25)
    assert headroom("after_down", *sinks, (2, 1, 990)) == pytest.approx(1.25)
    assert headroom("after_down", (2, 1, 990)) == pytest.approx(2)
    assert headroom("after_down", (2, 0, 990)) == pytest.approx(2)
