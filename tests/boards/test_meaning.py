"""Forms that a quantiser or the compiler is apt to change, each run on the emulator."""

from itertools import count

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from npu_assets.base.onnx_graph import CONTRIB, Builder
from npu_assets.base.ort_messages import format_ort_error
from npu_assets.boards.onnx import graphs, quantizer, storage
from npu_assets.boards.onnx.cpu import open_cpu_session
from npu_assets.boards.onnx.emulator import Emulator
from npu_assets.boards.onnx.source import Source
from npu_assets.config.chips import find_chip
from support.board_rig import nearness, normal

SHAPE = (1, 4, 8, 8)
SAMPLES = [[normal(*SHAPE, seed=seed)] for seed in range(8)]


def start(dtype="float32"):
    net = Builder("net")
    return net, net.input("x", dtype, SHAPE)


def finish(net, folder, *results, dtype="float32"):
    for number, result in enumerate(results):
        net.op("Identity", result, out=net.output(f"y{number}", dtype, None))
    net.save(folder / "net.onnx")
    return onnx.load(folder / "net.onnx")


def worst_db(folder, precision, right=None, chip="iq-9075"):
    opened = Source("net.onnx", {}).load_simplified(folder, folder)
    model = opened.model
    if precision != "fp16":
        found = quantizer.calibrate(model, opened.masks, lambda: SAMPLES, precision, folder)
        model = quantizer.quantize_to_qdq(model, found, True)
    on_cpu, [got] = Emulator(find_chip(chip), None, folder).run(model, SAMPLES[:1])
    assert not on_cpu
    right = right or open_cpu_session(folder / "net.onnx").run(None, {"x": SAMPLES[0][0]})
    return min(nearness(*pair) for pair in zip(right, got, strict=True))


@pytest.mark.parametrize("precision", ["w8a8", "w8a16"])
def test_clips_keep_both_limits(tmp_path, precision):
    (net, x), results = start(), []
    pairs = [(0.25, 2), (-2, -0.5), (1,), (None, -1), (-1, 1), (0, 0.5), (0.5, np.inf)]
    for seed, limits in enumerate(pairs):
        mixed = net.op("Conv", x, normal(4, 4, 1, 1, seed=seed))
        given = ("" if limit is None else np.float32(limit) for limit in limits)
        results.append(net.op("Clip", mixed, *given))
    results += [net.op("Relu", net.op("Tanh", x)), mixed]  # a fixed range, and a second reader
    finish(net, tmp_path, *results)
    assert worst_db(tmp_path, precision) > 25


@pytest.mark.parametrize("precision", ["w8a8", "w8a16"])
def test_a_limit_survives_the_next_one_and_a_pad_keeps_its_value(tmp_path, precision):
    net, x = start()
    first, second = (net.op("Conv", x, normal(4, 4, 1, 1, seed=seed)) for seed in (0, 1))
    twice = net.op("Relu", net.op("Clip", first, np.float32(-1), np.float32(1)))
    pads = np.array([0, 0, 1, 0, 0, 0, 1, 2])
    finish(net, tmp_path, twice, net.op("Pad", net.op("Relu", second), pads, np.float32(-2)))
    assert worst_db(tmp_path, precision) > 25


@pytest.mark.parametrize("chip", ["iq-9075", "rb3-gen2"])
def test_a_product_of_two_activations_keeps_16_bits_of_both(tmp_path, chip):
    net, x = start()
    keys = net.op("Transpose", x, perm=[0, 1, 3, 2])
    positive = net.op("Relu", net.op("MatMul", x, x))
    finish(net, tmp_path, net.op("MatMul", x, keys), positive)
    assert worst_db(tmp_path, "w8a16", chip=chip) > 60  # with 8 bits it is 36


def test_a_pad_may_name_its_axes_and_may_crop(tmp_path):
    net, x = start()
    positive, value = net.op("Relu", net.op("Conv", x, normal(4, 4, 1, 1))), np.float32(-2)
    finish(
        net,
        tmp_path,
        net.op("Pad", positive, [1, 0, 2, 1], value, [-1, 2]),
        net.op("Pad", positive, [0, 0, -1, 1, 0, 0, 2, -3], value),
        net.op("Pad", positive, [2, -1], "", [3]),
        net.op("Pad", positive, [1, 2], "", [2], mode="reflect"),
        net.op("Pad", positive, [0, 0, 0, 3, 0, 0, 0, 1], value, ""),
        net.op("Add", net.op("Pad", positive, [3, -10], value, [3]), x),  # crops into its border
    )
    assert worst_db(tmp_path, "w8a16") > 25


@pytest.mark.parametrize("precision", ["w8a16", "fp16"])
def test_an_average_reads_what_a_pad_or_a_crop_leaves(tmp_path, precision):
    net, x = start()

    def cut(kind, *given):
        return net.op(kind, net.op("Conv", x, normal(4, 4, 1, 1, seed=next(seeds))), *given)

    def pool(y, **window):
        return net.op("AveragePool", y, kernel_shape=[3, 3], **window)

    seeds, border = count(), ([1, 1, 1, 1], "", [2, 3])
    finish(
        net,
        tmp_path,
        pool(cut("Slice", [1], [8], [2])),
        pool(net.op("Relu", cut("Slice", [1], [7], [3]))),
        pool(net.op("Reshape", cut("Slice", [1], [8], [2]), [1, 4, 7, 8])),
        pool(net.op("Concat", cut("Slice", [1], [8], [2]), axis=1)),
        pool(cut("Pad", [0, 0, 1, -1, 0, 0, 1, 1])),
        pool(cut("Pad", *border)),
        pool(cut("Pad", *border), pads=[1, 1, 1, 1]),
        pool(cut("Pad", *border), strides=[2, 2], ceil_mode=1),
        net.op("GlobalAveragePool", cut("Pad", *border)),
        net.op("ReduceMean", cut("Pad", *border), [2, 3]),
    )
    assert worst_db(tmp_path, precision) > 35


