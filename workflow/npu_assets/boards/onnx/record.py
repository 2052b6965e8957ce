"""The record step for ONNX models: what the source model gives on the CPU."""

from pathlib import Path

from npu_assets.boards import recording
from npu_assets.boards.interface import AS_IS
from npu_assets.boards.onnx import model_file
from npu_assets.boards.onnx.prepare import static_model
from npu_assets.config.boards import Shapes


def record(
    *,
    folder: Path,
    file: str,
    shapes: Shapes,
    precision: str,
    evaluating: recording.Evaluating,
    gates: recording.Gates,
    output: Path,
) -> None:
    """The reference is the user's own graph, so no fault of a rewrite can hide in it."""
    model, session, _ = static_model(folder / file, shapes, output.parent)
    source = model_file.interface_of(model, file)
    chosen, origin = evaluating.samples(source.inputs)
    output.mkdir()
    count = 0
    for count, sample in enumerate(chosen, 1):
        arrays = (*sample, *model_file.run(session, sample))
        recording.save_sample(output, recording.WHOLE, count - 1, source, arrays)
    as_is = model_file.is_quantized(model)
    done = recording.Recording(
        samples=count,
        origin=origin,
        reference=f"the {'QDQ' if as_is else 'float'} model",
        gates=gates.completed(AS_IS if as_is else precision, source.outputs, output),
        mask_input=gates.mask_index(source.inputs, source.outputs),
    )
    recording.write_recording(output, done)
