import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npu_assets.base.errors import BuildError
from npu_assets.boards.gates import Gates
from npu_assets.boards.whole_numbers import Whole
from npu_assets.qnn.metadata import Tensor
from npu_runner.scoring.score import Score
from support.board_rig import normal

PARTS = {"min_sqnr_db": 15, "min_slice_sqnr_db": 7.5}


def judge(wanted, got, mask=None, ties=None, **limits):
    score = Score(["y"], {"outputs": [limits]})
    score.add([np.asarray(wanted)], [np.asarray(got)], mask, ties)
    return score.judge()


def rounded(values, levels):
    step = np.ptp(values) / levels
    return np.rint(values / step) * step


def test_scores_are_what_their_definitions_say():
    pair = [[3, 4], [5, 0]], [[4, 3], [5, 0]]
    faults, _, metrics = judge(*pair, min_sqnr_db=1, min_top1=0.6, min_cosine=0.9)
    assert metrics["sqnr_db"]["y"] == pytest.approx(10 * np.log10(50 / 2))
    assert (metrics["cosine"], metrics["top1"]) == (pytest.approx(0.96), 0.5)
    assert faults == ["top-1 agreement 0.50 (min_top1 is 0.6)"]
    assert judge(*pair, np.array([0, 1]), min_sqnr_db=1)[2]["cosine"] == 1
    for useless in ([np.nan, 1], [np.inf, 1], [0, 0]):
        assert len(judge([1, 1], useless, min_sqnr_db=1, min_cosine=0.9)[0]) == 2


@given(st.integers(0, 999), st.integers(1, 80), st.booleans())
def test_lost_scores_beside_boxes_are_found_along_any_axis(seed, classes, is_transposed):
    random = np.random.default_rng(seed)
    head = np.vstack([random.uniform(0, 640, (4, 50)), random.random((classes, 50)) ** 4])
    head = (head.T if is_transposed else head)[None]
    [fault] = judge(head, rounded(head, 255), **PARTS)[0]
    assert f"along axis {1 + is_transposed} of 'y'" in fault
    assert not judge(head, rounded(head, 65535), **PARTS)[0]


@given(st.integers(0, 999), st.sampled_from([1, 640]), st.sampled_from([0, 32]))
def test_scores_are_one_part_whatever_lies_beside_them(seed, pixels, coefficients):
    random = np.random.default_rng(seed)
    scores = random.uniform(0, 0.002, (80, 400))
    scores[:5, :10] = random.uniform(0.5, 1, (5, 10))
    boxes = random.uniform(0, pixels, (4, 400))
    head = np.vstack([boxes, scores, random.normal(size=(coefficients, 400))])[None]
    assert not judge(head, rounded(head, 65535), **PARTS)[0]
    (lost := head.copy())[0, 4:84] /= 30
    assert "channels 4 to 83 along axis 1" in judge(head, lost, **PARTS)[0][-1]


@given(st.integers(0, 999), st.sampled_from(["logits", "rectified", "shares"]))
def test_ordinary_outputs_pass_at_eight_bits(seed, kind):
    values = normal(8, 48, 6, seed=seed) * np.exp(normal(48, 1, scale=0.4, seed=seed))
    if kind == "rectified":
        values = np.maximum(values + normal(48, 1, seed=seed), 0)
    elif kind == "shares":
        values = np.exp(values) / np.exp(values).sum(axis=1, keepdims=True)
    assert not judge(values, rounded(values, 255), **PARTS)[0]


def test_a_large_mean_hides_no_lost_signal_and_many_channels_no_dead_one():
    level = 300 + normal(1, 200)
    assert "on the spread" in judge(level, np.full_like(level, 300), **PARTS)[0][0]
    found = (right := normal(1, 128, 64)).copy()
    found[0, 77] = 0
    [fault] = judge(right, found, **PARTS)[0]
    assert "channel 77 along axis 1" in fault


def test_labels_count_only_if_they_are_equal():
    labels = 900 + np.arange(20)
    assert not judge(labels, labels + 1, min_sqnr_db=40)[0]
    assert judge(labels, labels + 1, min_equal=0.9)[0] == ["0.0% equal in 'y' (min_equal is 0.9)"]
    ties = {"out_0": np.stack([labels, labels + 1])}
    assert judge(labels, labels + 1, ties=ties, min_equal=0.9)[0]


@given(st.integers(0, 999), st.floats(0, 1))
def test_the_share_of_labels_is_the_plain_one_and_is_the_gate(seed, share):
    random = np.random.default_rng(seed)
    labels = random.integers(0, 21, (1, 64, 64))
    found = np.where(random.random(labels.shape) < share, labels, (labels + 1) % 21)
    faults, _, metrics = judge(labels, found, min_equal=0.9)
    assert metrics["equal"]["y"] == np.mean(labels == found)
    assert bool(faults) == (metrics["equal"]["y"] < 0.9)