def hard_swishes(folder):
    net, x = start()
    first, second = (net.op("Conv", x, normal(4, 4, 1, 1, seed=seed)) for seed in (0, 1))
    pair = net.op("Mul", second, net.op("HardSigmoid", second, alpha=1 / 6), name="pair")
    return finish(net, folder, net.op("HardSwish", first, name="one"), net.op("Neg", pair))


@pytest.mark.parametrize("precision", ["w8a8", "w8a16", "fp16"])
def test_hard_swish_is_right_as_one_operator_or_as_two(tmp_path, precision):
    hard_swishes(tmp_path)
    model = Source("net.onnx", {}).load_simplified(tmp_path, tmp_path).model
    assert {n.name for n in model.graph if n.op_type == "HardSwish"} == {"one", "pair"}
    assert worst_db(tmp_path, precision) > (40 if precision == "fp16" else 25)


def test_an_operator_that_is_wrong_only_when_merged_is_found(tmp_path):
    model, emulator = hard_swishes(tmp_path), Emulator(find_chip("iq-9075"), None, tmp_path)
    model.graph.node.remove(model.graph.node[-2])  # the other output's
    del model.graph.output[0]
    model = storage.from_proto(model)
    graphs.name_nodes(model.graph)
    order = [node.name for node in model.graph if node.name != "one"]
    assert min(emulator.measure_operator_sqnr(model, SAMPLES[0]).values()) > 40
    assert emulator.find_fusion_fault(model, SAMPLES[0], order, 30)[0] == "pair"


def test_the_parts_of_an_operator_bear_its_name(tmp_path):
    net, x = start()
    finish(net, tmp_path, net.op("Mish", x, name="mine"))
    nodes = Source("net.onnx", {}).load_simplified(tmp_path, tmp_path).model.graph
    assert len(nodes) > 1
    assert all(node.name.startswith("mine (part of a Mish)") for node in nodes)


def test_a_constant_may_serve_in_several_roles(tmp_path):
    net, x = start()
    table, bias = net.constant(normal(8, 8) * np.logspace(-1, 0, 8, dtype="f")), normal(4)
    rows = net.op("Gather", net.op("Reshape", x, np.array([32, 8])), np.arange(8))
    bias = net.constant(bias)
    layers = [net.op("Conv", x, normal(4, 4, 1, 1, scale=s), bias) for s in (0.1, 3)]
    products = net.op("MatMul", x, table), net.op("Gemm", rows, table, transB=1)
    finish(net, tmp_path, *layers, *products, net.op("Add", x, table))
    assert worst_db(tmp_path, "w8a16") > 30


def test_a_pool_averages_only_what_lies_inside(tmp_path):
    net, x = start()
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}
    finish(net, tmp_path, net.op("AveragePool", x, **window))
    assert worst_db(tmp_path, "w8a16") > 40


def test_functions_are_inlined_at_the_newest_opset(tmp_path):
    net, x = start()
    model = finish(net, tmp_path, net.op("Block", x, normal(4, 4, 1, 1), domain="mine"))
    body = [helper.make_node("Conv", ["a", "w"], ["b"]), helper.make_node("Relu", ["b"], ["c"])]
    imports = [helper.make_opsetid("", onnx.defs.onnx_opset_version())]
    block = helper.make_function("mine", "Block", ["a", "w"], ["c"], body, imports)
    imports.append(helper.make_opsetid("mine", 1))
    model = helper.make_model(model.graph, functions=[block], opset_imports=imports)
    onnx.save(model, tmp_path / "net.onnx")
    right = ReferenceEvaluator(model).run(None, {"x": SAMPLES[0][0]})
    assert worst_db(tmp_path, "w8a16", right) > 35


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_other_float_widths_are_quantised_too(tmp_path, dtype):
    net, x = start()
    cast = net.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
    product = net.op("MatMul", cast, normal(8, 8).astype(dtype))
    finish(net, tmp_path, net.op("Cast", product, to=onnx.TensorProto.FLOAT))
    assert worst_db(tmp_path, "w8a16") > 35


@pytest.mark.parametrize("bits", [4, 8])
def test_packed_weights_are_unpacked(tmp_path, bits):
    net, x = start()
    codes = np.random.default_rng(0).integers(0, 256, (6, 2, 4 * bits), np.uint8)
    rows, scales = net.op("Reshape", x, np.array([4, 64])), 1 + normal(12, scale=0.2)
    sizes = {"K": 64, "N": 6, "bits": bits, "block_size": 32}
    finish(net, tmp_path, net.op("MatMulNBits", rows, codes, scales, domain=CONTRIB, **sizes))
    assert worst_db(tmp_path, "w8a16") > 35


def test_a_runtime_error_keeps_its_cause_and_loses_its_source_code(tmp_path):
    net, x = start()
    net.op("Reshape", x, net.input("size", "int64", [1]), out=net.output("y", "float32", None))
    net.save(tmp_path / "net.onnx")
    with pytest.raises(Exception, match="onnxruntime::") as raised:
        open_cpu_session(tmp_path / "net.onnx").run(
            None, {"x": SAMPLES[0][0], "size": np.array([7])}
        )
    said = format_ort_error(raised.value)
    assert "cannot be reshaped" in said
    assert not any(noise in said for noise in ("::", ".h:", "ONNXRuntimeError"))
