"""A shared constant is copied for readers that quantise it in different ways."""

from collections.abc import Hashable

import onnx_ir as ir

from npu_assets.boards.onnx import graphs
from npu_assets.boards.onnx.mixed_precision import Raised

NORMS = ("LayerNormalization", "InstanceNormalization", "BatchNormalization")
WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul", *NORMS)
_WITH_SETTINGS = ("Clip", "Resize", "Pad", "Dropout")


def _classify_use(node: ir.Node, index: int, raised: Raised) -> Hashable:
    """Return a key that is equal for uses that quantise alike, or None if the use stays float."""
    level = raised.get(graphs.get_name(node))
    is_setting = index > 0 and node.op_type in _WITH_SETTINGS
    if is_setting or level in ("fp16", "cpu") or graphs.list_subgraphs(node):
        return None
    if node.op_type in WEIGHTED:
        return node.op_type, index, node.attributes.get_int("transB", 0), level
    return "values", level


def unshare_constants(graph: ir.Graph, raised: Raised) -> None:
    """Give each way of quantising a float initializer its own copy of it."""
    copies: dict[ir.Value, dict[Hashable, ir.Value]] = {
        value: {None: value} for node in graph for value in graphs.list_captured(node)
    }
    for node in graph:
        for index, value in enumerate(node.inputs):
            if value is None or not graphs.is_float_initializer(value):
                continue
            use = _classify_use(node, index, raised)
            by_use = copies.setdefault(value, {use: value})
            if use not in by_use:
                assert value.const_value is not None
                name = f"{value.name}/copy{len(by_use)}"
                by_use[use] = graphs.add_initializer(graph, name, value.const_value)
            node.replace_input_with(index, by_use[use])
