"""The operator at fault, and `precision: auto`."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npu_assets.base.onnx_graph import Builder
from npu_assets.boards.onnx.search import Search, rank_by_sensitivity
from npu_assets.boards.onnx.storage import open_model
from support.board_rig import (
    CNN,
    IMAGE,
    computation_of,
    cpu_result,
    manifest_of,
    nearness,
    normal,
    run_example,
    write_cnn,
)

AUTO = {**CNN, "shapes": {}, "precision": "auto"}


def write_offset(path, offset):
    """Between ordinary layers, a signal rides on an offset that leaves it few steps."""
    net = Builder("net")
    x = net.input("image", "float32", [1, *IMAGE])
    x = net.op("Tanh", net.op("Conv", x, normal(8, 3, 3, 3, scale=0.2), name="first"))
    x = net.op("Sub", net.op("Add", x, np.float32(offset), name="up"), np.float32(offset))
    x = net.op("Relu", net.op("Conv", x, normal(8, 8, 1, 1), name="second"))
    net.op("Conv", x, normal(4, 8, 1, 1), name="third", out=net.output("y", "float32", None))
    net.save(path)


def test_the_operator_at_fault_is_named_and_auto_raises_only_its_neighbours(bench):
    write_offset(bench / "net.onnx", 250)
    failed = bench.checks({**AUTO, "precision": "w8a8"})["agreement"]
    assert failed["metrics"]["at_fault"] == {"name": "up", "type": "Add"}
    assert "Add 'up'" in failed["detail"]
    assert "`precision: auto`" in failed["detail"]

    bundle, _ = bench.passes(AUTO)
    raised = manifest_of(bundle)["model"]["raised"]
    assert list(raised) == ["w8a16"]
    assert "up" in raised["w8a16"]
    assert not {"first", "third"} & raised["w8a16"].keys()
    x = normal(1, *IMAGE)
    assert nearness(cpu_result(bench / "net.onnx", x), run_example(bundle, x)[0]) > 20

    pinned = {**AUTO, "calibration": None, "ranges": str(bundle / "ranges.json")}
    again = bench.step(pinned, "prepare_onnx") / "model.qdq.onnx"
    shipped = (bundle / "model.qdq.onnx").read_bytes()
    assert computation_of(again.read_bytes()) == computation_of(shipped)


def test_auto_goes_to_the_cpu_only_where_that_is_allowed(bench):
    write_offset(bench / "net.onnx", 60000)
    assert "allow_cpu_fallback" in bench.checks(AUTO)["agreement"]["detail"]
    bundle, checks = bench.passes({**AUTO, "allow_cpu_fallback": True})
    assert "up" in manifest_of(bundle)["model"]["raised"]["cpu"]
    assert "Conv" not in checks["offload"]["metrics"]["cpu_operators"]


def test_auto_takes_fp16_for_values_of_every_size(bench):
    net = Builder("net")
    x = net.op("Conv", net.input("image", "float32", [1, *IMAGE]), normal(4, 3, 1, 1), name="conv")
    wide = net.op("Exp", net.op("Mul", net.op("Tanh", x), np.float32(9)), name="wide")
    net.op("Log", net.op("Add", wide, np.float32(1e-4)), out=net.output("y", "float32", None))
    net.save(bench / "net.onnx")
    bundle, _ = bench.passes({**AUTO, "chip": "iq-9075"})
    assert "wide" in manifest_of(bundle)["model"]["raised"]["fp16"]


def test_auto_leaves_a_robust_model_at_eight_bits(bench):
    write_cnn(bench / "net.onnx")
    model = manifest_of(bench.bundle({**CNN, "precision": "auto"}))["model"]
    assert list(model["operators"]) == ["w8a8"]


@pytest.mark.parametrize(
    ("at_8_bits", "at_16_bits", "raises"), [(1, 2, False), (0.9, 0.9, False), (3, 2, True)]
)
def test_auto_keeps_eight_bits_that_hold_where_sixteen_gain_nothing(
    at_8_bits, at_16_bits, raises, tmp_path
):
    write_cnn(tmp_path / "net.onnx")
    opened = SimpleNamespace(
        model=open_model(tmp_path / "net.onnx"), interface=SimpleNamespace(model_dump=dict)
    )
    search = Search(opened, None, True, None, tmp_path)
    search.measure_error_ratio = lambda raised: at_16_bits if raised else at_8_bits
    assert bool(search.search_on_cpu({}, 0.8, None)) == raises


@given(st.integers(1, 3000), st.data())
def test_the_few_harmful_units_are_ranked_first_in_few_trials(count, data):
    guilty, trials = data.draw(st.sets(st.integers(0, count - 1), min_size=1, max_size=4)), []

    def harm(units):
        trials.append(units)
        return sum(unit in units for unit in guilty) + len(units) * 1e-6

    order = rank_by_sensitivity(count, harm)
    assert sorted(order) == list(range(count))
    assert set(order[: len(guilty)]) == guilty
    assert len(trials) <= 160
