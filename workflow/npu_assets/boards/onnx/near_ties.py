"""This module finds what a final ArgMax, TopK or threshold would give in a near tie."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from npu_assets.base.errors import BuildError
from npu_assets.boards.interface import Array
from npu_assets.boards.onnx import graphs, storage
from npu_assets.boards.onnx.cpu import open_cpu_session, run_session
from npu_assets.boards.onnx.protos import ADDED
from npu_assets.boards.output_layout import LABEL_SPAN
from npu_assets.boards.recording import draw_tie_noise
from npu_assets.boards.samples import Sample

_COMPARING = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_CHOOSING = ("ArgMax", "ArgMin", "TopK", "Hardmax", "Sign", *_COMPARING)
_ROUNDING = ("Round", "Floor", "Ceil", "Cast")
_LAYERS = ("Conv", "MatMul", "Gemm", "Einsum", "Attention", "LSTM", "GRU", "RNN")


def _list_head_nodes(graph: ir.Graph) -> list[ir.Node]:
    """Return the nodes between the last layers and the outputs."""
    wanted, found = set(graph.outputs), []
    for node in reversed(graph):
        is_layer = node.op_type.startswith(_LAYERS) or graphs.list_subgraphs(node)
        has_lists = "Sequence" in node.op_type or "Optional" in node.op_type
        if wanted.intersection(node.outputs) and not (is_layer or has_lists):
            found.append(node)
            wanted.update(filter(None, node.inputs))
    return found[::-1]


def _find_data_dependent(graph: ir.Graph) -> set[str]:
    """Name all values but those that follow from shapes and constants, which have no noise."""
    found = set(graph.inputs)
    for node in graph:
        if node.op_type not in ("Shape", "Size") and found.intersection(graphs.list_consumed(node)):
            found.update(node.outputs)
    return set(graphs.list_names(found))


def _may_choose(node: ir.Node) -> bool:
    if node.op_type == "Cast":
        return ir.DataType(node.attributes["to"].as_int()).numpy().kind in "iub"
    return node.op_type in (*_CHOOSING, *_ROUNDING)


def _find_score_index(node: ir.Node, values: Mapping[str, Array]) -> int | None:
    """Return which input of a choosing node holds its scores, if noise can change its choice."""
    inputs = [values[name] for name in graphs.list_names(node.inputs)]
    index = 0
    if node.op_type in _COMPARING:
        index = int(np.argmax([array.size for array in inputs]))
    scores = inputs[index]
    if scores.dtype.kind != "f" or (node.op_type in _ROUNDING and np.ptp(scores) > LABEL_SPAN):
        return None
    return index


def _add_noise(graph: ir.Graph, node: ir.Node, index: int, noise: ir.Value) -> None:
    """Let the node choose from its scores plus `noise`."""
    noisy = graphs.add_node(
        graph, "Add", [graphs.get_input(node, index), noise], f"{noise.name}/added"
    )
    if node.op_type != "TopK":
        node.replace_input_with(index, noisy)
        return
    # Only its indices change, so a second TopK makes those.
    indices = graphs.split_value(node.outputs[1], f"{noise.name}/places")
    outputs = [ir.Value(name=f"{noise.name}/values"), indices]
    inputs = [noisy, *node.inputs[1:]]
    graph.append(ir.node("TopK", inputs, node.attributes, outputs=outputs, name=noise.name))


class _NoisyTail(NamedTuple):
    """This graph takes the tail's inputs, and then the noise for each of `scores`."""

    graph: ir.Graph
    scores: list[str]
    reached: set[str]
    """The noise reaches these values."""


class NearTies:
    """This callable runs the model's final choices again, with noise on their scores.

    The tail is those choices and all that follows them.
    """

    def __init__(self, model: ir.Model, least_db: float, folder: Path) -> None:
        self._model, self._least_db, self._folder = model, least_db, folder
        self._data_dependent = _find_data_dependent(model.graph)
        self._tail: list[ir.Node] = []
        made: set[ir.Value] = set()
        for node in _list_head_nodes(model.graph):
            if self._chooses(node) or made.intersection(node.inputs):
                self._tail.append(node)
                made.update(node.outputs)
        read = dict.fromkeys(value for node in self._tail for value in node.inputs if value)
        self._names = graphs.list_names(read)
        self._inputs = [value for value in read if value not in made]
        self._outputs = {n: value for n, value in enumerate(model.graph.outputs) if value in made}
        if self._tail:
            path = folder / "scores.onnx"
            storage.save_model(graphs.copy_with_outputs(model, self._names), path)
            self._scores = open_cpu_session(path)

    def _chooses(self, node: ir.Node) -> bool:
        return _may_choose(node) and node.outputs[0].name in self._data_dependent

    def _make_noisy_tail(self, values: Mapping[str, Array]) -> _NoisyTail:
        def make_type(name: str) -> ir.TensorType:
            return ir.TensorType(ir.DataType.from_numpy(values[name].dtype))

        outputs, opsets = list(self._outputs.values()), self._model.opset_imports
        view = ir.GraphView(
            self._inputs, outputs, nodes=self._tail, opset_imports=opsets, name="tail"
        )
        graph, scores, reached = view.clone(), list[str](), set[str]()
        for value in graph.inputs:
            value.type, value.shape = make_type(graphs.get_name(value)), None
        for node in list(graph):
            index = _find_score_index(node, values) if self._chooses(node) else None
            if index is not None or reached.intersection(graphs.list_names(node.inputs)):
                reached.update(graphs.list_names(node.outputs))
            if index is not None:
                name = graphs.get_name(node.inputs[index])
                noise = ir.Value(name=f"{ADDED}noise{len(scores)}", type=make_type(name))
                scores.append(name)
                graph.inputs.append(noise)
                _add_noise(graph, node, index, noise)
        graph.sort()
        return _NoisyTail(graph, scores, reached)

    def __call__(self, sample: Sample) -> dict[int, Array]:
        """Return a stack of possible values for each output that such a choice leads to."""
        if not self._tail:
            return {}
        values = dict(zip(self._names, run_session(self._scores, sample), strict=True))
        tail = self._make_noisy_tail(values)
        if not tail.scores:
            return {}
        path = self._folder / "tail.onnx"
        storage.save_model(ir.Model(tail.graph, ir_version=self._model.ir_version), path)
        session = open_cpu_session(path)
        inputs = [values[name] for name in graphs.list_names(self._inputs)]
        runs = []
        for noise in draw_tie_noise([values[name] for name in tail.scores], self._least_db):
            with suppress(BuildError):  # noise may push an index out of its range
                runs.append(run_session(session, [*inputs, *noise]))
        return {
            number: np.stack(arrays)
            for (number, value), *arrays in zip(self._outputs.items(), *runs, strict=True)
            if value.name in tail.reached and len({array.shape for array in arrays}) == 1
        }
