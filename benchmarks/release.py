"""Builds of this checkout beside the same builds of the release."""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml

from local_large import Row
from main_build import TARGET, configure
from measure import REPOSITORY, measure, snakemake

RELEASE = "59deb3b"
_LARGEST = "smollm2_1_7b"


def _commands(folder: Path, target: str, cores: int) -> list[list[str | Path]]:
    """Ours, then that of a clone of the release."""
    clone = folder / RELEASE
    if not clone.exists():
        measure(["git", "clone", "--quiet", REPOSITORY, clone], folder)
        measure(["git", "checkout", "--quiet", RELEASE], clone)
    theirs: list[str | Path] = [clone / "scripts/run", "snakemake", "-s", clone / "Snakefile"]
    return [snakemake(target, cores=cores), [*theirs, f"--cores={cores}", target]]


def first_build(folder: Path) -> Iterator[Row]:
    """One after the other, each after its downloads."""
    seconds = []
    for command in _commands(folder, TARGET, 4):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            measure([*command, "--until", "fetch"], Path(scratch))
            seconds.append(measure(command, Path(scratch)).seconds)
    found = f"{seconds[0]:.0f} s, {seconds[0] / seconds[1]:.2f} of the peer's"
    yield "The README's first build", found, f"Release {RELEASE}, one runtime: {seconds[1]:.0f} s"


def largest_build(folder: Path) -> Iterator[Row]:
    """Both at once: in an hour, a shared host's speed drifts by more than they differ."""
    shipped = yaml.safe_load((REPOSITORY / "config/config.yaml").read_text())["models"][_LARGEST]
    del shipped["bits"]  # the release has no such key, and spends 4.9
    commands = _commands(folder, f"assets/{_LARGEST}", 2)
    with tempfile.TemporaryDirectory(dir=folder) as scratch, ThreadPoolExecutor(2) as pool:
        folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in commands]
        configure(folders[1], {_LARGEST: shipped})
        for command, own in zip(commands, folders, strict=True):
            measure([*command, "--until", "fetch"], own)
        ours, theirs = (cost.cpu_seconds / 60 for cost in pool.map(measure, commands, folders))
    found = f"{ours:.0f} min, {ours / theirs:.2f} of the peer's"
    yield "SmolLM2 1.7B: CPU time to a bundle", found, f"Release {RELEASE}: {theirs:.0f} min"
