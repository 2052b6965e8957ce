"""Sensitivity analysis uses a QDQ model whose quantisation switches off by operator."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from npu_assets.boards.interface import Array
from npu_assets.boards.onnx import graphs, model_file
from npu_assets.boards.onnx.graphs import ADDED, make_added_node

_SWITCHES = f"{ADDED}switches"


class SwitchableModel:
    """This model runs with any subset of its units quantised, and the rest in float.

    A unit is an input, or an operator with its constants and results. Units are in topological
    order.
    """

    def __init__(self, floats: onnx.ModelProto, whole: onnx.ModelProto, folder: Path) -> None:
        """`whole` has every node of `floats`, and is changed."""
        graph, self._model, self._folder = whole.graph, whole, folder
        inputs, own = [value.name for value in floats.graph.input], list(floats.graph.node)
        self.units: list[list[str]] = [[name] for name in inputs]
        """The tensors that each makes."""
        self.units += [list(filter(None, node.output)) for node in own]
        self.nodes: list[onnx.NodeProto | None] = [*[None] * len(inputs), *own]
        self.values = {name: name for name in inputs}
        """What each of those tensors is called here."""
        unit_of = {name: number for number, names in enumerate(self.units) for name in names}
        nodes, made = {node.name: node for node in graph.node}, graphs.map_producers(graph)
        for node in own:
            self.values |= zip(node.output, nodes[node.name].output, strict=True)
        exact, constants = dict(self.values), {t.name: t for t in floats.graph.initializer}
        switched: dict[tuple[str, int], str] = {}

        def switch(rounded: str, name: str, reader: int) -> str:
            if rounded not in made or made[rounded].op_type != graphs.DEQUANTIZE:
                return rounded
            if name not in exact:
                graph.initializer.append(constants[name])
                graph.initializer[-1].name = exact[name] = f"{ADDED}exact/{name}"
            unit = unit_of.get(name, reader)
            key = rounded, unit
            if key not in switched:
                new = switched[key] = self.values[name] = f"{ADDED}switched{len(switched)}"
                graph.initializer.append(numpy_helper.from_array(np.array(unit), f"{new}/unit"))
                graph.node.append(
                    make_added_node("Gather", [_SWITCHES, f"{new}/unit"], f"{new}/on")
                )
                graph.node.append(
                    make_added_node("Where", [f"{new}/on", rounded, exact[name]], new)
                )
            return switched[key]

        for number, node in enumerate(own, len(inputs)):
            pairs = zip(nodes[node.name].input, node.input, strict=True)
            nodes[node.name].input[:] = [switch(*pair, number) for pair in pairs]
        results = [switch(value.name, value.name, 0) for value in floats.graph.output]
        graph.input.append(helper.make_tensor_value_info(_SWITCHES, onnx.TensorProto.BOOL, None))
        self._session = self._opened(results, "switched.onnx")

    def _opened(self, outputs: Sequence[str], file: str) -> object:
        copy = graphs.copy_with_outputs(self._model, outputs)
        model_file.save_model(copy, self._folder / file, apart=True)
        return model_file.cpu_session(self._folder / file)

    def _switches(self, rounding: Collection[int]) -> Array:
        return np.isin(np.arange(len(self.units)), list(rounding))

    def run(self, rounding: Collection[int], sample: Sequence[Array]) -> list[Array]:
        """Run a sample with only the units in `rounding` quantised."""
        return model_file.run(self._session, [*sample, self._switches(rounding)])

    def tensors(self, sample: Sequence[Array]) -> dict[str, tuple[Array, Array]]:
        """Return each float tensor twice: exact, and with all units quantised."""
        names = [name for unit in self.units for name in unit]
        session = self._opened([self.values[name] for name in names], "exposed.onnx")
        choices = self._switches(()), self._switches(range(len(self.units)))
        runs = [model_file.run(session, [*sample, switches]) for switches in choices]
        return {
            name: (exact, rounded)
            for name, exact, rounded in zip(names, *runs, strict=True)
            if getattr(exact, "dtype", None) == np.float32 and exact.shape == rounded.shape
        }
