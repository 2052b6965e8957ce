"""A recording holds single graphs' inputs and outputs, which `npu_runner` replays."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npu_assets.base import files
from npu_assets.qnn.metadata import UNKNOWN_BUILD, Graph
from npu_assets.qnn.wrap import make_plain_wrapper

Tensors = Mapping[str, NDArray[Any]]
RunGraph = Callable[[str, str, Graph, Tensors], Tensors]
"""Takes a case's name, its binary, its graph, and inputs of the graph's stored types."""


@dataclass(frozen=True)
class Case:
    """A case is one run of one graph: its inputs, and the outputs that it should give."""

    name: str
    binary: str
    """The bundle's file that holds the graph."""
    graph: Graph
    inputs: Tensors
    outputs: Tensors
    """The right values, in the graph's stored types."""
    ignored: Sequence[str] = ()
    """The outputs that a signal-to-noise ratio says nothing about."""


def write_recording(
    folder: Path, cases: Iterable[Case], min_sqnr_db: float, *, by_row: bool = False
) -> None:
    """Write each case's tensors and wrapper into `folder`, with replay.json as their index.

    With `by_row`, the median token of each [1, tokens, size] output must pass as well.
    """
    folder.mkdir()
    index: list[dict[str, Any]] = []
    for case in cases:
        arrays: dict[str, Any] = {
            f"{side}{number}": np.asarray(values[tensor.name], tensor.dtype).reshape(tensor.shape)
            for side, tensors, values in (
                ("in", case.graph.inputs, case.inputs),
                ("out", case.graph.outputs, case.outputs),
            )
            for number, tensor in enumerate(tensors)
        }
        np.savez_compressed(folder / f"{case.name}.npz", **arrays)
        wrapper = make_plain_wrapper(case.graph, case.binary, UNKNOWN_BUILD, quantized_io=True)
        wrapper.save(folder / f"{case.name}.onnx")
        entry: dict[str, Any] = {
            "name": case.name,
            "binary": case.binary,
            "graph": case.graph.model_dump(),
        }
        if case.ignored:
            entry["ignored"] = list(case.ignored)
        index.append(entry)
    described = {"format_version": 1, "min_sqnr_db": min_sqnr_db, "by_row": by_row, "cases": index}
    files.write_json(folder / "replay.json", described)


def add_recording(folder: Path, other: Path) -> None:
    """Add the cases of another recording to the one in `folder`."""
    index = files.read_json(folder / "replay.json")
    index["cases"] += files.read_json(other / "replay.json")["cases"]
    for path in (path for path in files.members(other) if path.name != "replay.json"):
        files.link(path, folder / path.name)
    files.write_json(folder / "replay.json", index)


def read_recording(folder: Path) -> Iterator[Case]:
    """Yield the cases that `write_recording` wrote, loading one at a time."""
    for case in files.read_json(folder / "replay.json")["cases"]:
        graph = Graph.model_validate(case["graph"])
        with np.load(folder / f"{case['name']}.npz") as arrays:
            inputs = {tensor.name: arrays[f"in{i}"] for i, tensor in enumerate(graph.inputs)}
            outputs = {tensor.name: arrays[f"out{i}"] for i, tensor in enumerate(graph.outputs)}
        yield Case(case["name"], case["binary"], graph, inputs, outputs)
