"""What the NPU refuses is rewritten into operators that it has, with equal results."""

import numpy as np
import onnx
import pytest

from npu_assets.base.onnx_graph import Builder
from npu_assets.boards.onnx import graphs, storage
from npu_assets.boards.onnx.cpu import open_cpu_session, run_session
from npu_assets.boards.onnx.source import Source
from support.board_rig import normal

SIX = (2, 3, 2, 4, 3, 2)


def rewrite(folder, make, *shapes):
    """Return the rewritten graph of `make(net, *inputs)`, having checked that it gives the same."""
    net, sample = Builder("net"), [normal(*shape, seed=n) for n, shape in enumerate(shapes)]
    inputs = [net.input(f"x{n}", "float32", shape) for n, shape in enumerate(shapes)]
    net.op("Reshape", make(net, *inputs), np.array([-1]), out=net.output("y", "float32", ["n"]))
    net.save(folder / "net.onnx")
    [wanted] = run_session(open_cpu_session(folder / "net.onnx"), sample)
    (folder / "scratch").mkdir()
    model = Source("net.onnx", {}).load_simplified(folder, folder / "scratch").model
    storage.save_model(model, folder / "rewritten.onnx")
    onnx.checker.check_model(folder / "rewritten.onnx", full_check=True)
    [found] = run_session(open_cpu_session(folder / "rewritten.onnx"), sample)
    np.testing.assert_allclose(found, wanted, atol=1e-5)
    return model.graph


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize(
    ("equation", "left", "right"),
    [
        ("bchw,bkc->bkhw", (1, 8, 4, 3), (1, 5, 8)),
        ("bmchw,bnmc->bmhwn", (2, 2, 3, 4, 5), (2, 6, 2, 3)),
        ("ij, kj", (3, 4), (5, 4)),
        ("abc,cb->a", (2, 3, 4), (4, 3)),
    ],
)
def test_an_einsum_becomes_a_matmul(tmp_path, equation, left, right, is_constant):
    def make(net, x, other):
        return net.op("Einsum", normal(*left) if is_constant else x, other, equation=equation)

    kinds = {node.op_type for node in rewrite(tmp_path, make, left, right)}
    assert "MatMul" in kinds and "Einsum" not in kinds


def test_an_einsum_that_is_no_product_stays(tmp_path):
    graph = rewrite(tmp_path, lambda net, x: net.op("Einsum", x, x, equation="ij,jk->i"), (3, 3))
    assert "Einsum" in {node.op_type for node in graph}


@pytest.mark.parametrize(("columns", "is_left"), [([0, 1, 2], False), ([2, 1, 0], True)])
def test_a_gather_goes_only_if_it_broadcasts(tmp_path, columns, is_left):
    indices = np.array([[[[0, column] for column in columns]] * 4])
    graph = rewrite(tmp_path, lambda net, x: net.op("GatherND", x, indices), (1, 3))
    assert ("GatherND" in {node.op_type for node in graph}) == is_left


def split_and_swap(net, x):
    first = net.op("Slice", x, *np.array([[0], [1], [3]]))
    return net.op("Concat", net.op("Slice", x, *np.array([[1], [4], [3]])), first, axis=3)


@pytest.mark.parametrize(
    "middle",
    [
        lambda net, x: net.op("Mul", net.op("Sigmoid", x), normal(2, 1, 3, 2)),
        lambda net, x: net.op("Transpose", x, perm=[0, 1, 3, 2, 4, 5]),
        lambda net, x: net.op("Transpose", x, perm=[5, 3, 1, 4, 2, 0]),
        lambda net, x: net.op("Gather", x, np.array(1), axis=3),
        lambda net, x: net.op("Softmax", x, axis=-2),
        lambda net, x: net.op("ReduceSum", x, np.array([2]), keepdims=0),
        lambda net, x: net.op("MatMul", x, normal(2, 5)),
        split_and_swap,
    ],
)
def test_six_axes_become_five_or_fewer(tmp_path, middle):
    graph = rewrite(
        tmp_path, lambda net, x: middle(net, net.op("Reshape", x, np.array(SIX))), [288]
    )
    assert max(len(graphs.get_shape(value)) for node in graph for value in node.outputs) <= 5
