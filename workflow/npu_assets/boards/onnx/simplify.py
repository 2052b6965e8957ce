"""Rewriting a float model with static shapes into the operators that the NPU runs well."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper
from onnxruntime.quantization.execution_providers.qnn import preprocess
from onnxruntime.quantization.onnx_model import ONNXModel

from npu_assets.boards.onnx import graphs
from npu_assets.boards.onnx.clips import spell_out_clips
from npu_assets.boards.onnx.model_file import cpu_session
from npu_assets.boards.onnx.versions import upgraded


def _pad_pools(graph: onnx.GraphProto) -> None:
    """The NPU averages a window that hangs over the edge wrongly, but not one over padding."""
    shapes = {
        value.name: [axis.dim_value for axis in value.type.tensor_type.shape.dim[2:]]
        for value in (*graph.input, *graph.value_info, *graph.output)
    }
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
    model = onnx.load(after, load_external_data=False)
    spell_out_clips(model.graph)
    model = onnx.shape_inference.infer_shapes(model)
    _pad_pools(model.graph)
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
