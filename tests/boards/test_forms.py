"""Models as people bring them, through the whole workflow."""

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from npu_assets.base.onnx_graph import Builder
from support.board_rig import CNN, IMAGE, manifest_of, nearness, normal, run_example

X = normal(32, *IMAGE)[:1]
NET = {**CNN, "shapes": {}, "chip": "iq-9075"}


def both(bench, bundle, *inputs):
    """Pairs of outputs: by ONNX's own evaluator, and by the bundle."""
    reference = ReferenceEvaluator(str(bench / "net.onnx"))
    right = reference.run(None, dict(zip(reference.input_names, inputs, strict=True)))
    return list(zip(right, run_example(bundle, *inputs), strict=True))


def test_a_detectors_scores_survive_beside_its_boxes_and_its_labels_are_equal(bench):
    net = Builder("net")
    x = net.input("image", "float32", [1, *IMAGE])
    boxes, scores = (
        net.op("Sigmoid", net.op("Conv", x, normal(count, 3, 1, 1))) for count in (4, 7)
    )
    joined = net.op("Concat", net.op("Mul", boxes, np.float32(416)), scores, axis=1)
    net.op("Reshape", joined, np.array([1, 11, 64]), out=net.output("head", "float32", None))
    net.op("ArgMax", scores, axis=1, out=net.output("labels", "int64", None))
    ids = net.op("Cast", "labels", to=onnx.TensorProto.FLOAT)
    net.op("Concat", boxes, ids, axis=1, out=net.output("rows", "float32", None))
    net.save(bench / "net.onnx")
    bundle, checks = bench.passes({**NET, "precision": "w8a8"})
    (right, found), labels, (_, rows) = both(bench, bundle, X)
    assert np.array_equal(rows[:, 4:], labels[1])
    assert checks["agreement"]["metrics"]["equal"]["rows"] >= 0.9
    assert nearness(right[:, 4:], found[:, 4:]) > 25
    assert np.mean(np.equal(*labels)) > 0.85
    assert "Concat" in manifest_of(bundle)["model"]["raised"]["w8a16"].values()
    assert checks["agreement"]["metrics"]["equal"]["labels"] >= 0.9


def test_both_branches_of_an_if_stay_right_with_cpu_fallback(bench):
    net, branches = Builder("net"), {}
    x = net.input("image", "float32", [1, *IMAGE])
    x = net.op("Relu", net.op("Conv", x, normal(6, 3, 3, 3)), out="features")
    for seed, key in enumerate(("then_branch", "else_branch")):
        inner = Builder(key)
        weights = inner.constant(normal(5, 6, 1, 1, seed=seed), name=f"{key}/weights")
        inner.op("Conv", x, weights, out=inner.output(f"{key}/y", "float32", None), name=key)
        branches[key] = inner.graph
    is_fast = net.op("Equal", net.input("rate", "int64", [1]), np.array([16000]))
    net.op("Tanh", net.op("Mul", net.op("If", is_fast, **branches), np.float32(0.1)), out="y")
    net.output("y", "float32", None)
    net.save(bench / "net.onnx")
    np.savez(bench / "samples.npz", image=normal(32, *IMAGE), rate=np.tile([8000, 16000], 16))
    bundle, checks = bench.passes({**NET, "allow_cpu_fallback": True})
    assert checks["offload"]["metrics"]["cpu_operators"]["If"] == 1
    for rate in (8000, 16000):
        [pair] = both(bench, bundle, X, np.array([rate]))
        assert nearness(*pair) > 30


def test_what_follows_a_loop_runs_on_the_npu(bench):
    net, body = Builder("net"), Builder("body")
    body.input("round", "int64", [])
    body.op("Identity", body.input("going", "bool", []), out=body.output("still", "bool", []))
    state = body.input("state", "float32", [1, *IMAGE])
    body.op("Tanh", state, out=body.output("next", "float32", [1, *IMAGE]))
    x = net.op("Conv", net.input("image", "float32", [1, *IMAGE]), normal(3, 3, 1, 1))
    x = net.op("Loop", np.array(3), np.array(True), x, body=body.graph)
    net.op("Conv", x, normal(5, 3, 1, 1), out=net.output("y", "float32", None))
    net.save(bench / "net.onnx")
    checks = bench.passes({**NET, "allow_cpu_fallback": True})[1]
    assert "Conv" not in checks["offload"]["metrics"]["cpu_operators"]


def test_float64_stays_at_the_ends_and_a_size_comes_from_the_samples(bench):
    net = Builder("net")
    product = net.op(
        "MatMul", net.input("image", "float64", [1, *IMAGE]), normal(8, 8).astype(float)
    )
    net.op("Reshape", product, net.input("size", "int64", [2]), out="y")
    net.output("y", "float64", ["rows", "columns"])
    best = net.op("ArgMax", product, axis=3)
    net.op("Cast", best, to=onnx.TensorProto.DOUBLE, out=net.output("ids", "float64", None))
    net.save(bench / "net.onnx")
    np.savez(bench / "samples.npz", image=normal(32, *IMAGE), size=np.tile([12, 16], (32, 1)))
    bundle, _ = bench.passes({**NET, "allow_cpu_fallback": True})
    (right, found), (_, ids) = both(bench, bundle, X.astype(float), np.array([12, 16]))
    assert np.array_equal(ids, np.rint(ids))
    assert (found.dtype, found.shape) == (np.float64, (12, 16))
    assert nearness(right, found) > 35


def test_an_output_that_is_no_tensor_is_refused_by_its_operator(bench):
    net = Builder("net")
    net.op("SplitToSequence", net.input("image", "float32", [1, *IMAGE]), out="pieces", axis=1)
    listed = onnx.helper.make_tensor_sequence_value_info("pieces", onnx.TensorProto.FLOAT, None)
    net.graph.output.append(listed)
    net.save(bench / "net.onnx")
    assert "SplitToSequence" in bench.fault(NET)
