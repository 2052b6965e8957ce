"""These steps write the files that a twin and a bundle have for pictures."""

from pathlib import Path
from typing import Any

import onnx

from npu_assets.base import files
from npu_assets.bundle.card import render
from npu_assets.config.runtime import Runtime
from npu_assets.qnn.metadata import Tensor
from npu_assets.qnn.tensor_names import EMBEDDING_TABLE, EMBEDDINGS, TOWER_CHAIN, VISION_SETTINGS
from npu_assets.runtimes import card
from npu_assets.runtimes.chains import TWIN_ENTRIES, Chain, CompiledChain, TwinChain
from npu_assets.runtimes.genai.twin import describe
from npu_assets.text.chat_template import Conversation
from npu_assets.text.tokenizer import Tokenizer
from npu_assets.vision.prompts import PictureTokenizer, make_settings
from npu_assets.vision.towers import read_tower
from npu_assets.vision.wrapper import wrap_tower
from npu_runner import picture_input

_QUESTION = "QUESTION"


def _find_embeddings(decoder_graphs: Path) -> Tensor:
    models = (onnx.load(p, load_external_data=False) for p in sorted(decoder_graphs.glob("*.onnx")))
    first = next(model.graph for model in models if model.graph.input[0].name == EMBEDDINGS)
    return describe(first).graphs[0].inputs[0]


def _write_tower(
    folder: Path,
    chain: Chain,
    graphs: Path,
    decoder_graphs: Path,
    checkpoint: Path,
    tokenizer: Path,
    context_length: int,
    image_tiles: int,
) -> dict[str, Any]:
    """Write the wrapper and the module that prepares pictures, and return that one's settings."""
    tower, text = read_tower(checkpoint, image_tiles), Tokenizer(tokenizer)
    embeddings = _find_embeddings(decoder_graphs)
    wrap_tower(chain, tower, graphs, embeddings).save(folder / f"{TOWER_CHAIN}.onnx")
    files.copy(Path(picture_input.__file__), folder / "picture_input.py")
    settings = make_settings(checkpoint, tower, text, context_length)
    parts = [{"type": "image"}, {"type": "text", "text": _QUESTION}]
    asked = PictureTokenizer(text, settings).render(
        Conversation("", [{"role": "user", "content": parts}])
    )
    before, _, after = asked.rpartition(_QUESTION)
    return settings | {"before_question": before, "after_question": after}


def write_bundle_files(
    *,
    binaries: Path,
    graphs: Path,
    decoder_graphs: Path,
    checkpoint: Path,
    tokenizer: Path,
    context_length: int,
    image_tiles: int,
    runtime: Runtime,
    output: Path,
) -> None:
    """Gather the tower's binaries and wrapper, and the embedding table, for the assemble step."""
    output.mkdir()
    for path in (*files.members(binaries), decoder_graphs / EMBEDDING_TABLE):
        files.link(path, output / path.name)
    chain = CompiledChain.read(binaries, TOWER_CHAIN)
    sources = graphs, decoder_graphs, checkpoint, tokenizer
    settings = _write_tower(output, chain, *sources, context_length, image_tiles)
    options = runtime.provider_options()
    wanted = ("htp_performance_mode", "qnn_context_priority", "rpc_control_latency", "device_id")
    settings["provider_options"] = {key: options[key] for key in wanted if key in options}
    files.write_json(output / VISION_SETTINGS, settings)


def write_twin(
    *,
    twin: Path,
    graphs: Path,
    decoder_graphs: Path,
    checkpoint: Path,
    tokenizer: Path,
    context_length: int,
    image_tiles: int,
    output: Path,
) -> None:
    """Write the decoder's `twin` again, with a tower that runs the same graphs on the CPU."""
    output.mkdir()
    for path in files.members(twin):
        if path.name != "README.md":
            files.link(path, output / path.name)
    chain = TwinChain(graphs, TOWER_CHAIN)
    chain.link_weights(output)
    sources = graphs, decoder_graphs, checkpoint, tokenizer
    settings = _write_tower(output, chain, *sources, context_length, image_tiles)
    files.write_json(output / VISION_SETTINGS, settings)
    render(card.VISION_TWIN_CARD, output, None, vision=settings, twin_entries=TWIN_ENTRIES)
