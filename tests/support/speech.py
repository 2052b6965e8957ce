"""Speech from espeak-ng, sound files of any kind, and a tiny seeded Whisper."""

import io
import json
import subprocess
import zlib
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from npu_assets.media.sound import decode_sound
from support.toys import write_tokenizer

TEXT_TOKENS = 384
MARKERS = [
    *("<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|de|>", "<|hi|>"),
    *("<|translate|>", "<|transcribe|>", "<|notimestamps|>"),
]
EOS, START, ENGLISH, GERMAN, HINDI, TRANSLATE, TRANSCRIBE, NO_TIMESTAMPS = range(384, 392)
CONFIG = {
    "model_type": "whisper",
    "architectures": ["WhisperForConditionalGeneration"],
    "d_model": 64,
    "num_mel_bins": 128,
    "vocab_size": TEXT_TOKENS + len(MARKERS),
    "max_source_positions": 1500,
    "max_target_positions": 16,
    "encoder_layers": 2,
    "encoder_attention_heads": 1,
    "encoder_ffn_dim": 96,
    "decoder_layers": 2,
    "decoder_attention_heads": 2,
    "decoder_ffn_dim": 128,
    "decoder_start_token_id": START,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), EOS),
}
GENERATION = {
    "decoder_start_token_id": START,
    "eos_token_id": EOS,
    "forced_decoder_ids": [[1, None], [2, TRANSCRIBE]],
    "is_multilingual": True,
    "lang_to_id": {"<|en|>": ENGLISH, "<|de|>": GERMAN, "<|hi|>": HINDI},
    "task_to_id": {"transcribe": TRANSCRIBE, "translate": TRANSLATE},
    "no_timestamps_token_id": NO_TIMESTAMPS,
    "return_timestamps": False,
    # All but the letters, so that a transcript is plain text.
    "suppress_tokens": [*range(105), *range(131, 264), TRANSLATE, TRANSCRIBE],
    "begin_suppress_tokens": [*range(264, 330), EOS],
}
TOY_WHISPER = {"source": "local", "checkpoint": "whisper", "chip": "x-elite"}


def speak(text, voice="en-us", speed=150):
    """Samples at 16 kHz."""
    command = ["espeak-ng", "--stdout", "-v", voice, "-s", str(speed), text]
    return decode_sound(io.BytesIO(subprocess.check_output(command)), text)


def make_chirp(seconds, rate=16000, pitch=200):
    """A rising tone that swells and fades, and needs no program."""
    time = np.arange(int(seconds * rate)) / rate
    tone = np.sin(2 * np.pi * pitch * time * (1 + time / seconds))
    return (0.4 * tone * np.sin(5 * time) ** 2).astype(np.float32)


def write_sound(path, samples, codec="pcm_s16le", rate=16000, bit_rate=None, start=0):
    """`samples` are mono, or [samples, 2]. `start` is their timestamp, in seconds."""
    layout = "mono" if samples.ndim == 1 else "stereo"
    with av.open(str(path), "w", options={"fflags": "+bitexact"}) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        if bit_rate:
            stream.bit_rate = bit_rate
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), format="flt", layout=layout)
        frame.sample_rate = rate
        if start:
            frame.pts, frame.time_base = start * rate, Fraction(1, rate)
        container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def _list_shapes(config):
    width = config["d_model"]
    shapes = {
        "model.encoder.conv1": (width, config["num_mel_bins"], 3),
        "model.encoder.conv2": (width, width, 3),
    }
    for side, blocks in (("encoder", ["self_attn"]), ("decoder", ["self_attn", "encoder_attn"])):
        shapes[f"model.{side}.layer_norm"] = (width,)
        inner = config[f"{side}_ffn_dim"]
        for layer in (f"model.{side}.layers.{i}" for i in range(config[f"{side}_layers"])):
            shapes |= {f"{layer}.fc1": (inner, width), f"{layer}.fc2": (width, inner)}
            shapes[f"{layer}.final_layer_norm"] = (width,)
            for block in blocks:
                shapes[f"{layer}.{block}_layer_norm"] = (width,)
                shapes |= {
                    f"{layer}.{block}.{n}_proj": (width, width) for n in ("q", "k", "v", "out")
                }
    tensors = {f"{module}.weight": shape for module, shape in shapes.items()}
    tensors |= {f"{m}.bias": shape[:1] for m, shape in shapes.items() if not m.endswith("k_proj")}
    return tensors | {
        "model.encoder.embed_positions.weight": (1500, width),
        "model.decoder.embed_positions.weight": (config["max_target_positions"], width),
        "model.decoder.embed_tokens.weight": (config["vocab_size"], width),
    }


def draw_tensor(name, shape):
    """Seeded values for a plain transformer, at a scale that keeps its activations near one."""
    noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
    if name.endswith(".bias"):
        return 0.2 * noise
    if len(shape) == 1:
        return 1 + 0.2 * noise
    if "embed_positions" in name or "embed_tokens" in name or "position_embedding" in name:
        return 0.3 * noise
    return noise * np.float32(1.2 * np.prod(shape[1:]) ** -0.5)


def write_whisper(folder, generation=GENERATION, **overrides):
    """Write a whole checkpoint into `folder` and return it."""
    folder, config = Path(folder), CONFIG | overrides
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps(generation))
    write_tokenizer(folder, TEXT_TOKENS)
    (folder / "tokenizer_config.json").unlink()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    tensors = {name: draw_tensor(name, shape) for name, shape in _list_shapes(config).items()}
    # With a tied head, each token would otherwise predict itself.
    tensors["model.decoder.layer_norm.weight"][::2] *= -1
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


SENTENCES = [
    "The old bridge was closed for repairs last winter.",
    "Please send me the report before noon on Tuesday.",
    "A small dog followed us all the way to the station.",
    "How many people are coming to dinner tonight?",
    "She painted the fence green and the door white.",
    "We should leave early to avoid the traffic.",
    "The museum is free on the first Sunday of the month.",
    "He forgot his umbrella in the taxi again.",
    "Turn left at the bakery and keep walking.",
    "My brother is learning to play the piano.",
    "The coffee machine on the third floor is broken.",
    "Can you remind me to call the doctor tomorrow?",
    "They planted twelve apple trees behind the house.",
    "The children were asleep before the film ended.",
    "I would like a table for two near the window.",
    "The river rises quickly after a heavy storm.",
    "Our flight was delayed by almost three hours.",
    "Nobody knew the answer to the last question.",
    "Add a little salt and let the soup cool down.",
    "The new computer is much faster than the old one.",
]
VOICES = ("en-us", "en-us+f3", "en-gb+m2", "en-gb-x-rp")


def write_sentences(folder):
    """Twenty spoken sentences that calibration has not heard, each with its transcript."""
    folder.mkdir()
    for number, text in enumerate(SENTENCES):
        write_sound(folder / f"{number:02}.wav", speak(text, VOICES[number % len(VOICES)], 140))
        (folder / f"{number:02}.txt").write_text(text)
    return folder
