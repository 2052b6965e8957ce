"""A shared constant is copied for readers that quantise it in different ways."""

from collections.abc import Hashable

import onnx

from npu_assets.boards.onnx import graphs
from npu_assets.boards.onnx.mixed_precision import Raised

NORMS = ("LayerNormalization", "InstanceNormalization", "BatchNormalization")
WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul", *NORMS)
_WITH_SETTINGS = ("Clip", "Resize", "Pad", "Dropout")


def _use(node: onnx.NodeProto, place: int, raised: Raised) -> Hashable:
    level = raised.get(node.name)
    is_setting = place and node.op_type in _WITH_SETTINGS
    if is_setting or level in ("fp16", "cpu") or graphs.subgraphs(node):
        return None
    if node.op_type in WEIGHTED:
        return node.op_type, place, graphs.attributes_of(node).get("transB", 0), level
    return "values", level


def unshare_constants(graph: onnx.GraphProto, raised: Raised) -> None:
    """Give each way of quantising a float initializer its own copy of it."""
    constants = {t.name: t for t in graph.initializer if t.data_type == onnx.TensorProto.FLOAT}
    copies: dict[str, dict[Hashable, str]] = {
        name: {None: name} for node in graph.node for name in graphs.list_captured(node)
    }
    for node in graph.node:
        for place, name in enumerate(node.input):
            if name in constants:
                own = copies.setdefault(name, {})
                if (use := _use(node, place, raised)) not in own:
                    own[use] = f"{name}/copy{len(own)}" if own else name
                    if own[use] != name:
                        graph.initializer.append(constants[name])
                        graph.initializer[-1].name = own[use]
                node.input[place] = own[use]
