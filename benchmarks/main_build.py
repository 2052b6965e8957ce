"""The README's build: its cost, its reruns, and whether a second folder gets the same bytes."""

import argparse
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from measure import REPOSITORY, Cost, measure, print_table, snakemake
from npu_assets.base import files
from npu_assets.base.files import sha256

NAME = "smollm2_135m"
TARGET = f"assets/{NAME}"
ARCHIVE = f"dist/{NAME}.tar"


def configure(folder: Path, models: dict[str, Any]) -> None:
    (folder / "config").mkdir(exist_ok=True)
    (folder / "config/config.yaml").write_text(yaml.safe_dump({"models": models}))


def best_of_three(command: list[str | Path], folder: Path) -> Cost:
    return min((measure(command, folder) for _ in range(3)), key=lambda cost: cost.seconds)


def first_build(name: str, folder: Path) -> Cost:
    """A shipped entry on two cores, after its downloads. The folder keeps the cost, for reuse."""
    if not (record := folder / "cost.json").exists():
        files.remove(folder / "build")
        measure(snakemake(f"assets/{name}", "--until", "fetch"), folder)
        files.write_json(record, asdict(measure(snakemake(f"assets/{name}", cores=2), folder)))
    return Cost(**files.read_json(record))


def costs(folder: Path) -> dict[str, Cost]:
    measure(snakemake(TARGET, "--until", "fetch"), folder)
    found = {"Build, with validation": measure(snakemake(TARGET), folder)}
    found["Repeat"] = best_of_three(snakemake(TARGET), folder)

    shipped = yaml.safe_load((REPOSITORY / "config/config.yaml").read_text())["models"]
    for count in (50, 500, 5000):
        others = range(count - len(shipped))
        configure(folder, {f"m{i}": {**shipped[NAME], "context_length": 128 + i} for i in others})
        found[f"Repeat, {count} entries configured"] = best_of_three(snakemake(TARGET), folder)

    configure(folder, {NAME: {"runtime": {"htp_performance_mode": "balanced"}}})
    found["A `runtime` setting changed"] = measure(snakemake(TARGET), folder)
    configure(folder, {})
    return found


def bare_snakemake(folder: Path) -> Cost:
    """A repeat of a workflow with one rule, which is the least that any workflow takes."""
    (folder / "Snakefile").write_text('rule only:\n    output: touch("done")\n')
    return best_of_three([sys.executable, "-m", "snakemake", "--cores=4"], folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--twice", action="store_true", help="build again elsewhere, on one core")
    twice = parser.parse_args().twice
    with tempfile.TemporaryDirectory() as scratch:
        bare, first, second = (Path(tempfile.mkdtemp(dir=scratch)) for _ in range(3))
        found = {"Snakemake alone, with nothing to do": (floor := bare_snakemake(bare))}
        found |= costs(first)
        rows = [
            (
                run,
                f"{c.seconds:.1f} s",
                f"{c.seconds / floor.seconds:.1f}",
                f"{c.largest_mb:.0f} MB",
            )
            for run, c in found.items()
        ]
        print_table(("Run", "Time", "Ratio to the first row", "Largest process"), rows)
        if twice:
            for folder, cores in ((first, 4), (second, 1)):
                measure(snakemake(ARCHIVE, cores=cores), folder)
                print(f"--cores {cores}: {sha256(folder / ARCHIVE)}")
            sys.exit(sha256(first / ARCHIVE) != sha256(second / ARCHIVE))


if __name__ == "__main__":
    main()
