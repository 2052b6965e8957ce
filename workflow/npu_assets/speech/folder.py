"""A Whisper's twin and its bundle have the same files around their graphs; and the twin step."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from npu_assets.base import files
from npu_assets.bundle.card import render
from npu_assets.bundle.task_file import TASK_FILE
from npu_assets.runtimes.chains import TWIN_ENTRIES, Chain, TwinChain
from npu_assets.speech import tensor_names as names
from npu_assets.speech import wrappers
from npu_assets.speech.generation import read_generation
from npu_assets.speech.tokenizer import write_tokenizer
from npu_assets.speech.whisper import WhisperShape, read_shape
from npu_runner.log_mel import FFT_SIZE, HOP, make_mel_filters
from npu_runner.transcription import Prompting

CONFIG, AUDIO_CONFIG = "genai_config.json", "audio_processor_config.json"
TASK = "speech-recognition"
CARD = Path(__file__).with_name("card.README.md.j2")


def _make_genai_config(
    shape: WhisperShape, prompting: Prompting, session: Mapping[str, Any]
) -> dict[str, Any]:
    """The encoder has no session options of its own, so it takes the decoder's."""
    cross = {kind: wrappers.name_cross_buffer(kind, "%d") for kind in names.KINDS}
    encoder = {
        "filename": f"{names.ENCODER}.onnx",
        "hidden_size": shape.width,
        "head_size": shape.width // shape.encoder_heads,
        "num_attention_heads": shape.encoder_heads,
        "num_hidden_layers": shape.encoder_layers,
        "inputs": {"audio_features": wrappers.FEATURES},
        "outputs": {
            "encoder_hidden_states": wrappers.HIDDEN_STATES,
            **{f"cross_present_{kind}_names": cross[kind] for kind in names.KINDS},
        },
    }
    decoder = {
        "filename": f"{names.DECODER}.onnx",
        "session_options": {"log_id": "npu-assets", **session},
        "hidden_size": shape.width,
        "head_size": shape.head_size,
        "num_attention_heads": shape.decoder_heads,
        "num_key_value_heads": shape.decoder_heads,
        "num_hidden_layers": shape.decoder_layers,
        "inputs": {
            "input_ids": wrappers.TOKENS,
            **{f"past_{kind}_names": names.name_past(kind, "%d") for kind in names.KINDS},
            **{f"cross_past_{kind}_names": cross[kind] for kind in names.KINDS},
        },
        "outputs": {
            "logits": wrappers.LOGITS,
            **{f"present_{kind}_names": wrappers.name_present(kind, "%d") for kind in names.KINDS},
        },
    }
    model = {
        "type": "whisper",
        "context_length": shape.slots,
        "vocab_size": shape.vocab_size,
        **{f"{role}_token_id": prompting.eos for role in ("bos", "eos", "pad")},
        "encoder": encoder,
        "decoder": decoder,
    }
    search = {"max_length": shape.slots, "past_present_share_buffer": True, "do_sample": False}
    return {"model": model, "search": search}


def _make_audio_config(mels: int) -> dict[str, Any]:
    sizes = {"n_fft": FFT_SIZE, "hop_length": HOP}
    steps = {
        "AudioDecoder": {},
        "STFTNorm": {**sizes, "frame_length": FFT_SIZE},
        "LogMelSpectrum": {**sizes, "chunk_size": 30, "n_mel": mels},
    }
    sequence = [{"operation": {"name": k, "type": k, "attrs": attrs}} for k, attrs in steps.items()]
    return {"feature_extraction": {"sequence": sequence}}


def write_runtime_files(
    folder: Path,
    checkpoint: Path,
    graphs: Path,
    chains: tuple[Chain, Chain],
    session: Mapping[str, Any],
) -> None:
    """Write the wrappers of the encoder's and the decoder's chain, and all that runs them."""
    shape, generation = read_shape(checkpoint), read_generation(checkpoint)
    prompting, (encoder, decoder) = generation.prompting, chains
    wrappers.wrap_encoder(encoder, shape).save(folder / f"{names.ENCODER}.onnx")
    wrappers.wrap_decoder(decoder, shape, generation, graphs).save(folder / f"{names.DECODER}.onnx")
    files.write_json(folder / CONFIG, _make_genai_config(shape, prompting, session))
    files.write_json(folder / AUDIO_CONFIG, _make_audio_config(shape.mels))
    files.write_json(folder / TASK_FILE, {"format_version": 1, "task": TASK, **asdict(prompting)})
    np.save(folder / "mel_filters.npy", make_mel_filters(shape.mels))
    write_tokenizer(checkpoint, prompting, folder)


def write_twin(*, graphs: Path, checkpoint: Path, output: Path) -> None:
    """Write a folder in which stock GenAI runs the same graphs on the CPU."""
    output.mkdir()
    chains = TwinChain(graphs, names.ENCODER), TwinChain(graphs, names.DECODER)
    for chain in chains:
        chain.link_weights(output)
    session = {"provider_options": [], "graph_optimization_level": "ORT_ENABLE_BASIC"}
    write_runtime_files(output, checkpoint, graphs, chains, session | TWIN_ENTRIES)
    render(CARD, output, None, twin_entries=TWIN_ENTRIES)
