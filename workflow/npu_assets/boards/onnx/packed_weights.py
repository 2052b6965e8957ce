"""This pass expands a float model's low-bit weights, for our own quantiser."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from npu_assets.boards.interface import Array
from npu_assets.boards.onnx import graphs, storage
from npu_assets.boards.onnx.cpu import open_cpu_session, run_session

_PRODUCTS, _LOOKUP = ("MatMulNBits", "MatMulBnb4"), "GatherBlockQuantized"
_BIAS = 5  # its index among the inputs of MatMulNBits
_ROWS = 1024


def _run_node(
    model: ir.Model, node: ir.Node, data: ir.Value, feeds: list[Array], folder: Path
) -> list[Array]:
    """Run ONNX Runtime's own kernel on each feed, which spares us every packing's rules."""
    graph = ir.convenience.extract(model.graph, [data], node.outputs)
    graph.inputs[0].type = ir.TensorType(ir.DataType.from_numpy(feeds[0].dtype))
    graph.inputs[0].shape = None
    graph.outputs[0].type = graph.outputs[0].shape = None
    path = folder / "unpack.onnx"
    storage.save_model(ir.Model(graph, ir_version=model.ir_version), path)
    session = open_cpu_session(path)
    return [run_session(session, [feed])[0] for feed in feeds]


def _unpack_lookup(model: ir.Model, node: ir.Node, folder: Path) -> None:
    codes, indices = graphs.get_input(node).const_value, graphs.get_input(node, 1)
    assert codes is not None
    axis = node.attributes.get_int("gather_axis", 0)
    [weights] = _run_node(model, node, indices, [np.arange(codes.shape.numpy()[axis])], folder)
    table = graphs.add_initializer(model.graph, f"{node.outputs[0].name}/weights", weights)
    node.domain, node.op_type = "", "Gather"
    node.attributes.clear()
    node.attributes.add(ir.AttrInt64("axis", axis))
    graphs.set_inputs(node, [table, indices])


def _unpack_product(model: ir.Model, node: ir.Node, folder: Path) -> None:
    x, y = graphs.get_input(node), node.outputs[0]
    bias = node.inputs[_BIAS] if len(node.inputs) > _BIAS else None
    graphs.set_inputs(node, node.inputs[:_BIAS])
    node.attributes.pop("accuracy_level", None)
    size = node.attributes["K"].as_int()
    identity = [
        np.eye(min(_ROWS, size - start), size, start, "float32") for start in range(0, size, _ROWS)
    ]
    weights = np.concatenate(_run_node(model, node, x, identity, folder))
    node.domain, node.op_type = "", "MatMul"
    node.attributes.clear()
    graphs.set_inputs(node, [x, graphs.add_initializer(model.graph, f"{y.name}/weights", weights)])
    if bias:
        result = graphs.split_value(y, f"{y.name}/unbiased")
        graphs.add_node(model.graph, "Add", [y, bias], result, name="")


def unpack_weights(model: ir.Model, folder: Path) -> None:
    """Replace block-quantised MatMul and Gather nodes with plain ones on float weights."""
    packed = [node for node in model.graph if node.op_type in (*_PRODUCTS, _LOOKUP)]
    for node in packed:
        is_lookup = node.op_type == _LOOKUP
        computed = [value for value in node.inputs if value and not value.is_initializer()]
        if is_lookup and computed == [node.inputs[1]]:
            _unpack_lookup(model, node, folder)
        elif not is_lookup and computed == [node.inputs[0]]:
            _unpack_product(model, node, folder)
    if packed:
        model.graph.sort()
        RemoveUnusedNodesPass()(model)
