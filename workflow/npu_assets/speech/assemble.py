"""This step gathers a Whisper's binaries and runtime files into a bundle."""

from pathlib import Path
from typing import Any

from npu_assets.base import files
from npu_assets.bundle.card import read_licence, render
from npu_assets.bundle.manifest import (
    RUNTIMES,
    Manifest,
    NetworkRecord,
    StateRecord,
    Target,
    read_tool_versions,
    write_manifest,
)
from npu_assets.config.chips import Chip
from npu_assets.config.model_files import LICENCES, matching
from npu_assets.config.runtime import Runtime
from npu_assets.qnn.readback import list_runtime_needs
from npu_assets.runtimes.chains import CompiledChain
from npu_assets.speech import tensor_names as names
from npu_assets.speech.folder import CARD, write_runtime_files
from npu_assets.speech.whisper import read_shape


def _list_networks(
    encoder: CompiledChain, decoder: CompiledChain, layers: int
) -> list[NetworkRecord]:
    kinds = (*names.KINDS, *(f"cross_{kind}" for kind in names.KINDS))
    state = [StateRecord(kind=kind, layer=layer) for layer in range(layers) for kind in kinds]
    return [
        NetworkRecord(name=names.ENCODER, phases={"inference": encoder.list_records()}),
        NetworkRecord(name=names.DECODER, phases={"token": decoder.list_records()}, state=state),
    ]


def assemble(
    *,
    binaries: Path,
    graphs: Path,
    checkpoint: Path,
    notices: Path,
    name: str,
    chip: Chip,
    runtime: Runtime,
    source: dict[str, Any],
    settings: dict[str, Any],
    output: Path,
) -> None:
    """Write the bundle. `notices` is the folder with the base model's README and licences."""
    output.mkdir()
    for path in files.members(binaries):
        files.link(path, output / path.name)
    for path in matching(notices, LICENCES):
        files.copy(path, output / path.name)
    encoder, decoder = (CompiledChain.read(binaries, n) for n in (names.ENCODER, names.DECODER))
    options = runtime.provider_options()
    session = {"provider_options": [{"QNN": options}], "intra_op_num_threads": 1}
    write_runtime_files(output, checkpoint, graphs, (encoder, decoder), session)
    tools, shape = read_tool_versions(RUNTIMES), read_shape(checkpoint)
    manifest = Manifest(
        kind="speech",
        name=name,
        source=source,
        settings={**settings, "runtime": runtime.model_dump(mode="json")},
        chip=Target.of(chip),
        qairt_build=encoder.build_id,
        tools=tools,
        runtime=list_runtime_needs(encoder.build_id)
        | {"onnxruntime-genai": tools["onnxruntime-genai"]},
        networks=_list_networks(encoder, decoder, shape.decoder_layers),
        model={"runtimes": ["genai"], "max_tokens": shape.slots, "vocab_size": shape.vocab_size},
    )
    options.pop("backend_type")  # the plain example names the backend by its path
    render(CARD, output, manifest, licence=read_licence(notices), provider_options=options)
    write_manifest(output, manifest)
