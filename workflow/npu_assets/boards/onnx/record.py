"""The record step saves the outputs of the source ONNX model on the CPU."""

from functools import partial
from pathlib import Path

import onnx
from onnx import helper

from npu_assets.boards import recording
from npu_assets.boards.evaluation import EvaluationSettings, Reference
from npu_assets.boards.gates import Gates
from npu_assets.boards.interface import AS_IS
from npu_assets.boards.onnx import graphs, model_file
from npu_assets.boards.onnx.near_ties import NearTies
from npu_assets.boards.onnx.source import Source
from npu_assets.boards.onnx.whole_numbers import find_whole_numbers
from npu_assets.boards.samples import Sample
from npu_assets.boards.whole_numbers import Whole


def open_reference(
    source: Source, folder: Path, gates: Gates, precision: str, scratch: Path
) -> tuple[Reference, onnx.ModelProto]:
    """Return the user's own graph, in which no fault of a rewrite can hide, ready to run."""
    opened, session = source.load(folder, scratch)
    least_db = gates.least_db(AS_IS if model_file.is_quantized(opened.model) else precision)
    run = partial(model_file.run, session, is_made_up=not source.samples)
    near_ties = NearTies(opened.model, least_db, scratch)
    return Reference(opened.interface, opened.interface.inputs, run, near_ties), opened.model


def _declare_rankings(model: onnx.ModelProto, sample: Sample, scratch: Path) -> None:
    """Give each TopK's indices the shape that a run gives them, since k may be computed."""
    if names := [node.output[1] for node in model.graph.node if node.op_type == "TopK"]:
        path = scratch / "rankings.onnx"
        path.write_bytes(graphs.copy_with_outputs(model, names).SerializeToString())
        results = model_file.run(model_file.cpu_session(path), sample)
        for name, indices in zip(names, results, strict=True):
            value = helper.make_tensor_value_info(name, onnx.TensorProto.INT64, indices.shape)
            model.graph.value_info.append(value)


def _whole_outputs(model: onnx.ModelProto, sample: Sample, scratch: Path) -> list[Whole | None]:
    _declare_rankings(model, sample, scratch)
    carriers = find_whole_numbers(model.graph)
    return [carriers.get(value.name) for value in model.graph.output]


def record(
    *,
    folder: Path,
    source: Source,
    precision: str,
    evaluating: EvaluationSettings,
    gates: Gates,
    output: Path,
) -> None:
    """Write the samples for the emulator and for devices, with the results and limits to meet."""
    reference, model = open_reference(source, folder, gates, precision, output.parent)
    inputs, outputs = reference.inputs, reference.model.outputs
    as_is = model_file.is_quantized(model)
    precision = AS_IS if as_is else precision
    chosen, origin = evaluating.choose_for_devices(reference, precision, gates.skipped)
    groups = recording.save_samples(reference, chosen, output, gates.skipped)
    whole = _whole_outputs(model, recording.read_inputs(output, 0, inputs), output.parent)
    done = recording.Recording(
        samples=len(groups),
        groups=groups,
        origin=origin,
        reference=f"the {'QDQ' if as_is else 'float'} model",
        gates=gates.fill_defaults(precision, outputs, output, origin, whole),
        mask_input=gates.find_mask_input(inputs, outputs),
    )
    recording.write_recording(output, done)
