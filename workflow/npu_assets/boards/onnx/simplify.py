"""Rewriting a float model with static shapes into the operators that the NPU runs well."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.external_data_helper import uses_external_data
from onnxruntime.quantization.execution_providers.qnn import preprocess
from onnxruntime.quantization.onnx_model import ONNXModel

from npu_assets.boards.onnx import composites, control_flow, graphs
from npu_assets.boards.onnx.clips import spell_out_clips
from npu_assets.boards.onnx.model_file import cpu_session
from npu_assets.boards.onnx.versions import upgraded


def _shapes(graph: onnx.GraphProto) -> dict[str, list[int]]:
    values = (*graph.input, *graph.value_info, *graph.output)
    return {v.name: [axis.dim_value for axis in v.type.tensor_type.shape.dim] for v in values}


def _pad_pools(graph: onnx.GraphProto) -> None:
    """The NPU averages a window that hangs over the edge wrongly, but not one over padding."""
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


def _plain_pads(graph: onnx.GraphProto) -> None:
    """Give each Pad an amount for every axis, and leave cropping to a Slice before it."""
    constants, shapes = {t.name: t for t in graph.initializer}, _shapes(graph)
    for node in [node for node in graph.node if node.op_type == "Pad"]:
        x, amounts, value, axes = (*node.input, "", "")[:4]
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
            graph.node.append(graphs.added("Slice", [x, *bounds], x := f"{name}/cropped"))
            graph.node[-1].name = f"{node.name or name} (a Pad's cropping)"
            made |= bounds
        graph.initializer.extend(numpy_helper.from_array(made[key], key) for key in made)
        node.input[:] = [x, f"{name}/pads", *filter(None, [value])]
    graphs.sort_nodes(graph)


def _add_borders(graph: onnx.GraphProto) -> None:
    """Pad with zeros, then add the border. The NPU cuts a Pad's value to its input's range."""
    constants = {t.name: t for t in graph.initializer if not uses_external_data(t)}
    shapes = _shapes(graph)
    for node in [node for node in graph.node if node.op_type == "Pad" and len(node.input) == 3]:
        is_plain = graphs.attributes_of(node).get("mode", b"constant") == b"constant"
        shape = shapes.get(node.input[0]) or [0]
        if is_plain and all(shape) and constants.keys() >= set(node.input[1:]):
            pads, value = (numpy_helper.to_array(constants[name]) for name in node.input[1:])
            if value.dtype == np.float32 and 0 < abs(value.item()) < 1e30:
                pads, result = pads.reshape(2, -1).T, node.output[0]
                inside = np.zeros(np.where(pads.any(axis=1), shape, 1), np.float32)
                border = np.pad(inside, pads, constant_values=value.item())
                graph.initializer.append(numpy_helper.from_array(border, f"{result}/border"))
                node.input[2:], node.output[0] = [], f"{result}/zeros"
                graph.node.append(graphs.added("Add", [node.output[0], f"{result}/border"], result))
                graph.node[-1].name = f"{node.name or result} (a Pad's value)"
    graphs.sort_nodes(graph)


def simplified(model: onnx.ModelProto, folder: Path) -> onnx.ModelProto:
    """Fold constants and fuse operators. Large weights are in `folder`, before and after.

    These are the passes of ONNX Runtime's `qnn_preprocess_model`, which itself would hold the
    weights in one protobuf, and so stop at 2 GB.
    """
    before, after = folder / "upgraded.onnx", folder / "folded.onnx"
    before.write_bytes(upgraded(model).SerializeToString())
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(after)
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", "folded.data"
    )
    options.add_session_config_entry("session.disable_quant_qdq", "1")  # folds quantised weights
    cpu_session(before, options)
    original, model = model.graph, onnx.load(after, load_external_data=False)
    composites.join_hard_swish(model)
    composites.name_parts(model.graph, original)
    spell_out_clips(model.graph)
    model = onnx.shape_inference.infer_shapes(model)
    _pad_pools(model.graph)
    _plain_pads(model.graph)
    model = onnx.shape_inference.infer_shapes(model)
    _add_borders(model.graph)
    control_flow.shape_loop_results(model.graph)
    model = onnx.shape_inference.infer_shapes(model)
    editable = ONNXModel(model)
    graphs.name_nodes(model.graph)
    for fusion in (
        preprocess.FusionGelu,
        preprocess.FusionLpNormalization,
        preprocess.FusionSpaceToDepth,
    ):
        fusion(editable).apply()
    editable.topological_sort()
    graphs.sort_nodes(model.graph)
    graphs.name_nodes(model.graph)
    domains = {"", *(node.domain for node in graphs.all_nodes(model.graph))}
    graphs.keep_only(model.opset_import, [o for o in model.opset_import if o.domain in domains])
    return model
