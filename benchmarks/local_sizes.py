"""The quality of two sizes of SmolLM2 at 4.5 bits, on WikiText-2."""

from pathlib import Path
from statistics import fmean

import numpy as np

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


def windows_of(twin: Path, wikitext: Path) -> list[list[int]]:
    """Return the token sequences of WikiText-2 that are scored."""
    text = (wikitext / "test.txt").read_text(encoding="utf-8")[:_CHARACTERS]
    tokens = Tokenizer(twin).encode(text)
    return [tokens[start : start + _LENGTH] for start in _STARTS]


def float_scores(checkpoint: Path, windows: list[list[int]]) -> Floats:
    """Return the float model's logits at every position."""
    rows = [range(_LENGTH)] * len(windows)
    return np.concatenate(compute_float_logits(checkpoint, windows, rows, _LENGTH))


def twin_scores(twin: Path, windows: list[list[int]]) -> Floats:
    """Return the twin's logits at every position."""
    model = load_model(twin)
    return np.concatenate([model.start().score(window) for window in windows])


def compared(wanted: Floats, got: Floats, windows: list[list[int]]) -> str:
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


def measure_quality(size: str, parent: Path, wikitext: Path) -> Row:
    """Build the twin of one size, and return its distance from the float model."""
    folder = parent / (_ENTRY if size == "1.7B" else size)  # estimates.py can share the build
    folder.mkdir(exist_ok=True)
    other = {"checkpoint": f"HuggingFaceTB/SmolLM2-{size}-Instruct", "revision": None, **_SMALL}
    configure(folder, {} if size == "1.7B" else {_ENTRY: other})
    measure(snakemake(f"twins/{_ENTRY}", cores=2), folder)
    twin = folder / "twins" / _ENTRY
    [checkpoint] = (path.parent for path in folder.glob("build/fetch/*/**/config.json"))
    windows = windows_of(twin, wikitext)
    found = compared(float_scores(checkpoint, windows), twin_scores(twin, windows), windows)
    return f"SmolLM2 {size} with `bits: 4.5`", f"{found}, {bits_reached(folder):.2f} bits", ""
