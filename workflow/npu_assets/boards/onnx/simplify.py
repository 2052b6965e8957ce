"""Rewriting a float model with static shapes into the operators that the NPU runs well."""

from contextlib import suppress
from pathlib import Path

import onnx
import onnxruntime
from onnx import version_converter
from onnxruntime.quantization.execution_providers.qnn import preprocess
from onnxruntime.quantization.onnx_model import ONNXModel

from npu_assets.base.onnx_graph import IR_VERSION, OPSET
from npu_assets.boards.onnx.model_file import cpu_session, keep_only


def _upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    """The fused LayerNormalization and Gelu, and 16-bit QDQ, exist only in newer opsets."""
    if any(
        opset.domain in ("", "ai.onnx") and opset.version < OPSET for opset in model.opset_import
    ):
        with suppress(RuntimeError, version_converter.ConvertError):  # it will do as it is
            upgraded = version_converter.convert_version(model, OPSET)
            upgraded.ir_version = IR_VERSION
            return upgraded
    return model


def name_nodes(model: onnx.ModelProto) -> None:
    """Names let the quantiser tell nodes apart, and messages point at them."""
    taken = set()
    for number, node in enumerate(model.graph.node):
        if not node.name or node.name in taken:
            node.name = f"{node.name or node.op_type}_node{number}"
        taken.add(node.name)


def simplified(model: onnx.ModelProto, folder: Path) -> onnx.ModelProto:
    """Fold constants and fuse operators. Large weights are in `folder`, before and after.

    These are the passes of ONNX Runtime's `qnn_preprocess_model`, which itself would hold the
    weights in one protobuf, and so stop at 2 GB.
    """
    before, after = folder / "upgraded.onnx", folder / "folded.onnx"
    before.write_bytes(_upgraded(model).SerializeToString())
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(after)
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", "folded.data"
    )
    cpu_session(before, options)
    model = onnx.shape_inference.infer_shapes(onnx.load(after, load_external_data=False))
    editable = ONNXModel(model)
    name_nodes(model)
    for fusion in (
        preprocess.FusionGelu,
        preprocess.FusionLpNormalization,
        preprocess.FusionSpaceToDepth,
    ):
        fusion(editable).apply()
    editable.topological_sort()
    name_nodes(model)
    domains = {"", *(node.domain for node in model.graph.node)}
    keep_only(model.opset_import, [o for o in model.opset_import if o.domain in domains])
    return model
