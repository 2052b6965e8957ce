"""The three sizes of SmolLM2 at 4.5 bits: quality beside Q4_0, the twin's speed, and the cost."""

import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import numpy as np

import q4_0
from local_large import Row
from main_build import configure, first_build
from measure import measure, snakemake
from npu_assets.base import files
from npu_assets.llm.divergence import kl_divergence, negative_log_likelihood
from npu_assets.models.reference import float_logits
from npu_assets.models.tensors import Floats
from npu_assets.runtimes.genai import twin as twin_step
from npu_assets.runtimes.genai.generation import Model
from npu_assets.text.tokenizer import Tokenizer

_ENTRY = "smollm2_1_7b"
_STARTS, _LENGTH, _CHARACTERS = (0, 4000, 8000), 256, 200_000
_SMALL = {"context_length": 1024, "prompt_window": 64}
_TIMED_SECONDS = 10


def windows_of(twin: Path, wikitext: Path) -> list[list[int]]:
    """Return the token sequences of WikiText-2 that are scored."""
    text = (wikitext / "test.txt").read_text(encoding="utf-8")[:_CHARACTERS]
    tokens = Tokenizer(twin).encode(text)
    return [tokens[start : start + _LENGTH] for start in _STARTS]


def float_scores(checkpoint: Path, windows: list[list[int]]) -> Floats:
    """Return the float model's logits at every position."""
    rows = [range(_LENGTH)] * len(windows)
    return np.concatenate(float_logits(checkpoint, windows, rows, _LENGTH))


def twin_scores(twin: Path, windows: list[list[int]]) -> Floats:
    """Return the twin's logits at every position."""
    model = Model(twin)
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


def _tokens_a_second(twin: Path) -> float:
    session = Model(twin).start()
    session.append([token := Tokenizer(twin).encode("Paris")[-1]])
    session.force(token)
    session.logits()
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < _TIMED_SECONDS and count < _LENGTH:
        session.force(token)
        session.logits()
        count += 1
    return count / (time.perf_counter() - start)


def _plain_twin(folder: Path, checkpoint: Path, twin: Path) -> Path:
    """A twin of the NPU's graphs as they stand, which dequantise each weight for each token."""
    [graphs], output = folder.glob("build/write_graphs/[!.]*"), folder / "plain"
    files.remove(output)
    with patch.object(twin_step, "rewrite_for_cpu", lambda graph, *_: graph):
        twin_step.write_twin(graphs=graphs, checkpoint=checkpoint, tokenizer=twin, output=output)
    for weights in graphs.glob("*.data"):
        (output / weights.name).write_bytes(weights.read_bytes())
    return output


def rows(size: str, folder: Path, wikitext: Path) -> Iterator[Row]:
    """Only the largest is compiled and published."""
    folder = folder.with_name(_ENTRY) if size == "1.7B" else folder  # as estimates.py names it
    folder.mkdir(exist_ok=True)
    name, twin = f"SmolLM2 {size}", folder / "twins" / _ENTRY
    other = {"checkpoint": f"HuggingFaceTB/SmolLM2-{size}-Instruct", "revision": None, **_SMALL}
    configure(folder, {} if size == "1.7B" else {_ENTRY: other})
    if size == "1.7B":
        cost = first_build(_ENTRY, folder)
        took = f"{cost.cpu_seconds / 60:.0f} CPU min, {cost.total_mb / 1e3:.1f} GB"
        yield f"{name} to a published bundle", took, "Qualcomm's recipes: 1 to 2.5 h on a GPU"
    measure(snakemake(f"twins/{_ENTRY}", cores=2), folder)
    [checkpoint] = (path.parent for path in folder.glob("build/fetch/*/**/config.json"))
    windows = windows_of(twin, wikitext)
    wanted = float_scores(checkpoint, windows)
    ours = compared(wanted, twin_scores(twin, windows), windows)
    peer = compared(wanted, q4_0.logits(checkpoint, windows), windows)
    yield f"{name} with `bits: 4.5`", f"{ours}, {bits_reached(folder):.2f} bits", f"Q4_0: {peer}"
    fast, plain = _tokens_a_second(twin), _tokens_a_second(_plain_twin(folder, checkpoint, twin))
    found = f"{fast:.3g}, {fast / plain:.0f} times the peer's"
    yield f"{name}: the twin's tokens a second", found, f"The graphs as they stand: {plain:.2g}"
