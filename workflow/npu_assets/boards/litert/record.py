"""The record step for LiteRT: what the source model gives through XNNPACK."""

from collections.abc import Sequence
from pathlib import Path

from npu_assets.base.errors import BuildError
from npu_assets.boards import recording
from npu_assets.boards.interface import (
    AS_IS,
    Interface,
    contents_of,
    counterpart,
    described,
    to_real,
    to_stored,
)
from npu_assets.boards.litert import tflite
from npu_assets.boards.litert.interpreter import Runner
from npu_assets.boards.litert.rewrite import rewrite
from npu_assets.bundle.manifest import read_manifest
from npu_assets.qnn.metadata import Tensor, read_metadata
from npu_assets.qnn.wrap import plain_wrapper


def _in_binary(tensors: Sequence[Tensor], compiled: Sequence[Tensor]) -> tuple[Tensor, ...]:
    found = tuple(filter(None, (counterpart(tensor, compiled) for tensor in tensors)))
    if len(found) != len(tensors) or set(found) != set(compiled):
        raise BuildError(
            f"The compiler turned {described(tensors)} into {described(compiled)}. Convert the"
            " model again, with a different name for each tensor."
        )
    return found


def _partition(
    bundle: Path, binary: str, name: str, sides: Interface, data: str, folder: Path
) -> recording.Partition:
    """Write a wrapper for the graph `name`, and list its tensors in the order of `sides`."""
    metadata = read_metadata((bundle / binary).with_suffix(".json"))
    graph = next(graph for graph in metadata.graphs if graph.name == name)
    wrapper = Interface(
        file=f"{data}.onnx",
        inputs=_in_binary(sides.inputs, graph.inputs),
        outputs=_in_binary(sides.outputs, graph.outputs),
    )
    plain_wrapper(graph, binary, metadata.build_id, quantized_io=True).save(folder / wrapper.file)
    return recording.Partition(binary=binary, graph=name, wrapper=wrapper, data=data)


def record(
    *,
    environment: Path,
    folder: Path,
    file: str,
    bundle: Path,
    precision: str,
    evaluating: recording.Evaluating,
    gates: recording.Gates,
    output: Path,
) -> None:
    """A model in one piece is held to the source. Partitions are held to the plain model's own
    inner tensors, because nothing on this host can run the compiled model's CPU operators."""
    source, contents = tflite.read_source(folder / file), contents_of(read_manifest(bundle))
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
        rewrite(environment, bundle / contents.portable.file, wide := output.with_name("wide"))
        inner = Runner(environment, wide, keep_all=True)
    output.mkdir()
    partitions = [
        _partition(bundle, compiled.binary_names[piece.binary], piece.graph, sides, name, output)
        for piece, (name, sides) in zip(compiled.dispatches, pieces.items(), strict=True)
    ]
    chosen, origin = evaluating.samples(source.signature_inputs)
    reference, count = Runner(environment, folder / file), 0
    for count, sample in enumerate(chosen, 1):
        arrays = (*sample, *reference(sample))
        recording.save_sample(output, recording.WHOLE, count - 1, source.interface, arrays)
        if inner:
            pairs = zip(sample, source.interface.inputs, plain.interface.inputs, strict=True)
            inner([to_stored(to_real(values, given), taken) for values, given, taken in pairs])
            for name, sides in pieces.items():
                tensors = (*sides.inputs, *sides.outputs)
                values = [inner.tensor(plain.names.index(tensor.name)) for tensor in tensors]
                recording.save_sample(output, name, count - 1, sides, values)
    done = recording.Recording(
        samples=count,
        origin=origin,
        reference=f"the {'given' if source.is_quantized else 'float'} model on XNNPACK",
        gates=gates.completed(
            AS_IS if source.is_quantized else precision, source.interface.outputs, output
        ),
        mask_input=gates.mask_index(source.signature_inputs, source.interface.outputs),
        partitions=partitions,
    )
    recording.write_recording(output, done)
