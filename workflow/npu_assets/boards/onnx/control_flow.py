"""These passes put If, Loop and Scan in forms that the quantiser and compiler take."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from npu_assets.boards.onnx import graphs
from npu_assets.boards.onnx.protos import ADDED, QUANTIZE
from npu_assets.boards.onnx.versions import find_opset

_FEW_VALUES = 15  # ONNX Runtime keeps larger constants in a form that it cannot write out again


def _hoist_constants(graph: ir.Graph) -> None:
    """Move the large constants of subgraphs to the main graph.

    onnx-ir's passes would also move the small ones, and would leave those that are outputs.
    """
    for number, body in enumerate(graph.subgraphs()):
        for value in [*body.initializers.values(), *(node.outputs[0] for node in body)]:
            tensor = ir.convenience.get_const_tensor(value)
            if tensor is None or tensor.size <= _FEW_VALUES:
                continue
            name = graphs.get_name(value)
            outer = graphs.add_initializer(graph, f"{name}/outer{number}", tensor)
            graphs.replace_inputs(value.consumers(), {value: outer})
            if value.is_graph_output():
                copy = graphs.add_node(
                    body, "Identity", [outer], graphs.make_value_like(value, name)
                )
                value.replace_all_uses_with(copy, replace_graph_outputs=True)
            if producer := value.producer():
                body.remove(producer, safe=True)
            else:
                del body.initializers[name]


def convert_constants_to_inputs(model: ir.Model) -> dict[str, ir.TensorProtocol]:
    """Make inputs of the constants that subgraphs read. The provider loses them otherwise."""
    graph = model.graph
    _hoist_constants(graph)
    inputs, taken = {}, {}
    for value in dict.fromkeys(value for node in graph for value in graphs.list_captured(node)):
        if (tensor := ir.convenience.get_const_tensor(value)) is not None:
            name = f"{ADDED}{value.name}"
            inputs[value] = ir.val(name, tensor.dtype, tensor.shape.numpy())
            taken[name] = tensor
    graph.inputs.extend(inputs.values())
    for body in (body for node in graph for body in graphs.list_subgraphs(node)):
        graphs.replace_inputs(body, inputs)
    RemoveUnusedNodesPass()(model)
    return taken


def restore_constants(graph: ir.Graph, taken: Mapping[str, ir.TensorProtocol]) -> None:
    """Turn the inputs that `convert_constants_to_inputs` made back into initializers."""
    for value in list(graph.inputs):
        if value.name in taken:
            value.const_value = taken[graphs.get_name(value)]
            graph.register_initializer(value)
            graph.inputs.remove(value)


def shape_loop_results(graph: ir.Graph) -> None:
    """Give each loop-carried output its shape, where the body keeps it.

    ONNX infers no shape for what a Loop carries, which would keep its consumers off the NPU.
    """
    for loop in (node for node in graph if node.op_type == "Loop"):
        [body] = graphs.list_subgraphs(loop)
        for first, last, result in zip(
            loop.inputs[2:], body.outputs[1:], loop.outputs, strict=False
        ):
            if first is None or result.type is None or result.is_graph_output():
                continue
            if first.type is not None and (first.type, first.shape) == (last.type, last.shape):
                result.shape = last.shape


def follow_quantizer(before: ir.Graph, after: ir.Graph) -> None:
    """Let subgraphs read quantised values too; the quantiser does not look inside them.

    A second consumer of an operator's float result would keep the operator off the NPU.
    """
    consumers = graphs.map_consumers(after)
    computed = {value.name for node in before for value in node.outputs}
    for node in after:
        dequantized = {
            value: consumers[quantizer.outputs[0]][0].outputs[0]
            for value in graphs.list_captured(node)
            if value.name in computed
            for quantizer in consumers[value]
            if quantizer.op_type == QUANTIZE
        }
        for body in graphs.list_subgraphs(node):
            graphs.replace_inputs(body, dequantized)


def _wrap_in_loop(model: ir.Model, node: ir.Node, once: ir.Value, first_axis: ir.Value) -> None:
    """Move a node into a Loop that carries its inputs unchanged, and stacks its outputs."""
    graph, stem = model.graph, f"{ADDED}cpu/{node.name}"
    consumed = [value for value in graphs.list_consumed(node) if not value.is_initializer()]
    carried = {v: graphs.make_value_like(v, f"{stem}/in{n}") for n, v in enumerate(consumed)}
    counter = ir.val(f"{stem}/round", ir.DataType.INT64, [])
    going = ir.val(f"{stem}/going", ir.DataType.BOOL, [])
    body = ir.Graph([counter, going, *carried.values()], [], nodes=[], name=stem)
    results = [value for value in node.outputs if value.name]
    unused = [ir.Value(name=f"{value.name}/last") for value in carried.values()]
    stacks = [ir.Value(name=f"{value.name}/stacked") for value in results]
    inputs, outputs = [once, None, *consumed], [*unused, *stacks]
    node.prepend(ir.node("Loop", inputs, {"body": body}, outputs=outputs, name=stem))
    for value, stack in zip(results, stacks, strict=True):
        outer = graphs.split_value(value, f"{value.name}/inside")
        if find_opset(model) >= 13:
            graphs.add_node(graph, "Squeeze", [stack, first_axis], outer)
        else:
            graphs.add_node(graph, "Squeeze", [stack], outer, axes=[0])
    graph.remove(node)
    body.append(node)
    graphs.replace_inputs([node], carried)
    kept = {going: f"{stem}/still"} | {value: f"{value.name}/kept" for value in carried.values()}
    for value, name in kept.items():
        copy = graphs.add_node(body, "Identity", [value], graphs.make_value_like(value, name))
        body.outputs.append(copy)
    body.outputs.extend(results)


def keep_on_cpu(model: ir.Model, names: Collection[str]) -> None:
    """Put each named node in a Loop of one round, which no NPU takes.

    So the choice is in the model itself, and holds where a device compiles that. What the node
    reads goes in by the Loop's inputs, since the provider cuts the graph by those alone.
    """
    graph = model.graph
    if chosen := [node for node in graph if node.name in names]:
        once = graphs.add_initializer(graph, f"{ADDED}once", np.array(1))
        first_axis = graphs.add_initializer(graph, f"{ADDED}first", np.array([0]))
        for node in chosen:
            _wrap_in_loop(model, node, once, first_axis)
        graph.sort()


def list_control_flow_nodes(graph: ir.Graph) -> list[str]:
    """Return the names of the nodes with subgraphs.

    The provider takes some Ifs, and computes their convolutions wrongly.
    """
    if found := [node for node in graph if graphs.list_subgraphs(node)]:
        graphs.name_nodes(graph)
    return graphs.list_names(found)
