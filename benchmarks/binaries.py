"""From 2.5 GB of context binaries to a published bundle, against sha256sum and cp."""

import argparse
import os
import shutil
import struct
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml

from measure import REPOSITORY, measure, print_table, snakemake

TOTAL_BYTES = 2_500_000_000
RATIO, ALLOWANCE_SECONDS, MAX_PRIVATE_MB = 1.5, 15, 500
# Llama 3.2 3B's layers, vocabulary, context and window. Only the weights are narrow.
_WRITE_TOY = (
    "from support import toys;"
    " toys.write_toy('toy', 'llama3', num_hidden_layers=28, vocab_size=128256)"
)
_TOY = {
    "source": "local",
    "checkpoint": "toy",
    "context_length": 4096,
    "prompt_window": 128,
    "layers_per_part": 14,
    "validation": {"twin": False, "emulator": False},
}


def configure(folder: Path, entry: dict[str, Any]) -> None:
    """Write a config whose only entry is called `model`."""
    (folder / "config").mkdir(parents=True)
    (folder / "config/config.yaml").write_text(yaml.safe_dump({"models": {"model": entry}}))


def lengthen(binary: Path, size: int) -> None:
    """Add random bytes to the weights. The header gives their start at 24 and their size at 32."""
    with binary.open("r+b") as file:
        (start,) = struct.unpack_from("<Q", file.read(32), 24)
        file.write(struct.pack("<Q", size - start))
        file.seek(0, os.SEEK_END)
        while (missing := size - file.tell()) > 0:
            file.write(os.urandom(min(missing, 1 << 24)))


def write_export(export: Path, scratch: Path, chip: str) -> None:
    """Compile a narrow model, and lengthen its binaries. They can be read, but not run."""
    configure(scratch, {**_TOY, "chip": chip})
    measure([sys.executable, "-c", _WRITE_TOY], scratch, {"PYTHONPATH": str(REPOSITORY / "tests")})
    measure(snakemake("assets/model"), scratch)
    shutil.copytree(scratch / "toy", export, ignore=shutil.ignore_patterns("*.safetensors"))
    binaries = list((scratch / "assets/model").glob("*.bin"))
    for binary in binaries:
        lengthen(Path(shutil.copy(binary, export)), TOTAL_BYTES // len(binaries))


def compare(export: Path, scratch: Path, chip: str) -> bool:
    """Measure the workflow on one export, and tell whether it kept to its limits."""
    binaries = sorted(export.rglob("*.bin"))
    configure(scratch, {"source": "binaries", "path": str(export), "chip": chip})
    (scratch / "copies").mkdir()
    costs = {}
    commands: dict[str, list[str | Path]] = {
        "`sha256sum`": ["sha256sum", *binaries],
        "`cp`": ["cp", *binaries, "copies"],
        "`snakemake --cores 4 assets/model`": snakemake("assets/model"),
    }
    for name, command in commands.items():
        os.sync()  # so that none waits for another's writes
        costs[name] = measure(command, scratch)
    hashing, copying, build = costs.values()
    limit = RATIO * (hashing.seconds + copying.seconds) + ALLOWANCE_SECONDS
    (idle := scratch / "idle").mkdir()
    (idle / "Snakefile").write_text("rule nothing:\n    input: []\n")
    alone = [sys.executable, "-m", "snakemake", "--cores=4"]
    runs = [(measure(alone, idle), measure(snakemake("assets/model"), scratch)) for _ in range(5)]
    start, repeat = (min(each, key=lambda cost: cost.seconds) for each in zip(*runs, strict=True))
    costs["Snakemake alone, best of five"] = start
    costs[f"Repeat, {repeat.seconds / start.seconds:.2f} times that"] = repeat
    rows = [
        (name, f"{cost.seconds:.1f} s", f"{cost.cpu_seconds:.1f} s", f"{cost.private_mb:.0f} MB")
        for name, cost in costs.items()
    ]
    rows.append(("Limit for the build", f"{limit:.1f} s", "", f"{MAX_PRIVATE_MB} MB"))
    size = sum(binary.stat().st_size for binary in binaries)
    heads = f"{size / 1e9:.1f} GB in {len(binaries)} binaries", "Time", "CPU time"
    print_table((*heads, "Largest private memory"), rows)
    is_quick = build.seconds <= limit and repeat.seconds <= RATIO * start.seconds
    return is_quick and build.private_mb <= MAX_PRIVATE_MB


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--export", type=Path, help="a folder of binaries; made first if absent")
    parser.add_argument("--chip", default="x-elite")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        export = (args.export or Path(scratch, "export")).absolute()
        if not export.exists():
            write_export(export, Path(scratch, "toy"), args.chip)
        sys.exit(not compare(export, Path(scratch, "project"), args.chip))


if __name__ == "__main__":
    main()
