"""SmolLM2-135M-Instruct, here and in Olive: quality on WikiText-2, and the cost of a build."""

import statistics
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import yaml

import local_olive
from local_large import Row
from main_build import NAME, configure
from measure import REPOSITORY, Cost, measure, snakemake
from npu_assets.base import files
from npu_assets.fetch.huggingface import fetch
from npu_assets.genai.generation import Model
from npu_assets.genai.tokenizer import Tokenizer
from npu_assets.llm.divergence import kl_divergence
from npu_assets.llm.model.reference import float_logits
from npu_assets.llm.model.tensors import Floats

_STARTS, _LENGTH, _CHARACTERS = (0, 4000, 8000), 256, 200_000


class Comparison:
    """Every build starts in an empty folder under `folder`, and serves all rows that need it."""

    def __init__(self, folder: Path, wikitext: Path) -> None:
        self._folder, self._valid = folder, wikitext / "valid.txt"
        self._entry = yaml.safe_load((REPOSITORY / "config/config.yaml").read_text())["models"][
            NAME
        ]
        self._checkpoint = folder / "smollm2"
        if not self._checkpoint.exists():
            with files.staged(self._checkpoint) as draft:
                repository, commit = self._entry["checkpoint"], self._entry["revision"]
                fetch(repository=repository, commit=commit, weights=True, output=draft)
        self._test = (wikitext / "test.txt").read_text(encoding="utf-8")[:_CHARACTERS]
        self._ours, self._olive = cache(self._build), cache(self._build_in_olive)

    def _empty(self, name: str) -> Path:
        files.remove(self._folder / name)
        (self._folder / name).mkdir()
        return self._folder / name

    def _build(self, precision: str, own_text: bool) -> tuple[Path, Cost]:
        """Only the build that is timed compiles; the others stop at the twin."""
        folder = self._empty(f"{precision}-{'own' if own_text else 'wikitext'}")
        entry: dict[str, Any] = {key: self._entry[key] for key in self._entry if key != "revision"}
        entry |= {"checkpoint": str(self._checkpoint), "precision": precision}
        entry |= {"validation": {"emulator": False}}
        configure(folder, {"m": entry if own_text else {**entry, "calibration": str(self._valid)}})
        timed = precision == "w8a16" and not own_text
        goal = ("assets/m", "--until", "assemble") if timed else ("twins/m",)
        return folder, measure(snakemake(*goal, cores=2), folder)

    def _build_in_olive(self, precision: str) -> tuple[Path, Cost]:
        folder, programs = self._empty(f"{precision}-olive"), local_olive.install(self._folder)
        return folder, local_olive.build(programs, self._checkpoint, self._valid, precision, folder)

    def cost(self) -> Iterator[Row]:
        ours, peer = self._ours("w8a16", False)[1], self._olive("w8a16")[1]
        for name, field, unit in (
            ("time up to assembly", "seconds", "s"),
            ("CPU time", "cpu_seconds", "s"),
            ("largest process", "largest_mb", "MB"),
        ):
            a, b = getattr(ours, field), getattr(peer, field)
            found = f"{a:.0f} {unit}, {a / b:.2f} of Olive's"
            yield f"SmolLM2 w8a16 build: {name}", found, f"Olive: {b:.0f} {unit}"

    def quality(self, precision: str) -> Iterator[Row]:
        def twin(own_text: bool) -> Path:
            folder = self._ours(precision, own_text)[0]
            measure(snakemake("twins/m", cores=2), folder)
            return folder / "twins/m"

        def scores(got: Floats) -> str:
            same = np.mean(got.argmax(axis=1) == wanted.argmax(axis=1))
            return f"KL {kl_divergence(wanted, got).mean():.4f}, top-1 {same:.1%}"

        twins = {"WikiText-2": twin(False), "the built-in text": twin(True)}
        tokens = Tokenizer(twins["WikiText-2"]).encode(self._test)
        windows = [tokens[start : start + _LENGTH] for start in _STARTS]
        rows = [range(_LENGTH)] * len(windows)
        wanted = np.concatenate(float_logits(self._checkpoint, windows, rows, _LENGTH))
        peer = f"Olive: {scores(local_olive.logits(self._olive(precision)[0], windows))}"
        for text, folder in twins.items():
            model = Model(folder)
            found = scores(np.concatenate([model.start().score(window) for window in windows]))
            [summary] = folder.parent.parent.glob("build/quantize/*/layers.json")
            bits = statistics.mean(x["bits_per_weight"] for x in files.read_json(summary)["layers"])
            yield f"SmolLM2 {precision}, calibrated on {text}", f"{found}, {bits:.2f} bits", peer
            peer = ""
