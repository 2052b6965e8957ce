"""These passes put If, Loop and Scan in forms that the quantiser and compiler take."""

from collections.abc import Collection, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from npu_assets.boards.onnx import graphs
from npu_assets.boards.onnx.graphs import ADDED, make_added_node
from npu_assets.boards.onnx.versions import opset_of

_FEW_VALUES = 15  # ONNX Runtime keeps larger constants in a form that it cannot write out again


def _is_stored(node: onnx.NodeProto) -> bool:
    return node.op_type == "Constant" and node.attribute[0].HasField("t")


def _hoist_constants(graph: onnx.GraphProto) -> None:
    for number, inner in enumerate(list(graphs.all_graphs(graph))[1:]):
        constants = {tensor.name: tensor for tensor in inner.initializer}
        constants |= {n.output[0]: n.attribute[0].t for n in inner.node if _is_stored(n)}
        constants = {n: t for n, t in constants.items() if np.prod(t.dims) > _FEW_VALUES}
        names = {name: f"{name}/outer{number}" for name in constants}
        for name, tensor in constants.items():
            graph.initializer.append(tensor)
            graph.initializer[-1].name = names[name]
        graphs.keep_only(inner.node, [n for n in inner.node if names.keys().isdisjoint(n.output)])
        graphs.keep_only(inner.initializer, [t for t in inner.initializer if t.name not in names])
        graphs.redirect(inner.node, names)
        given = dict.fromkeys(value.name for value in inner.output if value.name in names)
        inner.node.extend(make_added_node("Identity", [names[name]], name) for name in given)


def turn_constants_into_inputs(graph: onnx.GraphProto) -> list[TensorProto]:
    """Make inputs of the constants that subgraphs read. The provider loses them otherwise."""
    _hoist_constants(graph)
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for n in graph.node if _is_stored(n)}
    read = (name for node in graph.node for name in graphs.list_captured(node))
    names, taken = {name: f"{ADDED}{name}" for name in read if name in constants}, []
    for name in names:
        tensor = TensorProto()
        taken.append(tensor)
        tensor.CopyFrom(constants[name])
        tensor.name = names[name]
        graph.input.append(
            helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        )
    for inner in (inner for node in graph.node for inner in graphs.subgraphs(node)):
        graphs.redirect(inner.node, names)
    graphs.drop_unused(graph)
    return taken


def restore_constants(graph: onnx.GraphProto, taken: Sequence[TensorProto]) -> None:
    """Turn the inputs that `turn_constants_into_inputs` made back into initializers."""
    names = {tensor.name for tensor in taken}
    graphs.keep_only(graph.input, [value for value in graph.input if value.name not in names])
    graph.initializer.extend(taken)


def shape_loop_results(graph: onnx.GraphProto) -> None:
    """Give each loop-carried output its shape, where the body keeps it.

    ONNX infers no shape for what a Loop carries, which would keep its readers off the NPU.
    """
    known = {v.name: v for v in (*graph.input, *graph.value_info)}
    for node in (node for node in graph.node if node.op_type == "Loop"):
        [body] = graphs.subgraphs(node)
        for first, last, result in zip(node.input[2:], body.output[1:], node.output, strict=False):
            if first in known and result in known and known[first].type == last.type:
                known[result].type.CopyFrom(last.type)


def follow_quantizer(before: onnx.GraphProto, after: onnx.GraphProto) -> None:
    """Let subgraphs read quantised values too; the quantiser does not look inside them.

    A second reader of an operator's float result would keep the operator off the NPU.
    """
    readers, made = graphs.map_consumers(after), graphs.map_producers(before)
    for node in (node for node in after.node if graphs.subgraphs(node)):
        names = {}
        for name in graphs.list_captured(node):
            if name in made:
                for quantize in (n for n in readers[name] if n.op_type == graphs.QUANTIZE):
                    names[name] = readers[quantize.output[0]][0].output[0]
        for inner in graphs.subgraphs(node):
            graphs.redirect(inner.node, names)


def keep_on_cpu(model: onnx.ModelProto, names: Collection[str]) -> None:
    """Put each named node in a Loop of one round, which no NPU takes.

    So the choice is in the model itself, and holds where a device compiles that. What the node
    reads goes in by the Loop's inputs, since the provider cuts the graph by those alone.
    """
    graph, once, first = model.graph, f"{ADDED}once", f"{ADDED}first"
    if not (chosen := [node for node in graph.node if node.name in names]):
        return
    graph.initializer.append(numpy_helper.from_array(np.array(1), once))
    graph.initializer.append(numpy_helper.from_array(np.array([0]), first))
    types = {v.name: v.type.tensor_type for v in (*graph.input, *graph.value_info, *graph.output)}

    def declare(name: str, like: str) -> onnx.ValueInfoProto:
        value = onnx.ValueInfoProto(name=name)
        if like in types and types[like].elem_type:
            value.type.tensor_type.CopyFrom(types[like])
        return value

    opset = opset_of(model)
    constants = {tensor.name for tensor in graph.initializer}
    for node in chosen:
        results, stem = list(filter(None, node.output)), f"{ADDED}cpu/{node.name}"
        node.output[:] = [name and f"{name}/inside" for name in node.output]
        counter, going, still = (f"{stem}/{word}" for word in ("round", "going", "still"))
        read = (name for name in graphs.list_consumed(node) if name not in constants)
        carried = {name: f"{stem}/in{n}" for n, name in enumerate(dict.fromkeys(read))}
        graphs.redirect([node], carried)
        body = helper.make_graph(
            [node, make_added_node("Identity", [going], still)],
            stem,
            [
                helper.make_tensor_value_info(counter, TensorProto.INT64, []),
                helper.make_tensor_value_info(going, TensorProto.BOOL, []),
            ],
            [helper.make_tensor_value_info(still, TensorProto.BOOL, [])],
        )
        for name, inner in carried.items():
            body.node.append(make_added_node("Identity", [inner], f"{inner}/kept"))
            body.input.append(declare(inner, name))
            body.output.append(declare(f"{inner}/kept", name))
        for name in results:
            body.output.append(declare(f"{name}/inside", name))
            stacked = [f"{name}/stacked", first]
            graph.node.append(
                make_added_node("Squeeze", stacked, name)
                if opset >= 13
                else make_added_node("Squeeze", stacked[:1], name, axes=[0])
            )
        given = [*(f"{n}/last" for n in carried.values()), *(f"{n}/stacked" for n in results)]
        node.CopyFrom(helper.make_node("Loop", [once, "", *carried], given, stem, body=body))
    graphs.sort_nodes(graph)


def list_control_flow_nodes(graph: onnx.GraphProto) -> list[str]:
    """Return the names of the nodes with subgraphs.

    The provider takes some Ifs, and computes their convolutions wrongly.
    """
    if found := [node for node in graph.node if graphs.subgraphs(node)]:
        graphs.name_nodes(graph)
    return [node.name for node in found]
