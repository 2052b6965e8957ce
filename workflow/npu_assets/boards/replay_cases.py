"""This step picks one recorded sample for each compiled graph, for any device to replay."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from npu_assets.boards.gates import find_tied_outputs
from npu_assets.boards.interface import (
    BINARY,
    Array,
    find_compiled_tensor,
    parse_contents,
    to_stored,
)
from npu_assets.boards.recording import WHOLE, Partition, Recording, read_recording
from npu_assets.bundle.manifest import read_manifest
from npu_assets.devices.cases import Case, write_recording
from npu_assets.qnn.metadata import Tensor, read_metadata


def _choose_strongest(paths: Sequence[Path], keys: Sequence[str]) -> Path:
    """Choose the sample whose weakest tensor has the most energy.

    A sample with an output of nearly zero, or mostly padding, would fail on noise alone.
    """
    energy = np.zeros((len(paths), len(keys)))
    for row, path in zip(energy, paths, strict=True):
        with np.load(path) as arrays:
            row[:] = [np.square(arrays[key], dtype=float).sum() for key in keys]
    shares = (energy + 1e-30) / (energy + 1e-30).sum(axis=0)
    return paths[int(shares.min(axis=1).argmax())]


def _read_stored(
    path: Path, side: str, listed: Sequence[Tensor], compiled: Sequence[Tensor]
) -> dict[str, Array]:
    with np.load(path) as arrays:
        return {
            found.name: to_stored(arrays[f"{side}_{number}"], found)
            for number, tensor in enumerate(listed)
            if (found := find_compiled_tensor(tensor, compiled))
        }


def _make_cases(bundle: Path, recorded: Path, recording: Recording) -> Iterator[Case]:
    model = parse_contents(read_manifest(bundle)).portable
    whole = Partition(binary=BINARY, graph="", wrapper=model, data=WHOLE)
    for part in recording.partitions or [whole]:
        metadata = read_metadata((bundle / part.binary).with_suffix(".json"))
        name = part.graph or model.find_graph(metadata).name
        graph = next(graph for graph in metadata.graphs if graph.name == name)
        paths = [recorded / f"{part.data}_{number}.npz" for number in range(recording.samples)]
        keys = [f"out_{number}" for number in range(len(part.wrapper.outputs))]
        if part.data == WHOLE and recording.mask_input is not None:
            keys = [f"in_{recording.mask_input}"]
        path = _choose_strongest(paths, keys)
        inputs = _read_stored(path, "in", part.wrapper.inputs, graph.inputs)
        outputs = _read_stored(path, "out", part.wrapper.outputs, graph.outputs)
        ignored = []
        if part.data == WHOLE:
            tied, limits = find_tied_outputs(recorded), recording.gates.outputs
            ignored = [
                found.name
                for n, (tensor, own) in enumerate(zip(part.wrapper.outputs, limits, strict=True))
                if f"out_{n}" in tied or "min_sqnr_db" not in own or "min_equal" in own
                if (found := find_compiled_tensor(tensor, graph.outputs))
            ]
        ignored = ignored if len(ignored) < len(graph.outputs) else []
        yield Case(part.data, part.binary, graph, inputs, outputs, ignored)


def write_cases(*, bundle: Path, recorded: Path, output: Path) -> None:
    """Write a replay case for each graph, with the lowest SQNR limit of any output."""
    recording = read_recording(recorded)
    assert recording.gates.min_sqnr_db
    own = [limits["min_sqnr_db"] for limits in recording.gates.outputs if "min_sqnr_db" in limits]
    least = min(own, default=recording.gates.min_sqnr_db)
    write_recording(output, _make_cases(bundle, recorded, recording), least)
