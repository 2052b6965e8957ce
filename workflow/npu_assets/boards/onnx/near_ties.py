"""This module finds what a final ArgMax, TopK or threshold would give in a near tie."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from npu_assets.base.errors import BuildError
from npu_assets.base.onnx_graph import element_type
from npu_assets.boards.interface import Array
from npu_assets.boards.onnx import graphs, model_file
from npu_assets.boards.output_layout import LABEL_SPAN
from npu_assets.boards.recording import draw_tie_noise
from npu_assets.boards.samples import Sample

_COMPARING = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_CHOOSING = ("ArgMax", "ArgMin", "TopK", "Hardmax", "Sign", *_COMPARING)
_ROUNDING = ("Round", "Floor", "Ceil", "Cast")
_LAYERS = ("Conv", "MatMul", "Gemm", "Einsum", "Attention", "LSTM", "GRU", "RNN")


def _after_the_layers(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    wanted, found = {value.name for value in graph.output}, []
    for node in reversed(graph.node):
        is_layer = node.op_type.startswith(_LAYERS) or graphs.subgraphs(node)
        has_lists = "Sequence" in node.op_type or "Optional" in node.op_type
        if wanted.intersection(node.output) and not (is_layer or has_lists):
            found.append(node)
            wanted.update(node.input)
    return found[::-1]


def _from_the_data(graph: onnx.GraphProto) -> set[str]:
    """All values but those that follow from shapes and constants, which have no noise."""
    found = {value.name for value in graph.input}
    for node in graph.node:
        if node.op_type not in ("Shape", "Size") and found.intersection(graphs.list_consumed(node)):
            found.update(node.output)
    return found


def _may_choose(node: onnx.NodeProto) -> bool:
    if node.op_type == "Cast":
        return helper.tensor_dtype_to_np_dtype(graphs.attributes_of(node)["to"]).kind in "iub"
    return node.op_type in (*_CHOOSING, *_ROUNDING)


class NearTies:
    """This callable runs the model's final choices again, with noise on their scores."""

    def __init__(self, model: onnx.ModelProto, least_db: float, folder: Path) -> None:
        self._model, self._least_db, self._folder = model, least_db, folder
        graphs.sort_nodes(model.graph)
        self._tail: list[onnx.NodeProto] = []
        self._made: set[str] = set()
        self._live = _from_the_data(model.graph)
        for node in _after_the_layers(model.graph):
            if self._chooses(node) or self._made.intersection(node.input):
                self._tail.append(node)
                self._made.update(node.output)
        self._names = list(dict.fromkeys(n for node in self._tail for n in node.input if n))
        if self._tail:
            path = folder / "scores.onnx"
            path.write_bytes(graphs.copy_with_outputs(model, self._names).SerializeToString())
            self._scores = model_file.cpu_session(path)

    def _chooses(self, node: onnx.NodeProto) -> bool:
        return _may_choose(node) and node.output[0] in self._live

    def _noisy_tail(
        self, values: dict[str, Array]
    ) -> tuple[list[str], set[str], Callable[..., list[Array]]]:
        """The values that get noise, those that it reaches, and a way to run with it."""
        graph, noisy, reached = onnx.GraphProto(name="tail"), list[str](), set[str]()
        for node in self._tail:
            if reached.intersection(node.input):
                reached.update(node.output)
            copy = onnx.NodeProto()
            copy.CopyFrom(node)
            largest_input = int(np.argmax([values[n].size for n in node.input if n] or [0]))
            place = largest_input if node.op_type in _COMPARING else 0
            name = node.input[place]
            scores = values[name]
            if self._chooses(node) and scores.dtype.kind == "f":
                if node.op_type in _ROUNDING and np.ptp(scores) > LABEL_SPAN:
                    graph.node.append(copy)
                    continue
                noise = f"{graphs.ADDED}noise{len(noisy)}"
                graph.input.append(
                    helper.make_tensor_value_info(noise, element_type(scores.dtype), None)
                )
                graph.node.append(graphs.make_added_node("Add", [name, noise], f"{noise}/added"))
                noisy.append(name)
                reached.update(node.output)
                copy.input[place] = f"{noise}/added"
                if node.op_type == "TopK":  # its values stay as they are
                    graph.node.append(node)
                    graph.node[-1].name, graph.node[-1].output[1] = noise, f"{noise}/places"
                    copy.output[0] = f"{noise}/values"
            graph.node.append(copy)
        fed = [name for name in self._names if name not in self._made]
        for name in fed:
            kind = element_type(values[name].dtype)
            graph.input.append(helper.make_tensor_value_info(name, kind, None))
        graph.output.extend(v for v in self._model.graph.output if v.name in self._made)
        versions = {"opset_imports": self._model.opset_import, "ir_version": self._model.ir_version}
        path = self._folder / "tail.onnx"
        path.write_bytes(helper.make_model(graph, **versions).SerializeToString())
        session = model_file.cpu_session(path)
        given = [values[name] for name in fed]
        return noisy, reached, lambda noise: model_file.run(session, [*noise, *given])

    def __call__(self, sample: Sample) -> dict[int, Array]:
        """Return a stack of possible values for each output that such a choice leads to."""
        if not self._tail:
            return {}
        values = dict(zip(self._names, model_file.run(self._scores, sample), strict=True))
        noisy, reached, run = self._noisy_tail(values)
        if not noisy:
            return {}
        runs = []
        for noise in draw_tie_noise([values[name] for name in noisy], self._least_db):
            with suppress(BuildError):  # noise may push an index out of its range
                runs.append(run(noise))
        made = [(n, v.name) for n, v in enumerate(self._model.graph.output) if v.name in self._made]
        return {
            number: np.stack(arrays)
            for (number, name), *arrays in zip(made, *runs, strict=True)
            if name in reached and len({array.shape for array in arrays}) == 1
        }
