"""The record step for LiteRT: what the source model gives through XNNPACK."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from npu_assets.base.errors import BuildError
from npu_assets.boards import recording
from npu_assets.boards.gates import LABEL_SPAN, Gates, is_whole
from npu_assets.boards.interface import (
    AS_IS,
    Array,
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
from npu_assets.boards.samples import Sample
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


def _near_ties(
    run: Runner, model: Interface, sample: Sample, results: Sequence[Array], least_db: float
) -> dict[int, Array]:
    """The labels that noise on the inputs gives. LiteRT lets no inner tensor be set."""
    labels = [
        number
        for number, (tensor, values) in enumerate(zip(model.outputs, results, strict=True))
        if is_whole(tensor) and (values.itemsize > 2 or np.ptp(values.astype(int)) <= LABEL_SPAN)
    ]
    real = {n: to_real(sample[n], t) for n, t in enumerate(model.inputs) if not is_whole(t)}
    runs = []
    for noise in recording.jitters(list(real.values()), least_db) if labels and real else ():
        moved = {n: real[n] + more for n, more in zip(real, noise, strict=True)}
        pairs = enumerate(zip(sample, model.inputs, strict=True))
        runs.append(run([to_stored(moved[n], t) if n in moved else own for n, (own, t) in pairs]))
    return {number: np.stack([each[number] for each in runs]) for number in labels if runs}


def record(
    *,
    environment: Path,
    folder: Path,
    file: str,
    bundle: Path,
    precision: str,
    evaluating: recording.Evaluating,
    gates: Gates,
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
    precision, given = AS_IS if source.is_quantized else precision, folder / file
    if source.has_packed_weights:  # XNNPACK would round its activations to 8 bits on the way
        rewrite(environment, given, given := output.with_name("unpacked"))
    reference, count = Runner(environment, given), 0
    for count, sample in enumerate(chosen, 1):
        arrays = (*sample, *(results := reference(sample)))
        recording.save_sample(
            output, recording.WHOLE, count - 1, source.interface, arrays, gates.skipped
        )
        ties = _near_ties(reference, source.interface, sample, results, gates.least_db(precision))
        recording.save_ties(output, count - 1, results, ties)
        if inner:
            pairs = zip(sample, source.interface.inputs, plain.interface.inputs, strict=True)
            inner([to_stored(to_real(values, own), taken) for values, own, taken in pairs])
            for name, sides in pieces.items():
                tensors = (*sides.inputs, *sides.outputs)
                values = [inner.tensor(plain.names.index(tensor.name)) for tensor in tensors]
                recording.save_sample(output, name, count - 1, sides, values)
    done = recording.Recording(
        samples=count,
        origin=origin,
        reference=f"the {'given' if source.is_quantized else 'float'} model on XNNPACK",
        gates=gates.completed(precision, source.interface.outputs, output, origin),
        mask_input=gates.mask_index(source.signature_inputs, source.interface.outputs),
        partitions=partitions,
    )
    recording.write_recording(output, done)
