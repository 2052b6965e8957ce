"""This module brings a model to an opset and IR version that ONNX Runtime loads."""

from contextlib import suppress
from functools import cache

import onnx
import onnxruntime
from onnx import checker, defs, helper, inliner, version_converter

from npu_assets.base.errors import BuildError
from npu_assets.base.onnx_graph import IR_VERSION, OPSET
from npu_assets.boards.onnx import graphs

_STANDARD = ("", "ai.onnx")


def opset_of(model: onnx.ModelProto) -> int:
    """Return the model's opset in the standard domain, or our default if it imports none."""
    return max((o.version for o in model.opset_import if o.domain in _STANDARD), default=OPSET)


@cache
def _loads(opset: int, ir_version: int) -> bool:
    """ONNX Runtime accepts an opset before it has that opset's kernels for Q and DQ."""
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    nodes = [
        graphs.make_added_node(graphs.QUANTIZE, ["x", "step"], "codes"),
        graphs.make_added_node(graphs.DEQUANTIZE, ["codes", "step"], "y"),
    ]
    step = helper.make_tensor("step", onnx.TensorProto.FLOAT, [], [1.0])
    graph = helper.make_graph(nodes, "probe", [x], [y], [step])
    imports = [helper.make_opsetid("", opset)]
    model = helper.make_model(graph, opset_imports=imports, ir_version=ir_version)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    with suppress(Exception):  # ONNX Runtime's exceptions share no narrower base
        return bool(onnxruntime.InferenceSession(model.SerializeToString(), options))
    return False


def _lower(model: onnx.ModelProto, file: str) -> None:
    """A later opset adds types, attributes and operators. A model that uses none can stay."""
    opset = opset_of(model)
    if opset > defs.onnx_opset_version():
        raise BuildError(
            f"{file} has opset {opset}, which is too new to read. Export it with opset {OPSET}."
        )
    target = next(version for version in range(opset, 0, -1) if _loads(version, IR_VERSION))
    context = checker.C.CheckerContext()
    context.ir_version, context.opset_imports = IR_VERSION, {"": target}
    for node in graphs.all_nodes(model.graph):
        if node.domain in _STANDARD and not graphs.subgraphs(node):
            try:
                checker.check_node(node, context)
            except checker.ValidationError:
                raise BuildError(
                    f"{file} has {graphs.describe_node(node)} in a form of opset {opset}, and ONNX"
                    f" Runtime stops at {target}. Export it with opset {OPSET}."
                ) from None
    for imported in (o for o in model.opset_import if o.domain in _STANDARD):
        imported.version = target


def make_loadable(model: onnx.ModelProto, file: str) -> onnx.ModelProto:
    """Inline the model's functions, and lower its versions until ONNX Runtime loads it.

    Its large weights must still be apart, since ONNX's tools stop at 2 GB.
    """
    if model.functions:
        try:
            model = inliner.inline_local_functions(model, convert_version=True)
        except (RuntimeError, checker.ValidationError, version_converter.ConvertError) as error:
            print(error)
            raise BuildError(
                f"The functions in {file} cannot be inlined. Export it without them."
            ) from None
    if opset_of(model) > OPSET and not _loads(opset_of(model), IR_VERSION):
        _lower(model, file)
    while model.ir_version > IR_VERSION and not _loads(OPSET, model.ir_version):
        model.ir_version = min(model.ir_version - 1, onnx.IR_VERSION)
    model.ir_version = max(model.ir_version, 4)  # before that, constants had to be inputs
    return model


def upgrade_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    """Convert an older model to our opset, where ONNX's converter can.

    The fused LayerNormalization and Gelu, and 16-bit QDQ, exist only in newer opsets.
    """
    if opset_of(model) < OPSET:
        with suppress(RuntimeError, version_converter.ConvertError):  # it will do as it is
            converted = version_converter.convert_version(model, OPSET)
            converted.ir_version = IR_VERSION
            return converted
    return model
