"""This module rewrites a static float model into operators that the NPU runs well."""

from pathlib import Path

import onnx
import onnxruntime
from onnxruntime.quantization.execution_providers.qnn import preprocess
from onnxruntime.quantization.onnx_model import ONNXModel

from npu_assets.boards.onnx import composites, control_flow, graphs, pads_and_pools
from npu_assets.boards.onnx.clips import decompose_clips
from npu_assets.boards.onnx.model_file import cpu_session
from npu_assets.boards.onnx.versions import upgrade_opset


def simplify_model(model: onnx.ModelProto, folder: Path) -> onnx.ModelProto:
    """Fold constants and fuse operators. Large weights are in `folder`, before and after.

    These are the passes of ONNX Runtime's `qnn_preprocess_model`, which itself would hold the
    weights in one protobuf, and so stop at 2 GB.
    """
    before, after = folder / "upgraded.onnx", folder / "folded.onnx"
    before.write_bytes(upgrade_opset(model).SerializeToString())
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(after)
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", "folded.data"
    )
    options.add_session_config_entry("session.disable_quant_qdq", "1")  # folds quantised weights
    cpu_session(before, options)
    original, model = model.graph, onnx.load(after, load_external_data=False)
    composites.fuse_hard_swish(model)
    composites.name_parts(model.graph, original)
    decompose_clips(model.graph)
    model = onnx.shape_inference.infer_shapes(model)
    pads_and_pools.pad_pools(model.graph)
    pads_and_pools.normalize_pads(model.graph)
    model = onnx.shape_inference.infer_shapes(model)
    pads_and_pools.add_borders(model.graph)
    pads_and_pools.fence_pools(model.graph)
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