@pytest.mark.parametrize(
    ("right", "count", "is_excerpt", "passes"),
    [(7, 8, False, False), (7, 8, True, True), (5, 8, True, False), (28, 32, True, False)],
)
def test_chance_excuses_only_a_few_samples_out_of_more(right, count, is_excerpt, passes):
    gates = {"outputs": [{"min_top1": 0.9}], "is_excerpt": is_excerpt}
    score = Score(["y"], gates)
    for number in range(count):
        score.add([np.array([1, 0])], [np.array([1, 0 if number < right else 2])])
    faults, _, metrics = score.judge()
    assert (not faults, metrics["top1"]) == (passes, right / count)


def test_a_group_of_large_values_hides_no_fault_of_a_small_one():
    score = Score(["y"], {"min_sqnr_db": 20})
    score.add([np.array([1000.0])], [np.array([1001.0])], group="pixels")
    score.add([np.array([1.0])], [np.array([1.5])], group="shares")
    faults, _, metrics = score.judge()
    assert faults == ["6.0 dB on 'y' for shares (min_sqnr_db is 20)"]
    assert metrics["sqnr_db"]["y"] == pytest.approx(6.02, abs=0.01)


def test_a_near_tie_moves_a_box_whole():
    boxes = np.random.default_rng(0).uniform(0, 640, (1, 50, 4))
    ties = {"out_0": np.stack([boxes, *(np.roll(boxes, n, axis=1) for n in range(1, 33))])}
    assert not judge(boxes, np.roll(boxes, 2, axis=1), ties=ties, min_sqnr_db=60)[0]
    assert judge(boxes, boxes[..., ::-1], ties=ties, min_sqnr_db=15)[0]


def test_an_empty_mask_does_not_pass_for_a_sparse_one():
    mask = np.arange(4000) < 60
    assert judge(mask, np.zeros_like(mask), min_equal=0.9)[0]
    assert not judge(mask, np.arange(4000) < 58, min_equal=0.9)[0]


@pytest.mark.parametrize(
    ("name", "row", "min_top1"),
    [
        ("Logits", [3, -1], 0.9),
        ("output", [0.2, 0.8], 0.9),
        ("output", range(1000), 0.9),
        ("embedding", [0.6, 0.8], None),
    ],
)
def test_only_classifiers_are_held_to_top1_by_default(tmp_path, name, row, min_top1):
    np.savez(tmp_path / "model_0.npz", out_0=[row])
    outputs = [Tensor(name=name, dtype="float32", shape=(1, len(row)))]
    assert Gates().fill_defaults("w8a8", outputs, tmp_path).min_top1 == min_top1
    assert Gates(min_top1=0).fill_defaults("w8a8", outputs, tmp_path).min_top1 is None


def test_each_output_may_have_limits_of_its_own_or_none(tmp_path):
    kinds = {"boxes": "float32", "aux": "float32", "labels": "int64", "depth": "float32"}
    np.savez(tmp_path / "model_0.npz", **{f"out_{n}": [[1, 2]] for n in range(4)})
    outputs = [Tensor(name=name, dtype=kind, shape=(1, 2)) for name, kind in kinds.items()]
    gates = Gates(by_name={"boxes": {"min_cosine": 0.99}, "aux": {}})
    assert gates.fill_defaults("w8a8", outputs, tmp_path).outputs == [
        *({"min_cosine": 0.99}, {}, {"min_equal": 0.9}, PARTS)
    ]
    with pytest.raises(BuildError, match="Did you mean 'boxes'"):
        Gates(by_name={"boxs": {}}).check_names(outputs)
    with pytest.raises(BuildError, match="'depth' a min_equal"):
        Gates(by_name={"depth": {"min_equal": 1}}).check_names(outputs)
    with pytest.raises(BuildError, match="nothing to check"):
        Gates(by_name={name: {} for name in kinds}).check_names(outputs)


@pytest.mark.parametrize(("k", "passes"), [(4, True), (10, False)])
def test_the_best_few_may_come_in_any_order_and_a_full_sort_may_not(tmp_path, k, passes):
    order = np.argsort(normal(8, 10))[:, :k]
    np.savez(tmp_path / "model_0.npz", out_0=order)
    outputs = [Tensor(name="y", dtype="int64", shape=order.shape)]
    gates = Gates().fill_defaults("w8a8", outputs, tmp_path, traced=[Whole(True, 10, k)])
    score = Score(["y"], gates.model_dump())
    score.add([order], [order[:, ::-1]])
    assert (not score.judge()[0]) == passes
