"""What the record step takes for labels and for near ties."""

import numpy as np
import onnx
import pytest
from onnx import helper

from npu_assets.base.onnx_graph import Builder
from npu_assets.boards.evaluation import EvaluationSettings
from npu_assets.boards.gates import Gates
from npu_assets.boards.onnx.record import record
from npu_assets.boards.onnx.source import Source
from npu_runner.scoring.recorded import Recorded
from npu_runner.scoring.score import Score
from support.board_rig import normal


@pytest.fixture
def net():
    net = Builder("net")
    net.input("x", "float32", (1, 64, 16))
    return net


def faults(net, folder, change, samples=None, **gates):
    """Of an NPU that gives `change` of each right output."""
    net.save(folder / "net.onnx")
    np.savez(data := folder / "x.npz", x=normal(4, 64, 16) if samples is None else samples)
    given = {
        "evaluating": EvaluationSettings(4, data),
        "gates": Gates(**gates),
        "precision": "w8a8",
    }
    record(folder=folder, source=Source("net.onnx", {}), **given, output=folder / "recorded")
    recorded = Recorded(folder / "recorded")
    names = [value.name for value in onnx.load(folder / "net.onnx").graph.output]
    score = Score(names, recorded.about["gates"])
    for number in range(4):
        with np.load(folder / f"recorded/model_{number}.npz") as arrays:
            wanted = [arrays[f"out_{n}"] for n in range(len(names))]
        score.add(wanted, list(map(change, wanted)), None, recorded._load_ties(number))
    return score.judge()[0]


def test_a_masked_class_makes_no_ties_of_the_others(net, tmp_path):
    scores = net.op("Add", net.op("MatMul", "x", normal(16, 10)), -1e4 * np.eye(10, dtype="f")[0])
    net.op("ArgMax", scores, axis=-1, out=net.output("y", "int64", None))
    assert faults(net, tmp_path, lambda labels: labels % 9 + 1)


def test_labels_that_nothing_shakes_are_labels_still(net, tmp_path):
    classes = np.zeros((16, 1000), "f")
    classes[range(16), range(900, 996, 6)] = 1
    net.op("ArgMax", net.op("MatMul", "x", classes), axis=-1, out=net.output("y", "int64", None))
    sure = np.tile(np.eye(16, dtype="f"), (4, 4, 1))
    [fault] = faults(net, tmp_path, lambda labels: labels + 1, sure)
    assert "min_equal" in fault


def test_sizes_lists_and_a_skipped_infinity_are_recorded(net, tmp_path):
    y = net.op("MatMul", "x", normal(16, 16))
    size = net.op("Floor", net.op("Cast", net.op("Shape", y, start=2), to=onnx.TensorProto.FLOAT))
    shape = net.op("Concat", np.array([64]), net.op("Cast", size, to=7), axis=0)
    net.op("Reshape", y, shape, out=net.output("rows", "float32", None))
    listed = net.op("SplitToSequence", net.op("ArgMax", y, axis=-1), axis=0)
    net.op("SequenceAt", listed, np.array(0), out=net.output("labels", "int64", None))
    net.op("Log", net.op("Relu", y), out=net.output("logs", "float32", None))
    assert not faults(net, tmp_path, np.copy, by_name={"logs": {}})
    assert not list(tmp_path.glob("recorded/ties*"))


def test_a_label_map_of_close_scores_gets_no_allowance(net, tmp_path):
    scores = net.op("MatMul", "x", normal(16, 2))
    labels = net.op("Cast", net.op("ArgMax", scores, axis=-1), to=onnx.TensorProto.FLOAT)
    net.op("Identity", labels, out=net.output("y", "float32", None))
    close = normal(4, 64, 16, scale=0.001)
    close[:, 0] *= 1e4  # beside this position, all others are near ties
    [fault] = faults(net, tmp_path, lambda labels: 1 - labels, close)
    assert fault.startswith("0.0% equal in 'y'")


def rank(net):
    """Rows of a score and a class id, the best first."""
    inputs = [net.op("MatMul", "x", normal(16, 90)), net.constant([5])]
    net.graph.node.append(helper.make_node("TopK", inputs, ["top", "places"]))
    columns = (net.op("Unsqueeze", name, [3]) for name in ("top", net.op("Cast", "places", to=1)))
    net.op("Concat", *columns, axis=3, out=net.output("y", "float32", None))


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda ids: ids[..., ::-1], None),
        (lambda ids: ids + 1, "in any order"),
        (lambda ids: ids + 0.001, "0.0% of the whole numbers in 'y' whole"),
    ],
)
def test_ranked_ids_may_swap_places_but_must_be_whole_and_present(net, tmp_path, change, fault):
    rank(net)
    found = faults(net, tmp_path, lambda rows: np.stack([rows[..., 0], change(rows[..., 1])], -1))
    assert [fault in words for words in found] == ([True] if fault else [])
