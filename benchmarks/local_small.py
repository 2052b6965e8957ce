"""SmolLM2-135M-Instruct, here and in Olive: quality on WikiText-2, and the cost of a build."""

import statistics
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import yaml

import local_olive
from local_sizes import bits_reached, compared, float_scores, twin_scores, windows_of
from main_build import NAME, configure
from measure import REPOSITORY, Cost, Row, measure, snakemake
from npu_assets.base import files
from npu_assets.fetch.huggingface import fetch

_RUNS = 3


class Comparison:
    """Every build starts in an empty folder under `folder`, and serves all rows that need it."""

    def __init__(self, folder: Path, wikitext: Path) -> None:
        self._folder, self._wikitext, self._valid = folder, wikitext, wikitext / "valid.txt"
        self._entry = yaml.safe_load((REPOSITORY / "config/config.yaml").read_text())["models"][
            NAME
        ]
        self._checkpoint = folder / "smollm2"
        if not self._checkpoint.exists():
            with files.staged(self._checkpoint) as draft:
                repository, commit = self._entry["checkpoint"], self._entry["revision"]
                fetch(repository=repository, commit=commit, weights=True, output=draft)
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
        """Yield the rows on build time and memory."""
        runs = [
            (self._build("w8a16", False)[1], self._build_in_olive("w8a16")[1])
            for _ in range(_RUNS - 1)
        ]
        runs.append((self._ours("w8a16", False)[1], self._olive("w8a16")[1]))
        for name, field, unit in (
            ("time up to assembly", "seconds", "s"),
            ("CPU time", "cpu_seconds", "s"),
            ("largest process", "largest_mb", "MB"),
        ):
            a, b = (
                statistics.median(getattr(c, field) for c in side)
                for side in zip(*runs, strict=True)
            )
            found = f"{a:.0f} {unit}, {a / b:.2f} of Olive's"
            yield f"SmolLM2 w8a16 build: {name}", found, f"Olive: {b:.0f} {unit}"

    def quality(self, precision: str) -> Iterator[Row]:
        """Yield the rows on one precision's distance from the float model."""

        def twin(own_text: bool) -> Path:
            folder = self._ours(precision, own_text)[0]
            measure(snakemake("twins/m", cores=2), folder)
            return folder / "twins/m"

        twins = {"WikiText-2": twin(False), "the built-in text": twin(True)}
        windows = windows_of(twins["WikiText-2"], self._wikitext)
        wanted = float_scores(self._checkpoint, windows)
        theirs = local_olive.logits(self._olive(precision)[0], windows)
        peer = f"Olive: {compared(wanted, theirs, windows)}"
        for text, folder in twins.items():
            found = compared(wanted, twin_scores(folder, windows), windows)
            bits = bits_reached(folder.parent.parent)
            yield f"SmolLM2 {precision}, calibrated on {text}", f"{found}, {bits:.2f} bits", peer
            peer = ""
