"""This module rewrites a static float model into operators that the NPU runs well."""

from pathlib import Path

import onnx
import onnx_ir as ir
import onnxruntime
from onnx_ir.passes.common import RemoveUnusedNodesPass, RemoveUnusedOpsetsPass
from onnxruntime.quantization.execution_providers.qnn import preprocess
from onnxruntime.quantization.onnx_model import ONNXModel

from npu_assets.boards.onnx import (
    composites,
    control_flow,
    graphs,
    high_rank,
    pads_and_pools,
    rewrites,
    storage,
)
from npu_assets.boards.onnx.clips import decompose_clips
from npu_assets.boards.onnx.cpu import open_cpu_session
from npu_assets.boards.onnx.versions import upgrade_opset

_FUSIONS = (preprocess.FusionGelu, preprocess.FusionLpNormalization, preprocess.FusionSpaceToDepth)


def _fold_constants(model: ir.Model, folder: Path) -> ir.Model:
    before, after = folder / "upgraded.onnx", folder / "folded.onnx"
    storage.save_model(upgrade_opset(model), before)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(after)
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", "folded.data"
    )
    options.add_session_config_entry("session.disable_quant_qdq", "1")  # folds quantised weights
    open_cpu_session(before, options)
    folded = storage.open_model(after)
    # ONNX Runtime fuses further MatMuls when it loads the result, and fails if it gives one of
    # their shapes a name that it has given before.
    for name, value in list(folded.graph.initializers.items()):
        if name.startswith(("gemm_input_shape", "gemm_output_shape")):
            value.name = f"folded/{name}"
    return folded


def _infer_shapes(model: ir.Model) -> ir.Model:
    """Run ONNX's inference directly, since onnx-ir's pass hides errors and reorders weights."""
    return storage.from_proto(onnx.shape_inference.infer_shapes(storage.to_proto(model)))


def _fuse_operators(model: ir.Model) -> ir.Model:
    editable = ONNXModel(storage.to_proto(model))
    for fusion in _FUSIONS:
        fusion(editable).apply()
    editable.topological_sort()
    return storage.from_proto(editable.model)


def simplify_model(original: ir.Model, folder: Path) -> ir.Model:
    """Fold constants and fuse operators. Large weights are in `folder`, before and after.

    These are the passes of ONNX Runtime's `qnn_preprocess_model`, which itself would hold the
    weights in one protobuf, and so stop at 2 GB.
    """
    model = _fold_constants(original, folder)
    composites.fuse_hard_swish(model)
    composites.name_parts(model.graph, original.graph)
    decompose_clips(model.graph)
    model = _infer_shapes(model)
    pads_and_pools.pad_pools(model.graph)
    pads_and_pools.normalize_pads(model.graph)
    model = _infer_shapes(model)
    pads_and_pools.add_borders(model.graph)
    pads_and_pools.fence_pools(model.graph)
    control_flow.shape_loop_results(model.graph)
    model = _infer_shapes(model)
    graphs.name_nodes(model.graph)
    model = _fuse_operators(model)
    graphs.name_nodes(model.graph)
    if "ai.onnx" in model.opset_imports:  # onnx-ir's nodes spell that domain as ""
        model.opset_imports.setdefault("", model.opset_imports["ai.onnx"])
    RemoveUnusedOpsetsPass()(model)
    return model


def rewrite_for_npu(model: ir.Model) -> None:
    """Rewrite what the NPU refuses, in a simplified model whose weights are attached."""
    before = set(model.graph)
    rewrites.replace_einsums(model.graph)
    rewrites.replace_mask_gathers(model.graph)
    high_rank.join_axes(model.graph)
    if set(model.graph) != before:
        RemoveUnusedNodesPass()(model)
