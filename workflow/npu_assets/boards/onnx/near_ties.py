"""What a model's last choices, such as ArgMax, TopK or a threshold, would give in a near tie."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from npu_assets.base.onnx_graph import element_type
from npu_assets.boards.gates import LABEL_SPAN
from npu_assets.boards.interface import Array
from npu_assets.boards.onnx import graphs, model_file
from npu_assets.boards.recording import jitters
from npu_assets.boards.samples import Sample

_COMPARING = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_CHOOSING = ("ArgMax", "ArgMin", "TopK", "Hardmax", "Sign", *_COMPARING)
_ROUNDING = ("Round", "Floor", "Ceil", "Cast")
_LAYERS = ("Conv", "MatMul", "Gemm", "Einsum", "Attention", "LSTM", "GRU", "RNN")


def _after_the_layers(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    wanted, found = {value.name for value in graph.output}, []
    for node in reversed(graph.node):
        is_layer = node.op_type.startswith(_LAYERS) or graphs.subgraphs(node)
        if wanted.intersection(node.output) and not is_layer:
            found.append(node)
            wanted.update(node.input)
    return found[::-1]


def _may_choose(node: onnx.NodeProto) -> bool:
    if node.op_type == "Cast":
        return helper.tensor_dtype_to_np_dtype(graphs.attributes_of(node)["to"]).kind in "iub"
    return node.op_type in (*_CHOOSING, *_ROUNDING)


class NearTies:
    """The nodes from those choices on, run again with noise on the scores that they choose by."""

    def __init__(self, model: onnx.ModelProto, least_db: float, folder: Path) -> None:
        self._model, self._least_db, self._folder = model, least_db, folder
        graphs.sort_nodes(model.graph)
        self._tail: list[onnx.NodeProto] = []
        self._made: set[str] = set()
        for node in _after_the_layers(model.graph):
            if _may_choose(node) or self._made.intersection(node.input):
                self._tail.append(node)
                self._made.update(node.output)
        self._names = list(dict.fromkeys(n for node in self._tail for n in node.input if n))
        if self._tail:
            (path := folder / "scores.onnx").write_bytes(
                graphs.with_outputs(model, self._names).SerializeToString()
            )
            self._scores = model_file.cpu_session(path)

    def _noisy_tail(self, values: dict[str, Array]) -> tuple[list[str], Callable[..., list[Array]]]:
        graph, noisy = onnx.GraphProto(name="tail"), list[str]()
        for node in self._tail:
            copy = onnx.NodeProto()
            copy.CopyFrom(node)
            place = int(np.argmax([values[n].size for n in node.input if n] or [0]))
            scores = values[name := node.input[place := place * (node.op_type in _COMPARING)]]
            if _may_choose(node) and scores.dtype.kind == "f":
                if node.op_type in _ROUNDING and np.ptp(scores) > LABEL_SPAN:
                    graph.node.append(copy)
                    continue
                noise = f"{graphs.ADDED}noise{len(noisy)}"
                graph.input.append(
                    helper.make_tensor_value_info(noise, element_type(scores.dtype), None)
                )
                graph.node.append(graphs.added("Add", [name, noise], f"{noise}/added"))
                noisy.append(name)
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
        (path := self._folder / "tail.onnx").write_bytes(
            helper.make_model(graph, **versions).SerializeToString()
        )
        session = model_file.cpu_session(path)
        return noisy, lambda noise: model_file.run(session, [*noise, *map(values.__getitem__, fed)])

    def __call__(self, sample: Sample) -> dict[int, Array]:
        """For each output that such a choice leads to, a stack of what it could be."""
        if not self._tail:
            return {}
        values = dict(zip(self._names, model_file.run(self._scores, sample), strict=True))
        noisy, run = self._noisy_tail(values)
        if not noisy:
            return {}
        runs = map(run, jitters([values[name] for name in noisy], self._least_db))
        places = [n for n, v in enumerate(self._model.graph.output) if v.name in self._made]
        stacks = zip(places, zip(*runs, strict=True), strict=True)
        return {n: np.stack(s) for n, s in stacks if len({array.shape for array in s}) == 1}
