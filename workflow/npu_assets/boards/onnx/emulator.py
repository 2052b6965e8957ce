"""This module runs a model on the emulator, whole or operator by operator."""

import os
from bisect import bisect_left
from collections.abc import Container, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime

from npu_assets.base.errors import BuildError
from npu_assets.base.isolation import isolated
from npu_assets.base.ort_messages import format_ort_error
from npu_assets.boards.interface import Array
from npu_assets.boards.onnx import graphs, storage
from npu_assets.boards.onnx.cpu import open_cpu_session, run_session
from npu_assets.boards.onnx.protos import ADDED
from npu_assets.boards.samples import Sample
from npu_assets.config.chips import Chip
from npu_assets.fetch.environments import prefer_packages_of
from npu_assets.qnn.compiler import make_compile_options
from npu_assets.qnn.provider import PROVIDER, session_options
from npu_runner.scoring.sqnr import to_decibels

_ASSIGNMENT = {"session.record_ep_graph_assignment_info": "1"}
_MARGIN_DB = 10


def measure_sqnr_db(right: Array, found: Array) -> float:
    """Return the SQNR of `found` against the reference `right`, in dB."""
    with np.errstate(all="ignore"):
        noise = np.square(found.astype(float) - right).sum()
        return to_decibels(np.square(right, dtype=float).sum(), noise)


def _run(path: Path, chip: Chip, samples: Sequence[Sample]) -> tuple[list[str], list[list[Array]]]:
    os.chdir(path.parent)  # the emulator may leave files
    try:
        options = session_options(make_compile_options(chip), _ASSIGNMENT)
        session = onnxruntime.InferenceSession(path, options, enable_fallback=False)
    except Exception as error:  # ONNX Runtime's exceptions share no narrower base
        raise BuildError(f"The compiler fails: {format_ort_error(error)}.") from None
    parts = session.get_provider_graph_assignment_info()
    left = [node.name for part in parts if part.ep_name != PROVIDER for node in part.get_nodes()]
    return left, [run_session(session, sample) for sample in samples]


def _feed_operators(graph: ir.Graph, operators: Container[str], fed: Mapping[str, Array]) -> None:
    """Make the named operators read new inputs of the graph, in place of the values in `fed`."""
    values = graphs.map_values(graph)
    inputs = {
        values[name]: ir.val(f"{ADDED}{name}/fed", ir.DataType.from_numpy(array.dtype))
        for name, array in fed.items()
    }
    graph.inputs.extend(inputs.values())
    graphs.replace_inputs((node for node in graph if node.name in operators), inputs)


class Emulator(NamedTuple):
    """An emulator compiles and runs models for one chip, in a separate process."""

    chip: Chip
    environment: Path | None
    folder: Path

    def run(
        self, model: ir.Model, samples: Sequence[Sample]
    ) -> tuple[list[str], list[list[Array]]]:
        """Return the names of the nodes that stay on the CPU, and the outputs for each sample."""
        path = self.folder.absolute() / "trial.onnx"
        storage.save_model(model.clone(), path, external_data=True)
        job = partial(_run, path, self.chip, samples)
        return isolated(job, "The emulator", env=prefer_packages_of(self.environment))

    def measure_operator_sqnr(self, model: ir.Model, sample: Sample) -> dict[str, float]:
        """Return each operator's SQNR on the emulator, against the CPU on the same inputs."""
        results = graphs.map_operator_outputs(model.graph)
        computed = set(model.graph.inputs)
        for node in model.graph:
            if computed.intersection(graphs.list_consumed(node)):
                computed.update(node.outputs)
        activations = set(graphs.list_names(value for value in computed if value.producer()))
        operators = [node for node in model.graph if node.name in results]
        consumed = dict.fromkeys(v for node in operators for v in graphs.list_consumed(node))
        inputs = [name for name in graphs.list_names(consumed) if name in activations]
        outputs = [name for names in results.values() for name in names if name in activations]
        exposed = list(dict.fromkeys([*inputs, *outputs]))
        [found] = self.run(graphs.copy_with_outputs(model, exposed), [sample])[1]
        values = dict(zip(exposed, found, strict=True))
        isolating = graphs.copy_with_outputs(model, outputs)
        _feed_operators(isolating.graph, results, {name: values[name] for name in inputs})
        path = self.folder / "apart.onnx"
        storage.save_model(isolating, path, external_data=True)
        feed = [*sample, *(values[name] for name in inputs)]
        right = dict(zip(outputs, run_session(open_cpu_session(path), feed), strict=True))
        ratios = {
            operator: [
                measure_sqnr_db(right[n], values[n])
                for n in names
                if n in right and (right[n].dtype.kind == "f" or len(names) == 1)
            ]
            for operator, names in results.items()
        }
        return {operator: min(each) for operator, each in ratios.items() if each}

    def find_fusion_fault(
        self, model: ir.Model, sample: Sample, operators: Sequence[str], least_db: float
    ) -> tuple[str, float] | None:
        """Find the operator at which the model, cut off there, suddenly loses SQNR.

        `measure_operator_sqnr` exposes every tensor, and so keeps the compiler from fusing any.
        """
        results, path = graphs.map_operator_outputs(model.graph), self.folder / "cut.onnx"

        @cache
        def measure(number: int) -> float:
            cut = graphs.copy_with_outputs(model, results[operators[number]])
            [found] = self.run(cut, [sample])[1]
            storage.save_model(cut, path, external_data=True)
            right = run_session(open_cpu_session(path), sample)
            return min(map(measure_sqnr_db, right, found))

        first = bisect_left(range(len(operators)), True, key=lambda n: measure(n) < least_db)
        is_sudden = 0 < first < len(operators) and measure(first - 1) > measure(first) + _MARGIN_DB
        return (operators[first], measure(first)) if is_sudden else None


def find_faulty_operators(ratios: dict[str, float], least_db: float) -> list[str]:
    """Return the operators below the SQNR limit, or else the worst if it is near the limit."""
    under = [name for name, ratio in ratios.items() if ratio < least_db]
    worst = min(ratios, key=ratios.__getitem__, default="")
    if under:
        return under
    if worst and ratios[worst] < least_db + _MARGIN_DB:
        return [worst]
    return []
