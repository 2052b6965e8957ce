"""Sensitivity analysis uses a QDQ model whose quantisation switches off by operator."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from npu_assets.boards.interface import Array
from npu_assets.boards.onnx import graphs, storage
from npu_assets.boards.onnx.cpu import open_cpu_session, run_session
from npu_assets.boards.onnx.protos import ADDED, DEQUANTIZE


class SwitchableModel:
    """This model runs with any subset of its units quantised, and the rest in float.

    A unit is an input, or an operator with its constants and results. Units are in topological
    order.
    """

    def __init__(self, floats: ir.Model, whole: ir.Model, folder: Path) -> None:
        """Add the switches to `whole`, a QDQ model that has every node of `floats`."""
        self._model, self._folder = whole, folder
        inputs = graphs.list_names(floats.graph.inputs)
        self.units: list[list[str]] = [[name] for name in inputs]
        """These are the tensors that each unit makes."""
        self.units += [graphs.list_names(node.outputs) for node in floats.graph]
        self.nodes: list[ir.Node | None] = [*[None] * len(inputs), *floats.graph]
        self._unit_of = {name: unit for unit, names in enumerate(self.units) for name in names}
        counterparts = {node.name: node for node in whole.graph}
        # By the name of a float tensor: its value before quantisation, and after its switch.
        self._exact = dict(zip(inputs, whole.graph.inputs, strict=True))
        for node in floats.graph:
            names = map(graphs.get_name, node.outputs)
            self._exact.update(zip(names, counterparts[node.name].outputs, strict=True))
        self._visible = dict(self._exact)
        self._switched: dict[tuple[ir.Value, int], ir.Value] = {}
        self._switches = ir.val(f"{ADDED}switches", ir.DataType.BOOL)
        whole.graph.inputs.append(self._switches)
        for unit, node in enumerate(floats.graph, len(inputs)):
            counterpart = counterparts[node.name]
            pairs = zip(counterpart.inputs, node.inputs, strict=True)
            for index, (rounded, original) in enumerate(pairs):
                if rounded and original:
                    counterpart.replace_input_with(index, self._add_switch(rounded, original, unit))
        outputs = zip(whole.graph.outputs, floats.graph.outputs, strict=True)
        results = [self._add_switch(rounded, original, 0) for rounded, original in outputs]
        whole.graph.sort()
        self._session = self._open_session(results, "switched.onnx")

    def _add_switch(self, rounded: ir.Value, original: ir.Value, consumer: int) -> ir.Value:
        """Return a value that is `rounded` while its unit is quantised, and exact otherwise."""
        graph, name, producer = self._model.graph, graphs.get_name(original), rounded.producer()
        if producer is None or producer.op_type != DEQUANTIZE:
            return rounded
        if name not in self._exact:
            assert original.const_value is not None
            exact_name = f"{ADDED}exact/{name}"
            self._exact[name] = graphs.add_initializer(graph, exact_name, original.const_value)
        unit = self._unit_of.get(name, consumer)  # a constant belongs to its consumer's unit
        if (rounded, unit) not in self._switched:
            stem = f"{ADDED}switched{len(self._switched)}"
            index = graphs.add_initializer(graph, f"{stem}/unit", np.array(unit))
            is_on = graphs.add_node(graph, "Gather", [self._switches, index], f"{stem}/on")
            switched = graphs.add_node(graph, "Where", [is_on, rounded, self._exact[name]], stem)
            self._switched[rounded, unit] = self._visible[name] = switched
        return self._switched[rounded, unit]

    def _open_session(self, outputs: Sequence[ir.Value], file: str) -> object:
        copy = graphs.copy_with_outputs(self._model, graphs.list_names(outputs))
        storage.save_model(copy, self._folder / file, external_data=True)
        return open_cpu_session(self._folder / file)

    def _set_switches(self, rounding: Collection[int]) -> Array:
        return np.isin(np.arange(len(self.units)), list(rounding))

    def run(self, rounding: Collection[int], sample: Sequence[Array]) -> list[Array]:
        """Run a sample with only the units in `rounding` quantised."""
        return run_session(self._session, [*sample, self._set_switches(rounding)])

    def compare_tensors(self, sample: Sequence[Array]) -> dict[str, tuple[Array, Array]]:
        """Return each float tensor twice: exact, and with all units quantised."""
        names = [name for unit in self.units for name in unit]
        session = self._open_session([self._visible[name] for name in names], "exposed.onnx")
        choices = self._set_switches(()), self._set_switches(range(len(self.units)))
        runs = [run_session(session, [*sample, switches]) for switches in choices]
        return {
            name: (exact, rounded)
            for name, exact, rounded in zip(names, *runs, strict=True)
            if getattr(exact, "dtype", None) == np.float32 and exact.shape == rounded.shape
        }
