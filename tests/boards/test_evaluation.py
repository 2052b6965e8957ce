"""Which samples a model is judged on."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npu_assets.base.errors import BuildError
from npu_assets.base.onnx_graph import Builder
from npu_assets.boards.all_samples import check_all_samples
from npu_assets.boards.evaluation import EvaluationSettings, Reference
from npu_assets.boards.gates import Gates
from npu_assets.boards.interface import Interface
from npu_assets.boards.onnx.cpu import open_cpu_session
from npu_assets.boards.onnx.prepare import prepare
from npu_assets.boards.onnx.record import record
from npu_assets.boards.onnx.search import search
from npu_assets.boards.onnx.source import Source
from npu_assets.boards.ranges import RANGES, Calibration, widen_range, write_ranges
from npu_assets.boards.recording import Recording
from npu_assets.boards.sample_split import CalibrationSettings, split_samples
from npu_assets.bundle.headline import summarize_findings
from npu_assets.bundle.results import Check, Report
from npu_assets.config.chips import find_chip
from npu_assets.qnn.metadata import Tensor
from support.board_rig import normal

X = Tensor(name="x", dtype="float32", shape=(1, 2))
COPYING = Reference(Interface(file="net.onnx", inputs=(X,), outputs=(X,)), [X], list)
NUMBERS = st.lists(st.integers(1, 12), min_size=1, max_size=24)


def save(path, numbers):
    """Sample n is [n, 0]."""
    np.savez(path, x=np.float32([[number, 0] for number in numbers]))
    return path


def numbers_of(samples):
    return [int(sample[0][0, 0]) for sample in samples]


@given(NUMBERS, st.none() | NUMBERS)
def test_no_sample_that_is_called_fresh_has_steered(tmp_path_factory, calibration, data):
    folder = tmp_path_factory.getbasetemp()
    paths = save(folder / "calibration.npz", calibration), data and save(folder / "data.npz", data)
    steering = numbers_of(CalibrationSettings(paths[0], data=paths[1]).read_samples([X], "w8a8"))
    chosen, origin = EvaluationSettings(1000, paths[1], paths[0]).choose_for_devices(
        COPYING, "w8a8", ()
    )
    judged = numbers_of(sample for _, sample in chosen)
    assert steering
    assert judged
    assert set(steering).isdisjoint(judged) != ("too few" in origin)
    assert ("too few" in origin) == (len({*calibration, *(data or ())}) == 1)
    assert len(set(judged)) == len(judged)


def test_copies_do_not_change_which_samples_are_held_out(tmp_path):
    split = split_samples(save(tmp_path / "x.npz", np.repeat(range(8), 4)), None, [X], None)
    assert numbers_of(split.evaluation.pick(split.fresh)) == [2, 6]
    assert numbers_of(split.calibration.pick(split.steering)) == [0, 1, 3, 4, 5, 7]


def test_the_emulators_few_come_from_all_over_the_data(tmp_path):
    evaluating = EvaluationSettings(4, save(tmp_path / "sorted.npz", range(400)))
    chosen, _ = evaluating.choose_for_devices(COPYING, "w8a8", ())
    assert numbers_of(sample for _, sample in chosen) == [50, 150, 250, 350]


def check_with_flips(folder, count, flipped):
    """Of a quantised classifier that gets the samples with these numbers wrong."""
    split = split_samples(save(folder / "x.npz", range(1, count + 1)), None, [X], None)
    gates = Gates(outputs=[{"min_top1": 0.9}], is_excerpt=True)
    about = Recording(samples=8, origin="", reference="float", gates=gates)

    def run(sample):
        return [sample[0][:, ::-1] if sample[0][0, 0] - 1 in flipped else sample[0]]

    return check_all_samples(COPYING, COPYING.model, run, split, about, "emulator")


def test_every_sample_counts_against_a_model_and_only_fresh_ones_for_it(tmp_path):
    few = check_with_flips(tmp_path, 32, range(0, 32, 4))  # none of them is held out
    assert (few.status, few.metrics["top1"]) == ("failed", 1)
    assert "0.75 (min_top1 is 0.9), against float, on all 32 samples" in few.detail
    many = check_with_flips(tmp_path, 400, range(2, 60, 4))  # all of them are
    assert (many.status, many.metrics["top1"], many.metrics["sample_count"]) == (
        "failed",
        0.85,
        100,
    )
    assert check_with_flips(tmp_path, 400, [2, 3]).status == "passed"


def test_the_verdict_gives_the_figure_of_the_most_samples_and_reads_earlier_reports():
    def said(**metrics):
        checks = [
            Check(name=name, level="emulator", status="passed", detail="", metrics=own)
            for name, own in metrics.items()
        ]
        return summarize_findings(Report(verdict="emulated", checks=checks))

    few = {"sqnr_db": {"y": 40}, "sample_count": 8, "origin": "samples"}
    words = said(agreement=few, all_samples=few | {"sqnr_db": {"y": 21}, "sample_count": 90})
    assert "ratio is 21.0 dB. That is the quantised model on the CPU, on 90 samples." in words
    assert "99.0% are equal or near ties" in said(agreement={"equal": {"y": 0.99}})


def test_each_of_several_inputs_is_tried_in_each_usual_range():
    inputs = [X.model_copy(update={"name": name, "shape": (1, 500)}) for name in "ab"]
    model = Interface(file="", inputs=inputs, outputs=inputs)
    chosen, _ = EvaluationSettings(1).choose_for_devices(Reference(model, inputs, list), "fp16", ())
    peaks = [tuple(round(float(values.max()) / 2.5) for values in sample) for _, sample in chosen]
    assert [tuple(min(peak, 100) for peak in pair) for pair in peaks] == [
        *((0, 0), (1, 1), (100, 100), (100, 0), (0, 100))
    ]


@pytest.mark.parametrize("precision", ["w8a8", "w8a16"])
@pytest.mark.parametrize(("peak", "tried"), [(1, 1), (100, 1), (150, 150), (255, 255)])
def test_random_inputs_stay_within_stored_ranges(tmp_path, precision, peak, tried):
    ranges = {"x": widen_range(-peak, peak, precision)}
    write_ranges(tmp_path, Calibration(precision=precision, ranges=ranges))
    chosen, _ = EvaluationSettings(100, ranges=tmp_path / RANGES).choose_for_devices(
        COPYING, precision, ()
    )
    assert max(sample[0].max() for _, sample in chosen) == pytest.approx(tried, rel=0.15)


def test_stored_ranges_may_be_damaged_and_may_have_seen_any_calibration_sample(tmp_path):
    (ranges := tmp_path / RANGES).write_text("{}")
    with pytest.raises(BuildError, match="remove `ranges`"):
        list(EvaluationSettings(1, ranges=ranges).choose_for_devices(COPYING, "w8a8", ())[0])
    both = EvaluationSettings(1, calibration=save(tmp_path / "x.npz", range(8)), ranges=ranges)
    assert "held out" not in both.choose_for_devices(COPYING, "w8a8", ())[1]


def test_a_range_in_which_the_source_is_undefined_is_left_out():
    def root(sample):
        return [np.where(sample[0] < 0, np.nan, sample[0])]

    wide = X.model_copy(update={"shape": (1, 50)})
    chosen, _ = EvaluationSettings(3).choose_for_devices(
        Reference(COPYING.model, [wide], root), "fp16", ()
    )
    assert [group for group, _ in chosen] == ["inputs of 0 to 1", "inputs of 0 to 255"]


@pytest.mark.parametrize("seed", [1, 2])
def test_auto_meets_its_limit_on_fresh_samples_of_varied_sizes(tmp_path, seed):
    net = Builder("net")
    x = net.input("x", "float32", [1, 48])
    for layer in range(5):
        x = net.op("Relu", net.op("MatMul", x, normal(48, 48, scale=0.2, seed=layer)))
    net.op("MatMul", x, normal(48, 12), out=net.output("y", "float32", None))
    net.save(tmp_path / "net.onnx")
    samples = normal(864, 48, seed=seed) * np.exp(normal(864, 1, scale=0.5, seed=seed))
    np.savez(path := tmp_path / "x.npz", x=samples[:64])
    common = {"folder": tmp_path, "source": Source("net.onnx", {})}
    prepared, recorded, found = (tmp_path / name for name in ("prepared", "recorded", "found"))
    prepare(**common, precision="auto", calibrating=CalibrationSettings(path), output=prepared)
    limits = {"evaluating": EvaluationSettings(8, None, path), "gates": Gates(min_sqnr_db=27)}
    record(**common, precision="auto", **limits, output=recorded)
    for held_out in recorded.glob("*.npz"):
        held_out.unlink()  # the search must do without them
    settings = {"per_channel": True, "quantized_io": False, "chip": find_chip("rb3-gen2")}
    settings |= {
        "allow_cpu_fallback": False,
        "emulator": False,
        "calibrating": CalibrationSettings(path),
    }
    search(**common, prepared=prepared, recorded=recorded, **settings, output=found)
    right, got = (
        np.reshape([session.run(None, {"x": x[None]}) for x in samples[64:]], (100, -1))
        for session in map(open_cpu_session, (tmp_path / "net.onnx", found / "model.qdq.onnx"))
    )
    signal, noise = np.square(right).sum(axis=1), np.square(got - right).sum(axis=1)
    assert np.sum(10 * np.log10(signal / noise) < 27) <= 5
    assert 10 * np.log10(signal.sum() / noise.sum()) > 27
