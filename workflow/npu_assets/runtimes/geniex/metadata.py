"""The geniex_metadata step writes GenieX's metadata.json, or why it cannot run the model."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.llm.arrange import list_contexts
from npu_assets.llm.decoder_network import DecoderNetwork, read_network
from npu_assets.models.architecture import read_decoder
from npu_assets.models.checkpoint_config import read_config
from npu_assets.qnn.metadata import Graph, read_metadata
from npu_assets.qnn.readback import Binaries
from npu_assets.runtimes.geniex.contract import (
    METADATA,
    find_graph_faults,
    find_rope_faults,
    restate_dialog,
)
from npu_assets.runtimes.obstacle import OBSTACLE
from npu_runner.sessions.genie import CONFIG as GENIE_CONFIG

# The oldest loader takes only a few starts of an id, all of which treat our configs alike.
_ID_STARTS = {"qwen2": "qwen2_5_", "qwen3": "qwen3_", "phi3": "phi_3_5_"}
_OTHER_ID_START = "llama_v3_"


def _describe_graph(graph: Graph) -> dict[str, Any]:
    sides = {"inputs": graph.inputs, "outputs": graph.outputs}
    return {
        side: {tensor.name: {"shape": tensor.shape, "dtype": tensor.dtype} for tensor in tensors}
        for side, tensors in sides.items()
    }


def _describe_model(
    network: DecoderNetwork, binaries: Binaries, config: Mapping[str, Any]
) -> dict[str, Any]:
    """Parts are keyed by their graphs' names, which every loader takes for any file name."""
    described = {
        "model_id": _ID_STARTS.get(config.get("model_type", ""), _OTHER_ID_START) + "compatible",
        "model_files": {stage.graph.name: _describe_graph(stage.graph) for stage in network.token},
        "genie": {"supports_vision": False, "context_lengths": list_contexts(binaries)},
    }
    if architectures := config.get("architectures"):
        described["architectures"] = str(architectures[0])
    return described


def _read_delivered(binaries: Path) -> dict[str, Any]:
    """Return the metadata.json that came with the binaries, if it is Qualcomm's kind."""
    path = binaries / METADATA
    try:
        found = files.read_json(path) if path.is_file() else {}
    except BuildError:  # other programs use that name too
        return {}
    return found if {"model_id", "model_files"} <= found.keys() else {}


def _find_obstacles(
    network: DecoderNetwork, binaries: Binaries, genie: Path, checkpoint: Path, source: str
) -> Iterator[str]:
    if (genie / OBSTACLE).exists():
        yield "GenieX needs the graphs and the config that Genie does."
        return
    if network.embedding_ports:
        yield "GenieX would have to run the vision tower, and this one has a layout of its own."
        return
    yield from find_graph_faults(binaries, network)
    model = files.read_json(genie / GENIE_CONFIG)["dialog"]["engine"]["model"]
    yield from find_rope_faults(model["positional-encoding"], network.head_size)
    if source == "local" and read_decoder(checkpoint).slides_within(network.context):
        yield "The sliding window needs token i in slot i of the cache, which GenieX may not keep."


def write_metadata(
    *,
    binaries: Path,
    metadata: Path,
    layout: Path,
    genie: Path,
    checkpoint: Path,
    source: str,
    required: bool,
    output: Path,
) -> None:
    """Write metadata.json, or else the reason why GenieX cannot run the model.

    If GenieX is `required`, that reason is an error. Qualcomm's own file is kept and added to.
    """
    network = read_network(layout)
    described = {f"{path.stem}.bin": read_metadata(path) for path in files.members(metadata)}
    output.mkdir()
    if obstacle := next(_find_obstacles(network, described, genie, checkpoint, source), None):
        if required:
            raise BuildError(
                f"`runtimes` asks for geniex, which cannot run this model. {obstacle} Take it out."
            )
        (output / OBSTACLE).write_text(obstacle, encoding="utf-8")
        return
    ours = _describe_model(network, described, read_config(checkpoint))
    dialog = restate_dialog(files.read_json(genie / GENIE_CONFIG)["dialog"])
    files.write_json(output / METADATA, ours | _read_delivered(binaries) | {"geniex": dialog})
