"""Two sizes of SmolLM2 at 4 bits, here and in llama.cpp, on WikiText-2, chats and code."""

import json
import tempfile
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from statistics import fmean

import numpy as np

from local_llama_cpp import LlamaCpp
from main_build import configure
from measure import Row, measure, snakemake
from npu_assets.base import files
from npu_assets.llm.divergence import kl_divergence, negative_log_likelihood
from npu_assets.models.reference import compute_float_logits
from npu_assets.models.tensors import Floats
from npu_assets.runtimes.genai.loading import load_model
from npu_assets.text.tokenizer import Tokenizer

_ENTRY = "smollm2_1_7b"
_STARTS, _LENGTH, _CHARACTERS = (0, 4000, 8000), 256, 200_000
_SMALL = {"context_length": 1024, "prompt_window": 64}
PEER_TYPES = {"135M": {4.5: "IQ4_NL"}, "1.7B": {4.5: "Q4_K_S", 4.25: "IQ4_XS"}}
"""For each size and `bits`, llama.cpp's best type of that size. The 135M's rows allow no other."""

Windows = list[list[int]]


def windows_of(twin: Path, wikitext: Path) -> Windows:
    """Return the token sequences of WikiText-2 that are scored."""
    text = (wikitext / "test.txt").read_text(encoding="utf-8")[:_CHARACTERS]
    tokens = Tokenizer(twin).encode(text)
    return [tokens[start : start + _LENGTH] for start in _STARTS]


def _encode_texts(tokenizer: Path, wikitext: Path) -> dict[str, Windows]:
    """The code is Snakemake's, which the lock holds at one release."""
    encoder = Tokenizer(tokenizer)
    chats = json.loads(Path(__file__).with_name("chats.json").read_bytes())
    code = encoder.encode(resources.files("snakemake").joinpath("dag.py").read_text("utf-8"))
    return {
        "WikiText": windows_of(tokenizer, wikitext),
        "chat": [encoder.chat(chat, ask=False)[:_LENGTH] for chat in chats],
        "code": [code[start : start + _LENGTH] for start in _STARTS],
    }


def float_scores(checkpoint: Path, windows: Windows) -> Floats:
    """Return the float model's logits at every position."""
    rows = [range(_LENGTH)] * len(windows)
    return np.concatenate(compute_float_logits(checkpoint, windows, rows, _LENGTH))


def twin_scores(twin: Path, windows: Windows) -> Floats:
    """Return the twin's logits at every position."""
    model = load_model(twin)
    return np.concatenate([model.start().score(window) for window in windows])


def compared(wanted: Floats, got: Floats, windows: Windows) -> str:
    """Describe the KL divergence, top-1 agreement and perplexity of `got` against `wanted`."""

    def loss(logits: Floats) -> float:
        pairs = zip(np.split(logits, len(windows)), windows, strict=True)
        return fmean(
            negative_log_likelihood(rows[:-1], tokens[1:]).mean() for rows, tokens in pairs
        )

    kl, same = kl_divergence(wanted, got).mean(), np.mean(got.argmax(1) == wanted.argmax(1))
    return f"KL {kl:.4f}, top-1 {same:.1%}, perplexity {np.expm1(loss(got) - loss(wanted)):+.1%}"


def bits_reached(folder: Path) -> float:
    """Return the mean bits a weight of the decoder layers that were quantised in `folder`."""
    [summary] = folder.glob("build/quantize/*/layers.json")
    return fmean(layer["bits_per_weight"] for layer in files.read_json(summary)["layers"])


def build_twin(size: str, bits: float, parent: Path) -> Path:
    """Build the twin of one size, and return the folder of the build."""
    is_shipped = (size, bits) == ("1.7B", 4.5)  # then estimates.py can share the build
    folder = parent / (_ENTRY if is_shipped else f"{size}-{bits}")
    folder.mkdir(exist_ok=True)
    other = {"checkpoint": f"HuggingFaceTB/SmolLM2-{size}-Instruct", "bits": bits, **_SMALL}
    configure(folder, {} if is_shipped else {_ENTRY: other})
    measure(snakemake(f"twins/{_ENTRY}", cores=2), folder)
    return folder


def compare_with_llama_cpp(size: str, bits: float, folder: Path, wikitext: Path) -> Iterator[Row]:
    """Yield the distance from the float model of the twin in `folder`, and of llama.cpp's."""
    twin, kind = folder / "twins" / _ENTRY, PEER_TYPES[size][bits]
    [checkpoint] = (path.parent for path in folder.glob("build/fetch/*/**/config.json"))
    peer = LlamaCpp(checkpoint, wikitext, folder.parent / f"llama.cpp-{size}")
    with tempfile.TemporaryDirectory(dir=folder) as restored:
        their_bits = peer.quantize(kind, Path(restored))
        for text, windows in _encode_texts(twin, wikitext).items():
            wanted = float_scores(checkpoint, windows)
            ours = compared(wanted, twin_scores(twin, windows), windows)
            theirs = compared(wanted, float_scores(Path(restored), windows), windows)
            yield (
                f"SmolLM2 {size} with `bits: {bits}`, on {text}",
                f"{ours}, {bits_reached(folder):.2f} bits",
                f"llama.cpp's {kind}: {theirs}, {their_bits:.2f} bits",
            )
