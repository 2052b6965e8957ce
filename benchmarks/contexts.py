"""What three contexts cost against one, for SmolLM2-135M on X Elite."""

import argparse
import csv
import json
import tempfile
from pathlib import Path

from measure import measure, print_table, snakemake

ENTRY = "smollm2_135m"
CONTEXTS = [4096], [512, 1024, 4096]


def _build(folder: Path, contexts: list[int]) -> list[float]:
    """The bundle's MB; the seconds of quantising and of compiling that it added; peak MB."""
    entry = {"context_length": contexts, "validation": {"twin": False, "emulator": False}}
    (folder / "config").mkdir(exist_ok=True)
    (folder / "config/config.yaml").write_text(json.dumps({"models": {ENTRY: entry}}))
    earlier = set(folder.glob("logs/*/*.tsv"))
    cost = measure(snakemake(f"assets/{ENTRY}", cores=2), folder)

    def seconds(rule: str) -> float:
        new = set(folder.glob(f"logs/{rule}/*.tsv")) - earlier
        rows = (csv.DictReader(path.read_text().splitlines(), delimiter="\t") for path in new)
        return sum(float(next(row)["s"]) for row in rows)

    size = sum(path.stat().st_size for path in (folder / "assets" / ENTRY).iterdir()) / 1e6
    return [size, seconds("quantize"), seconds("compile"), cost.private_mb]


def main() -> None:
    """Run the benchmark."""
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        one, three = (_build(Path(scratch), contexts) for contexts in CONTEXTS)
    three[1] += one[1]  # the second build reuses the first's
    names = ("Bundle, MB", "Quantising, s", "Compiling, s", "Largest process, MB")
    rows = zip(names, one, three, strict=True)
    heads = ("", *(", ".join(map(str, contexts)) for contexts in CONTEXTS), "Ratio")
    print_table(heads, ((n, f"{a:.0f}", f"{b:.0f}", f"{b / a:.2f}") for n, a, b in rows))


if __name__ == "__main__":
    main()
