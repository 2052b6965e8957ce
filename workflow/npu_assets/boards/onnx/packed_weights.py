"""This pass expands a float model's low-bit weights, for our own quantiser."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from npu_assets.boards.interface import Array
from npu_assets.boards.onnx import graphs, model_file

_PRODUCTS, _LOOKUP = ("MatMulNBits", "MatMulBnb4"), "GatherBlockQuantized"
_BIAS = 5  # its place among the inputs of MatMulNBits
_ROWS = 1024


def _applied(
    model: onnx.ModelProto, node: onnx.NodeProto, place: int, feeds: list[Array], folder: Path
) -> list[Array]:
    """Run ONNX Runtime's own kernel on each feed, which spares us every packing's rules."""
    kind = helper.np_dtype_to_tensor_dtype(feeds[0].dtype)
    graph = helper.make_graph(
        [node],
        "unpack",
        [helper.make_tensor_value_info(node.input[place], kind, None)],
        [helper.make_empty_tensor_value_info(node.output[0])],
        [tensor for tensor in model.graph.initializer if tensor.name in node.input],
    )
    alone = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    path = folder / "unpack.onnx"
    path.write_bytes(alone.SerializeToString())
    session = model_file.cpu_session(path)
    return [model_file.run(session, [feed])[0] for feed in feeds]


def unpack(model: onnx.ModelProto, folder: Path) -> None:
    """Replace block-quantised MatMul and Gather nodes with plain ones on float weights."""
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    if not (packed := [node for node in graph.node if node.op_type in (*_PRODUCTS, _LOOKUP)]):
        return
    for node in packed:
        place = 1 if node.op_type == _LOOKUP else 0
        given, result, settings = node.input[place], node.output[0], graphs.attributes_of(node)
        if given in constants or set(node.input) - {"", given} - constants.keys():
            continue
        name, bias = f"{result}/weights", "".join(node.input[_BIAS:])
        if node.op_type == _LOOKUP:
            axis = settings.get("gather_axis", 0)
            rows = np.arange(constants[node.input[0]].dims[axis])
            [weights] = _applied(model, node, place, [rows], folder)
            plain = helper.make_node("Gather", [name, given], [result], node.name, axis=axis)
        else:
            del node.input[_BIAS:]
            graphs.keep_only(
                node.attribute, [a for a in node.attribute if "accuracy" not in a.name]
            )
            size = settings["K"]
            feeds = [
                np.eye(min(_ROWS, size - n), size, n, "float32") for n in range(0, size, _ROWS)
            ]
            weights = np.concatenate(_applied(model, node, place, feeds, folder))
            plain = helper.make_node("MatMul", [given, name], [result], node.name)
            if bias:
                plain.output[0] = f"{result}/unbiased"
                graph.node.add(op_type="Add", input=[plain.output[0], bias], output=[result])
        graph.initializer.append(numpy_helper.from_array(weights, name))
        node.CopyFrom(plain)
    graphs.sort_nodes(graph)
    graphs.drop_unused(graph)
