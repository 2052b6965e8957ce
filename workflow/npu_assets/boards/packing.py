"""ONNX and LiteRT bundles share these steps, which write the binary, card and manifest."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.boards.interface import METADATA, PREPARED, Contents
from npu_assets.bundle.card import render
from npu_assets.bundle.manifest import (
    GraphRecord,
    Manifest,
    NetworkRecord,
    PortRecord,
    Target,
    write_manifest,
)
from npu_assets.config.chips import Chip
from npu_assets.config.model_files import LICENCES, matching
from npu_assets.qnn.inspect import describe
from npu_assets.qnn.metadata import Metadata, Tensor, parse_metadata
from npu_assets.qnn.readback import find_chip_faults


class Label(BaseModel):
    """A label holds what the entry contributes to a bundle's manifest."""

    name: str
    chip: Chip
    source: dict[str, Any]
    settings: dict[str, Any]


def start_bundle(folder: Path, prepared: Path, checkpoint: Path | None) -> None:
    """Create the bundle's folder with the prepared model and its licences.

    They are copied, since ONNX refuses external data that has a second hard link.
    """
    folder.mkdir()
    for path in (*files.members(prepared), *(matching(checkpoint, LICENCES) if checkpoint else ())):
        if path.name not in (PREPARED, METADATA):
            files.copy(path, folder / path.name)


def add_binary(folder: Path, binary: Path, chip: Chip, sdk: Path | None = None) -> Metadata:
    """Put a context binary and its JSON in the bundle."""
    document = describe(binary, sdk)
    metadata = parse_metadata(document, binary.name)
    if faults := find_chip_faults({binary.name: metadata}, Target.of(chip)):
        raise BuildError(f"{faults[0]} Check that this compiler knows the chip.")
    files.link(binary, folder / binary.name)
    files.write_json(folder / f"{binary.stem}.json", document)
    return metadata


def _list_ports(tensors: Sequence[Tensor]) -> list[PortRecord]:
    return [PortRecord(name=tensor.name, role="data") for tensor in tensors]


def describe_graph(binary: str, metadata: Metadata, name: str) -> GraphRecord:
    """Return what a manifest says of one graph of a binary. All its ports carry plain data."""
    for graph in metadata.graphs:
        if graph.name == name:
            inputs, outputs = _list_ports(graph.inputs), _list_ports(graph.outputs)
            return GraphRecord(binary=binary, graph=name, inputs=inputs, outputs=outputs)
    raise BuildError(f"{binary} does not hold the graph {name}. Try another compiler or chip.")


def finish_bundle(
    folder: Path,
    label: Label,
    contents: Contents,
    graphs: Sequence[GraphRecord],
    *,
    kind: str,
    settings: Mapping[str, Any],
    build_id: str,
    tools: dict[str, str],
    runtime: dict[str, str],
    templates: Iterable[Path],
    values: Mapping[str, Any] | None = None,
) -> None:
    """Write the model card, a file from each of `templates`, and the manifest.

    `graphs` are the model's NPU partitions, in the order in which they run.
    """
    manifest = Manifest(
        kind=kind,
        name=label.name,
        source={"kind": kind, **label.source},
        settings={**label.settings, **settings},
        chip=Target.of(label.chip),
        qairt_build=build_id,
        tools=tools,
        runtime=runtime,
        model=contents.model_dump(mode="json"),
        networks=[NetworkRecord(name="model", phases={"inference": list(graphs)})],
    )
    for template in (*templates, Path(__file__).with_suffix(".README.md.j2")):
        render(template, folder, manifest, contents=contents, **(values or {}))
    write_manifest(folder, manifest)
