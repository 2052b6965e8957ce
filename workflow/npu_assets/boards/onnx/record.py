"""The record step saves the outputs of the source ONNX model on the CPU."""

from functools import partial
from pathlib import Path

import onnx_ir as ir

from npu_assets.boards import recording
from npu_assets.boards.evaluation import EvaluationSettings, Reference
from npu_assets.boards.gates import Gates
from npu_assets.boards.interface import AS_IS
from npu_assets.boards.onnx import graphs, model_file, storage
from npu_assets.boards.onnx.cpu import open_cpu_session, run_session
from npu_assets.boards.onnx.near_ties import NearTies
from npu_assets.boards.onnx.source import Source
from npu_assets.boards.onnx.whole_numbers import find_whole_numbers
from npu_assets.boards.samples import Sample
from npu_assets.boards.whole_numbers import Whole


def open_reference(
    source: Source, folder: Path, gates: Gates, precision: str, scratch: Path
) -> tuple[Reference, ir.Model]:
    """Return the user's own graph, in which no fault of a rewrite can hide, ready to run."""
    opened, session = source.load(folder, scratch)
    least_db = gates.get_min_sqnr_db(AS_IS if model_file.is_quantized(opened.model) else precision)
    run = partial(run_session, session, is_random=not source.samples)
    near_ties = NearTies(opened.model, least_db, scratch)
    return Reference(opened.interface, opened.interface.inputs, run, near_ties), opened.model


def _declare_rankings(model: ir.Model, sample: Sample, scratch: Path) -> None:
    """Give each TopK's indices the shape that a run gives them, since k may be computed."""
    if rankings := [node.outputs[1] for node in model.graph if node.op_type == "TopK"]:
        path = scratch / "rankings.onnx"
        storage.save_model(graphs.copy_with_outputs(model, graphs.list_names(rankings)), path)
        results = run_session(open_cpu_session(path), sample)
        for value, indices in zip(rankings, results, strict=True):
            value.type, value.shape = ir.TensorType(ir.DataType.INT64), ir.Shape(indices.shape)


def _find_whole_outputs(model: ir.Model, sample: Sample, scratch: Path) -> list[Whole | None]:
    _declare_rankings(model, sample, scratch)
    carriers = find_whole_numbers(model.graph)
    return [carriers.get(name) for name in graphs.list_names(model.graph.outputs)]


def record(
    *,
    folder: Path,
    samples: Path | None = None,
    source: Source,
    precision: str,
    evaluating: EvaluationSettings,
    gates: Gates,
    output: Path,
) -> None:
    """Write the samples for the emulator and for devices, with the results and limits to meet."""
    evaluating = evaluating.with_made_samples(samples)
    reference, model = open_reference(source, folder, gates, precision, output.parent)
    inputs, outputs = reference.inputs, reference.model.outputs
    as_is = model_file.is_quantized(model)
    precision = AS_IS if as_is else precision
    chosen, origin = evaluating.choose_for_devices(reference, precision, gates.skipped)
    groups = recording.save_samples(reference, chosen, output, gates.skipped)
    whole = _find_whole_outputs(model, recording.read_inputs(output, 0, inputs), output.parent)
    done = recording.Recording(
        samples=len(groups),
        groups=groups,
        origin=origin,
        reference=f"the {'QDQ' if as_is else 'float'} model",
        gates=gates.fill_defaults(precision, outputs, output, origin, whole),
        mask_input=gates.find_mask_input(inputs, outputs),
    )
    recording.write_recording(output, done)
