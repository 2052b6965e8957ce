"""These passes finish the models of a bundle that needs the CPU for some operators or casts."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedOpsetsPass

from npu_assets.base.onnx_graph import IR_VERSION
from npu_assets.boards.interface import Interface, Offload
from npu_assets.boards.onnx import graphs, storage
from npu_assets.boards.onnx.float_types import restore_io_types
from npu_assets.boards.onnx.offload import count_offload
from npu_assets.boards.onnx.whole_outputs import snap_to_whole
from npu_assets.qnn.metadata import Graph, Metadata


def _point_at_binary(graph: ir.Graph, node: ir.Node, compiled: Graph, context: str | bytes) -> None:
    """Replace an EPContext node with one that has the bundle's binary and its order of tensors."""
    is_embedded = isinstance(context, bytes)
    if is_embedded and not node.attributes.get_int("main_context"):
        context = b""  # it finds its graph in the first node's context
    node.attributes.add(ir.AttrInt64("embed_mode", int(is_embedded)))
    node.attributes.add(ir.Attr("ep_cache_context", ir.AttributeType.STRING, context))
    attributes = dict(sorted(node.attributes.items()))
    values = graphs.map_values(graph)
    inputs = [values[tensor.name] for tensor in compiled.inputs]
    outputs = [values[tensor.name] for tensor in compiled.outputs]
    new = ir.node(
        node.op_type,
        inputs,
        attributes,
        domain=node.domain,
        num_outputs=len(outputs),
        name=node.name,
    )
    new.doc_string = node.doc_string
    ir.convenience.replace_nodes_and_values(graph, node, [node], [new], outputs, new.outputs)


def wrap_partial(source: Path, metadata: Metadata, context: str | bytes, target: Path) -> Offload:
    """Point the provider's own model at the bundle's binary, in a version that all can read."""
    model = storage.open_model(source)
    storage.attach_weights(model, source.parent)
    graph = model.graph
    compiled = {each.name: each for each in metadata.graphs}
    for node in [node for node in graph if node.op_type == "EPContext"]:
        _point_at_binary(graph, node, compiled[graphs.get_name(node)], context)
    RemoveUnusedOpsetsPass()(model)
    # The provider writes both of these in an order that changes from run to run.
    for domain in sorted(model.opset_imports):
        model.opset_imports[domain] = model.opset_imports.pop(domain)
    for name in sorted(graph.initializers):
        graph.register_initializer(graph.initializers.pop(name))
    model.ir_version = IR_VERSION
    storage.save_model(model, target)
    return count_offload(model)


def convert_io(
    folder: Path, interface: Interface, io_types: Mapping[str, str], whole_outputs: Sequence[int]
) -> Interface:
    """Make whole-number outputs exact, restore `io_types`, and return the model's interface."""
    path = folder / interface.file
    model = storage.open_model(path)
    snap_to_whole(model.graph, whole_outputs)
    restored = restore_io_types(model, interface, io_types)
    storage.save_model(model, path)
    return restored
