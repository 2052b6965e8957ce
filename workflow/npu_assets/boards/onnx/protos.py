"""These helpers read ONNX protobufs. They do not import onnx-ir, which is slow to import."""

from collections.abc import Iterator

import onnx
from onnx import external_data_helper

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
ADDED = "npu-assets/"
"""This starts the name of each node that is ours, and not the user's."""
SNAPPING = ("Round", "Sub", "Abs", "Mul", "Greater", "Where")
"""Nodes of these types make an output's whole numbers exact, on the CPU."""


def walk_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield the graph and all its nested subgraphs, depth first."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from walk_graphs(attribute.g)


def list_external_files(model: onnx.ModelProto) -> list[str]:
    """Return the names of the files in which a model keeps weights."""
    tensors: list[onnx.TensorProto] = []
    for graph in walk_graphs(model.graph):
        tensors += graph.initializer
        tensors += (attribute.t for node in graph.node for attribute in node.attribute)
    external = filter(external_data_helper.uses_external_data, tensors)
    return sorted({external_data_helper.ExternalDataInfo(tensor).location for tensor in external})
