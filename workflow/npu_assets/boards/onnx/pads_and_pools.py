"""These passes rewrite pads, crops and pools, which the compiler fuses incorrectly."""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.external_data_helper import uses_external_data

from npu_assets.boards.onnx import graphs

_CROPS = {"Slice", "Split"}
_FOLDED = {"Relu", "Clip", "Reshape", "Squeeze", "Unsqueeze", "Flatten"}
# What each kind of average must be kept apart from.
_FENCED = {"AveragePool": {"Pad", *_CROPS}, "GlobalAveragePool": {"Pad"}, "ReduceMean": {"Pad"}}


def _shapes(graph: onnx.GraphProto) -> dict[str, list[int]]:
    values = (*graph.input, *graph.value_info, *graph.output)
    return {v.name: [axis.dim_value for axis in v.type.tensor_type.shape.dim] for v in values}


def _is_constant(pad: onnx.NodeProto) -> bool:
    return bool(graphs.attributes_of(pad).get("mode", b"constant") == b"constant")


def pad_pools(graph: onnx.GraphProto) -> None:
    """Replace an AveragePool's ceil_mode with explicit padding.

    The NPU averages a window that hangs over the edge wrongly, but not one over padding.
    """
    shapes = {name: shape[2:] for name, shape in _shapes(graph).items()}
    for node in (node for node in graph.node if node.op_type == "AveragePool"):
        given = graphs.attributes_of(node)
        before, after = (np.array(shapes.get(name, [0])) for name in (*node.input, *node.output))
        pads = np.reshape(given.get("pads", [0] * 2 * len(given["kernel_shape"])), (2, -1))
        is_plain = given.get("auto_pad", b"NOTSET") == b"NOTSET" and before.all() and after.all()
        if given.get("ceil_mode") and is_plain and before.size:
            window = (np.array(given["kernel_shape"]) - 1) * given.get("dilations", 1) + 1
            over = (after - 1) * given.get("strides", 1) + window - before - pads.sum(axis=0)
            if (over > 0).any() and not (given.get("count_include_pad") and pads.any()):
                pads[1] += np.maximum(over, 0)
                given |= {"pads": pads.ravel().tolist(), "ceil_mode": 0, "count_include_pad": 0}
                node.ClearField("attribute")
                node.attribute.extend(helper.make_attribute(*item) for item in given.items())


def normalize_pads(graph: onnx.GraphProto) -> None:
    """Give each Pad an amount for every axis, and leave cropping to a Slice."""
    constants, shapes = {t.name: t for t in graph.initializer}, _shapes(graph)
    for node in [node for node in graph.node if node.op_type == "Pad"]:
        x, amounts, value, axes = (*node.input, "", "")[:4]
        if not axes:
            node.input[:] = filter(None, node.input)
        shape = shapes.get(x) or [0]
        if not (all(shape) and constants.keys() >= {amounts, axes} - {""}):
            continue
        pads = np.zeros((2, len(shape)), np.int64)
        chosen = numpy_helper.to_array(constants[axes]) if axes else slice(None)
        pads[:, chosen] = numpy_helper.to_array(constants[amounts]).reshape(2, -1)
        if not axes and pads.min() >= 0:
            continue
        crops, name = np.minimum(pads, 0), node.output[0]
        made = {f"{name}/pads": (pads - crops).ravel()}
        if crops.any():
            bounds = {f"{name}/starts": -crops[0], f"{name}/ends": shape + crops[1]}
            if _is_constant(node):  # then the crop may reach into the border
                bounds[f"{name}/ends"] += (pads - crops).sum(axis=0)
                node.output[0] = f"{name}/padded"
                graph.node.append(graphs.make_added_node("Slice", [node.output[0], *bounds], name))
            else:
                cropped = f"{name}/cropped"
                graph.node.append(graphs.make_added_node("Slice", [x, *bounds], cropped))
                x = cropped
            graph.node[-1].name = f"{node.name or name} (a Pad's cropping)"
            made |= bounds
        graph.initializer.extend(numpy_helper.from_array(made[key], key) for key in made)
        node.input[:] = [x, f"{name}/pads", *filter(None, [value])]
    graphs.sort_nodes(graph)


def add_borders(graph: onnx.GraphProto) -> None:
    """Pad with zeros, then add the border. The NPU cuts a Pad's value to its input's range."""
    constants = {t.name: t for t in graph.initializer if not uses_external_data(t)}
    shapes = _shapes(graph)
    for node in [node for node in graph.node if node.op_type == "Pad" and len(node.input) == 3]:
        shape = shapes.get(node.input[0]) or [0]
        if _is_constant(node) and all(shape) and constants.keys() >= set(node.input[1:]):
            pads, value = (numpy_helper.to_array(constants[name]) for name in node.input[1:])
            if value.dtype == np.float32 and 0 < abs(value.item()) < 1e30:
                pads, result = pads.reshape(2, -1).T, node.output[0]
                inside = np.zeros(np.where(pads.any(axis=1), shape, 1), np.float32)
                border = np.pad(inside, pads, constant_values=value.item())
                graph.initializer.append(numpy_helper.from_array(border, f"{result}/border"))
                node.input[2:], node.output[0] = [], f"{result}/zeros"
                graph.node.append(
                    graphs.make_added_node("Add", [node.output[0], f"{result}/border"], result)
                )
                graph.node[-1].name = f"{node.name or result} (a Pad's value)"
    graphs.sort_nodes(graph)


def _folded_into(name: str, makers: Mapping[str, onnx.NodeProto]) -> Iterator[str]:
    """The kinds of operator that lead to a value, as far back as the compiler may see through."""
    while maker := makers.get(name):
        kind = maker.op_type
        yield kind
        if kind not in _FOLDED | _CROPS and (kind, len(maker.input)) != ("Concat", 1):
            return
        name = maker.input[0]


def fence_pools(graph: onnx.GraphProto) -> None:
    """Put Max(x, x) between a Pad or a crop and an average, so that they stay apart.

    Folded together, they count the wrong values, read the wrong ones, or crash.
    """
    makers = graphs.map_producers(graph)
    for pool in [node for node in graph.node if node.op_type in _FENCED]:
        x = pool.input[0]
        if _FENCED[pool.op_type].intersection(_folded_into(x, makers)):
            pool.input[0] = f"{pool.output[0]}/fenced"
            graph.node.append(graphs.make_added_node("Max", [x, x], pool.input[0]))
            graph.node[-1].name = f"{pool.name or pool.output[0]} (an average's input)"
    graphs.sort_nodes(graph)
