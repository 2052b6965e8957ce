"""The record step saves the outputs of the source LiteRT model on XNNPACK."""

from collections.abc import Sequence
from pathlib import Path

from npu_assets.base.errors import BuildError
from npu_assets.boards import recording
from npu_assets.boards.evaluation import EvaluationSettings, Reference
from npu_assets.boards.gates import Gates
from npu_assets.boards.interface import (
    AS_IS,
    Interface,
    describe_tensors,
    find_compiled_tensor,
    parse_contents,
)
from npu_assets.boards.litert import tflite
from npu_assets.boards.litert.interpreter import Runner
from npu_assets.boards.litert.rewrite import rewrite
from npu_assets.boards.litert.whole_numbers import find_whole_outputs
from npu_assets.bundle.manifest import read_manifest
from npu_assets.qnn.metadata import Tensor, read_metadata
from npu_assets.qnn.wrap import make_plain_wrapper


def _find_in_binary(tensors: Sequence[Tensor], compiled: Sequence[Tensor]) -> tuple[Tensor, ...]:
    found = tuple(filter(None, (find_compiled_tensor(tensor, compiled) for tensor in tensors)))
    if len(found) != len(tensors) or set(found) != set(compiled):
        raise BuildError(
            f"The compiler turned {describe_tensors(tensors)} into {describe_tensors(compiled)}."
            " Convert the model again, with a different name for each tensor."
        )
    return found


def _wrap_partition(
    bundle: Path, binary: str, name: str, sides: Interface, data: str, folder: Path
) -> recording.Partition:
    """Write a wrapper for the graph `name`, and list its tensors in the order of `sides`."""
    metadata = read_metadata((bundle / binary).with_suffix(".json"))
    graph = next(graph for graph in metadata.graphs if graph.name == name)
    wrapper = Interface(
        file=f"{data}.onnx",
        inputs=_find_in_binary(sides.inputs, graph.inputs),
        outputs=_find_in_binary(sides.outputs, graph.outputs),
    )
    make_plain_wrapper(graph, binary, metadata.build_id, quantized_io=True).save(
        folder / wrapper.file
    )
    return recording.Partition(binary=binary, graph=name, wrapper=wrapper, data=data)


def open_reference(environment: Path, path: Path, scratch: Path) -> Reference:
    """Return the user's own model, ready to run through XNNPACK."""
    source = tflite.read_source(path)
    interface = source.interface
    # With packed weights, XNNPACK would round the activations to 8 bits on the way.
    if source.has_packed_weights or source.may_lack_shapes:
        rewrite(environment, path, scratch / "reference")
        path = scratch / "reference"
    if source.may_lack_shapes:
        interface = tflite.read_tflite(path).interface
    return Reference(interface, source.signature_inputs, Runner(environment, path))


def record(
    *,
    environment: Path,
    folder: Path,
    file: str,
    bundle: Path,
    precision: str,
    evaluating: EvaluationSettings,
    gates: Gates,
    output: Path,
) -> None:
    """Write the samples for the emulator and for devices, with the results and limits to meet.

    A model in one piece is held to the source. Partitions are held to the plain model's own inner
    tensors, because nothing on this host can run the compiled model's CPU operators.
    """
    source, contents = tflite.read_source(folder / file), parse_contents(read_manifest(bundle))
    plain = tflite.read_tflite(bundle / contents.portable.file)
    compiled = tflite.read_tflite(bundle / contents.compiled.file)
    pieces = {
        f"partition_{number}": Interface(file="", inputs=piece.inputs, outputs=piece.outputs)
        for number, piece in enumerate(compiled.dispatches)
    }
    inner = None
    if len(compiled.operators) == 1 and compiled.dispatches[0].covers(compiled.interface):
        pieces = {recording.WHOLE: compiled.interface}
    else:
        # XNNPACK folds a DEQUANTIZE of weights away, and leaves zeros in its output.
        rewritten = output.with_name("rewritten")
        rewrite(environment, bundle / contents.portable.file, rewritten)
        inner = Runner(environment, rewritten, keep_all=True)
    output.mkdir()
    partitions = [
        _wrap_partition(
            bundle, compiled.binary_names[piece.binary], piece.graph, sides, name, output
        )
        for piece, (name, sides) in zip(compiled.dispatches, pieces.items(), strict=True)
    ]
    precision = AS_IS if source.is_quantized else precision
    reference = open_reference(environment, folder / file, output.parent)
    chosen, origin = evaluating.choose_for_devices(reference, precision, gates.skipped)
    groups = recording.save_samples(reference, chosen, output, gates.skipped)
    if inner:
        for number in range(len(groups)):
            inner(recording.read_inputs(output, number, plain.interface.inputs))
            for name, sides in pieces.items():
                tensors = (*sides.inputs, *sides.outputs)
                values = [inner.read_tensor(plain.names.index(tensor.name)) for tensor in tensors]
                recording.save_sample(output, name, number, sides, values)
    whole = find_whole_outputs(environment, folder / file)
    done = recording.Recording(
        samples=len(groups),
        groups=groups,
        origin=origin,
        reference=f"the {'given' if source.is_quantized else 'float'} model on XNNPACK",
        gates=gates.fill_defaults(precision, reference.model.outputs, output, origin, whole),
        mask_input=gates.find_mask_input(source.signature_inputs, reference.model.outputs),
        partitions=partitions,
    )
    recording.write_recording(output, done)
