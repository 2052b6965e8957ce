"""This module brings a model to an opset and IR version that ONNX Runtime loads."""

from contextlib import suppress
from functools import cache

import onnx
import onnx_ir as ir
import onnxruntime
from onnx import checker, defs, inliner, version_converter

from npu_assets.base.errors import BuildError
from npu_assets.base.onnx_graph import IR_VERSION, OPSET
from npu_assets.boards.onnx import graphs, storage
from npu_assets.boards.onnx.protos import DEQUANTIZE, QUANTIZE

_STANDARD = ("", "ai.onnx")


def find_opset(model: ir.Model) -> int:
    """Return the model's opset in the standard domain, or our default if it imports none."""
    imports = model.opset_imports
    return max((imports[domain] for domain in _STANDARD if domain in imports), default=OPSET)


@cache
def _can_load(opset: int, ir_version: int) -> bool:
    """Try a QDQ pair, since ONNX Runtime accepts an opset before it has kernels for those."""
    probe = onnx.parser.parse_model(f"""
        <ir_version: {ir_version}, opset_import: ["": {opset}]>
        probe (float[1] x) => (float[1] y) <float scale = {{1.0}}> {{
            codes = {QUANTIZE}(x, scale)
            y = {DEQUANTIZE}(codes, scale)
        }}
    """)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    with suppress(Exception):  # ONNX Runtime's exceptions share no narrower base
        return bool(onnxruntime.InferenceSession(probe.SerializeToString(), options))
    return False


def _lower_opset(model: ir.Model, file: str) -> None:
    """Relabel the model with an opset that loads, if it uses nothing that later ones added."""
    opset = find_opset(model)
    if opset > defs.onnx_opset_version():
        raise BuildError(
            f"{file} has opset {opset}, which is too new to read. Export it with opset {OPSET}."
        )
    target = next(version for version in range(opset, 0, -1) if _can_load(version, IR_VERSION))
    context = checker.C.CheckerContext()
    context.ir_version, context.opset_imports = IR_VERSION, {"": target}
    for node in model.graph.all_nodes():
        if node.domain in _STANDARD and not graphs.list_subgraphs(node):
            try:
                checker.check_node(ir.serde.serialize_node(node), context)
            except checker.ValidationError:
                raise BuildError(
                    f"{file} has {graphs.describe_node(node)} in a form of opset {opset}, and ONNX"
                    f" Runtime stops at {target}. Export it with opset {OPSET}."
                ) from None
    for domain in model.opset_imports.keys() & _STANDARD:
        model.opset_imports[domain] = target


def make_loadable(model: ir.Model, file: str) -> ir.Model:
    """Inline the model's functions, and lower its versions until ONNX Runtime loads it.

    Its large weights must still be external, since ONNX's tools stop at 2 GB.
    """
    if model.functions:
        try:  # onnx-ir's InlinePass refuses a function of another opset
            inlined = inliner.inline_local_functions(storage.to_proto(model), convert_version=True)
        except (RuntimeError, checker.ValidationError, version_converter.ConvertError) as error:
            print(error)
            raise BuildError(
                f"The functions in {file} cannot be inlined. Export it without them."
            ) from None
        model = storage.from_proto(inlined)
    if find_opset(model) > OPSET and not _can_load(find_opset(model), IR_VERSION):
        _lower_opset(model, file)
    while model.ir_version > IR_VERSION and not _can_load(OPSET, model.ir_version):
        model.ir_version = min(model.ir_version - 1, onnx.IR_VERSION)
    model.ir_version = max(model.ir_version, 4)  # before that, constants had to be inputs
    return model


def upgrade_opset(model: ir.Model) -> ir.Model:
    """Convert an older model to our opset, where ONNX's converter can.

    The fused LayerNormalization and Gelu, and 16-bit QDQ, exist only in newer opsets.
    """
    if find_opset(model) < OPSET:
        with suppress(RuntimeError, version_converter.ConvertError):  # it will do as it is
            converted = version_converter.convert_version(storage.to_proto(model), OPSET)
            converted.ir_version = IR_VERSION
            return storage.from_proto(converted)
    return model
