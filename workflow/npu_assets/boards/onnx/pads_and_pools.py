"""These passes rewrite pads, crops and pools, which the compiler fuses incorrectly."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from npu_assets.boards.interface import Array
from npu_assets.boards.onnx import graphs

_CROPS = {"Slice", "Split"}
_FOLDED = {"Relu", "Clip", "Reshape", "Squeeze", "Unsqueeze", "Flatten"}
# What each kind of average must be kept apart from.
_FENCED = {"AveragePool": {"Pad", *_CROPS}, "GlobalAveragePool": {"Pad"}, "ReduceMean": {"Pad"}}


def _is_static(shape: list[int]) -> bool:
    return bool(shape) and all(shape)


def _has_constant_mode(pad: ir.Node) -> bool:
    return pad.attributes.get_string("mode", "constant") == "constant"


def pad_pools(graph: ir.Graph) -> None:
    """Replace an AveragePool's ceil_mode with explicit padding.

    The NPU averages a window that hangs over the edge wrongly, but not one over padding.
    """
    for pool in (node for node in graph if node.op_type == "AveragePool"):
        given = graphs.get_attributes(pool)
        if not given.get("ceil_mode") or given.get("auto_pad", "NOTSET") != "NOTSET":
            continue
        before = graphs.get_shape(graphs.get_input(pool))[2:]
        after = graphs.get_shape(pool.outputs[0])[2:]
        if not (_is_static(before) and _is_static(after)):
            continue
        kernel = np.array(given["kernel_shape"])
        pads = np.reshape(given.get("pads", [0] * 2 * len(kernel)), (2, -1))
        window = (kernel - 1) * given.get("dilations", 1) + 1
        reach = (np.array(after) - 1) * given.get("strides", 1) + window
        overhang = reach - before - pads.sum(axis=0)
        if (overhang > 0).any() and not (given.get("count_include_pad") and pads.any()):
            pads[1] += np.maximum(overhang, 0)
            pool.attributes.add(ir.AttrInt64s("pads", pads.ravel().tolist()))
            pool.attributes.add(ir.AttrInt64("ceil_mode", 0))
            pool.attributes.add(ir.AttrInt64("count_include_pad", 0))


def _move_crop_to_slice(graph: ir.Graph, pad: ir.Node, pads: Array) -> None:
    """Add a Slice that does the work of the negative amounts in `pads`."""
    x, y = graphs.get_input(pad), pad.outputs[0]
    stem, label = y.name, f"{graphs.label_node(pad)} (a Pad's cropping)"
    crops = np.minimum(pads, 0)
    starts, ends = -crops[0], graphs.get_shape(x) + crops[1]
    if _has_constant_mode(pad):  # it pads first, since the crop may reach into the border
        ends += np.maximum(pads, 0).sum(axis=0)
    bounds = [
        graphs.add_initializer(graph, f"{stem}/starts", starts),
        graphs.add_initializer(graph, f"{stem}/ends", ends),
    ]
    if _has_constant_mode(pad):
        result = graphs.split_value(y, f"{stem}/padded")
        y.shape = None
        graphs.add_node(graph, "Slice", [y, *bounds], result, label)
    else:
        cropped = graphs.add_node(graph, "Slice", [x, *bounds], f"{stem}/cropped", label)
        pad.replace_input_with(0, cropped)


def normalize_pads(graph: ir.Graph) -> None:
    """Give each Pad an amount for every axis, and leave cropping to a Slice."""
    for pad in [node for node in graph if node.op_type == "Pad"]:
        _, given_amounts, fill, given_axes = (*pad.inputs, None, None, None)[:4]
        if not given_axes:
            graphs.set_inputs(pad, [value for value in pad.inputs if value])
        shape = graphs.get_shape(graphs.get_input(pad))
        amounts = graphs.read_constant(given_amounts)
        axes = graphs.read_constant(given_axes) if given_axes else np.arange(len(shape))
        if not _is_static(shape) or amounts is None or axes is None:
            continue
        pads = np.zeros((2, len(shape)), np.int64)
        pads[:, axes] = amounts.reshape(2, -1)
        if not given_axes and pads.min() >= 0:
            continue
        name = f"{pad.outputs[0].name}/pads"
        growth = graphs.add_initializer(graph, name, np.maximum(pads, 0).ravel())
        if pads.min() < 0:
            _move_crop_to_slice(graph, pad, pads)
        graphs.set_inputs(pad, [value for value in (pad.inputs[0], growth, fill) if value])
    graph.sort()


def add_borders(graph: ir.Graph) -> None:
    """Pad with zeros, then add the border. The NPU cuts a Pad's value to its input's range."""
    for pad in [node for node in graph if node.op_type == "Pad" and len(node.inputs) == 3]:
        shape = graphs.get_shape(graphs.get_input(pad))
        amounts, fill = map(graphs.read_constant, pad.inputs[1:])
        if not (_has_constant_mode(pad) and _is_static(shape)) or amounts is None or fill is None:
            continue
        if fill.dtype == np.float32 and 0 < abs(fill.item()) < 1e30:
            pads, y = amounts.reshape(2, -1).T, pad.outputs[0]
            inside = np.zeros(np.where(pads.any(axis=1), shape, 1), np.float32)
            values = np.pad(inside, pads, constant_values=fill.item())
            border = graphs.add_initializer(graph, f"{y.name}/border", values)
            label = f"{graphs.label_node(pad)} (a Pad's value)"
            pad.resize_inputs(2)
            result = graphs.split_value(y, f"{y.name}/zeros")
            graphs.add_node(graph, "Add", [y, border], result, label)
    graph.sort()


def _trace_producers(value: ir.Value) -> Iterator[str]:
    """Yield the operator types that lead to a value, as far back as the compiler may fold them."""
    while producer := value.producer():
        yield producer.op_type
        is_lone_concat = producer.op_type == "Concat" and len(producer.inputs) == 1
        if producer.op_type not in _FOLDED | _CROPS and not is_lone_concat:
            return
        value = graphs.get_input(producer)


def fence_pools(graph: ir.Graph) -> None:
    """Put Max(x, x) between a Pad or a crop and an average, so that they stay apart.

    Folded together, they count the wrong values, read the wrong ones, or crash.
    """
    for pool in [node for node in graph if node.op_type in _FENCED]:
        x = graphs.get_input(pool)
        if _FENCED[pool.op_type].intersection(_trace_producers(x)):
            label = f"{graphs.label_node(pool)} (an average's input)"
            fenced = graphs.add_node(graph, "Max", [x, x], f"{pool.outputs[0].name}/fenced", label)
            pool.replace_input_with(0, fenced)
    graph.sort()
