"""The README's build: its cost, its reruns, and whether a second folder gets the same bytes."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

import yaml

from measure import REPOSITORY, Cost, measure, print_table, snakemake
from npu_assets.base import files
from npu_assets.base.files import sha256

NAME = "smollm2_135m"
TARGET = f"assets/{NAME}"
ARCHIVE = f"dist/{NAME}.tar"
_REPEATS = 5


def configure(folder: Path, models: dict[str, Any]) -> None:
    """Write the folder's config."""
    (folder / "config").mkdir(exist_ok=True)
    (folder / "config/config.yaml").write_text(yaml.safe_dump({"models": models}))


def first_build(name: str, folder: Path) -> Cost:
    """A shipped entry on two cores, after its downloads. The folder keeps the cost, for reuse."""
    if not (record := folder / "cost.json").exists():
        files.remove(folder / "build")
        measure(snakemake(f"assets/{name}", "--until", "fetch"), folder)
        files.write_json(record, asdict(measure(snakemake(f"assets/{name}", cores=2), folder)))
    return Cost(**files.read_json(record))


def _rows(folder: Path, bare: Path) -> Iterator[tuple[str, ...]]:
    """`bare` gets a workflow of one rule, whose repeat is the least that any workflow takes."""

    def row(name: str, times: int) -> tuple[str, ...]:
        runs = [(measure(snakemake(TARGET), folder), measure(alone, bare)) for _ in range(times)]
        seconds = median(ours.seconds for ours, _ in runs)
        ratio = median(ours.seconds / least.seconds for ours, least in runs)
        return name, f"{seconds:.1f} s", f"{ratio:.1f}", f"{runs[0][0].largest_mb:.0f} MB"

    (bare / "Snakefile").write_text('rule only:\n    output: touch("done")\n')
    measure(alone := [sys.executable, "-m", "snakemake", "--cores=4"], bare)
    measure(snakemake(TARGET, "--until", "fetch"), folder)
    yield row("Build, with validation", 1)
    yield row("Repeat", _REPEATS)

    shipped = yaml.safe_load((REPOSITORY / "config/config.yaml").read_text())["models"]
    for count in (50, 500, 5000):
        others = range(count - len(shipped))
        configure(folder, {f"m{i}": {**shipped[NAME], "context_length": 128 + i} for i in others})
        yield row(f"Repeat, {count} entries configured", _REPEATS)

    configure(folder, {NAME: {"runtime": {"htp_performance_mode": "balanced"}}})
    yield row("A `runtime` setting changed", 1)
    configure(folder, {})


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--twice", action="store_true", help="build again elsewhere, on one core")
    twice = parser.parse_args().twice
    with tempfile.TemporaryDirectory() as scratch:
        bare, first, second = (Path(tempfile.mkdtemp(dir=scratch)) for _ in range(3))
        heads = "Run", "Time", "Ratio to Snakemake alone", "Largest process"
        print_table(heads, _rows(first, bare))
        if twice:
            for folder, cores in ((first, 4), (second, 1)):
                measure(snakemake(ARCHIVE, cores=cores), folder)
                print(f"--cores {cores}: {sha256(folder / ARCHIVE)}")
            sys.exit(sha256(first / ARCHIVE) != sha256(second / ARCHIVE))


if __name__ == "__main__":
    main()
