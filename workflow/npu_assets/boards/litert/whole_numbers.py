"""This module says which LiteRT operators make whole numbers or pass them on."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from npu_assets.boards.interface import Array
from npu_assets.boards.litert import packages
from npu_assets.boards.whole_numbers import Operator, Role, Whole, trace_whole_numbers

_DETECTION = b"TFLite_Detection_PostProcess"
_TESTS = (
    *("EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "LOGICAL_AND", "LOGICAL_NOT"),
    *("LOGICAL_OR", "NOT_EQUAL", "ONE_HOT", "SIGN"),
)
_MOVING_ONE = (
    *("ABS", "BROADCAST_TO", "DEPTH_TO_SPACE", "EXPAND_DIMS", "MAX_POOL_2D", "NEG", "PAD"),
    *("PADV2", "REDUCE_MAX", "REDUCE_MIN", "RELU", "RESHAPE", "RESIZE_NEAREST_NEIGHBOR", "SLICE"),
    *("SPACE_TO_DEPTH", "SPLIT_V", "SQUEEZE", "STRIDED_SLICE", "TILE", "TRANSPOSE", "UNPACK"),
)
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("CEIL", "FLOOR", "ROUND"), "round"),
    **dict.fromkeys(("CONCATENATION", "MAXIMUM", "MINIMUM", "PACK"), "move"),
    "ADD": "add",
    "SUB": "add",
    "MUL": "multiply",
    "DIV": "divide",
    "FLOOR_MOD": "modulo",
}


class _Graph:
    """This reads the first subgraph of a model, with its tensors named by their indices."""

    def __init__(self, model: Any) -> None:
        from ai_edge_litert.schema_py_generated import BuiltinOperator, TensorType

        self._model, self._tensors = model, model.subgraphs[0].tensors
        self._kinds = {code: name for name, code in vars(BuiltinOperator).items() if name.isupper()}
        self._types = {code: name for name, code in vars(TensorType).items() if name.isupper()}

    def _get_shape(self, name: str) -> list[int]:
        shape = self._tensors[int(name)].shape
        return [1] if shape is None or not len(shape) else list(map(int, shape))

    def _get_type(self, name: str) -> str:
        return str(self._types[self._tensors[int(name)].type]).lower()

    def is_integer(self, name: str) -> bool:
        encoding = self._tensors[int(name)].quantization
        has_scale = encoding is not None and encoding.scale is not None and len(encoding.scale)
        return not has_scale and self._get_type(name).startswith(("int", "uint", "bool"))

    def read_constant(self, name: str) -> Array | None:
        data = self._model.buffers[self._tensors[int(name)].buffer].data
        if data is None or self._get_type(name) not in ("float32", "int32", "int64"):
            return None
        return np.frombuffer(data, self._get_type(name))

    def classify(self, operator: Any) -> Iterator[Operator]:
        code = self._model.operatorCodes[operator.opcodeIndex]
        kind = self._kinds.get(max(code.builtinCode, code.deprecatedBuiltinCode), "")
        inputs, outputs = list(map(str, operator.inputs)), list(map(str, operator.outputs))
        if kind in ("ARG_MAX", "ARG_MIN"):
            axis = self.read_constant(inputs[1])
            choices = None if axis is None else self._get_shape(inputs[0])[int(axis[0])]
            yield Operator("choose", [], outputs, choices)
        elif kind == "TOPK_V2":
            choices, length = self._get_shape(inputs[0])[-1], self._get_shape(outputs[1])[-1]
            yield Operator("choose", [], outputs[1:], choices, length)
        elif code.customCode == _DETECTION:  # boxes, classes, scores and their count
            yield Operator("choose", [], outputs[1:2], None, self._get_shape(outputs[1])[-1])
            yield Operator("round", [], outputs[3:])
        elif kind in _TESTS:
            yield Operator("choose", [], outputs, choices=1)
        elif kind == "CAST":
            is_rounding = self.is_integer(inputs[0]) or self.is_integer(outputs[0])
            yield Operator("round" if is_rounding else "move", inputs, outputs)
        elif kind == "FLOOR_DIV":
            yield Operator("divide", inputs, outputs)
            yield Operator("round", outputs, outputs)
        elif kind in ("GATHER", "GATHER_ND"):
            yield Operator("look_up", inputs[:1], outputs, picker=inputs[1])
        elif kind in ("SELECT", "SELECT_V2"):
            yield Operator("look_up", inputs[1:], outputs, picker=inputs[0])
        elif kind == "SPLIT":
            yield Operator("move", inputs[1:], outputs)
        elif kind in _MOVING_ONE:
            yield Operator("move", inputs[:1], outputs)
        elif kind in ("CUMSUM", "SUM"):
            yield Operator("sum", inputs[:1], outputs)
        elif kind in _ROLES:
            yield Operator(_ROLES[kind], inputs, outputs)


def find_whole_numbers(model: Any) -> dict[int, Whole]:
    """Return, by their indices, the tensors that carry whole numbers to an output."""
    graph, main = _Graph(model), model.subgraphs[0]
    carriers = trace_whole_numbers(
        [each for operator in main.operators for each in graph.classify(operator)],
        graph.read_constant,
        filter(graph.is_integer, map(str, main.inputs)),
        list(map(str, main.outputs)),
    )
    return {int(name): whole for name, whole in carriers.items()}


def find_whole_outputs(environment: Path, path: Path) -> list[Whole | None]:
    """Return what is known of the whole numbers in each output of a .tflite file."""
    packages.attach(environment)
    from ai_edge_litert.tools import flatbuffer_utils

    model = flatbuffer_utils.read_model(str(path))
    carriers = find_whole_numbers(model)
    return [carriers.get(int(index)) for index in model.subgraphs[0].outputs]
