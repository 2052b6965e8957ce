"""`source: local` against its peers. docs/benchmarks.md explains each row."""

import argparse
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import npu_assets  # noqa: F401 (turns telemetry off before ONNX Runtime loads)

# isort: split
import local_hybrids
import local_sizes
import local_spill
from local_small import Comparison
from measure import Row, print_table

_SMALL = ("cost", "w8a16", "w4a16")
_SIZES = tuple(local_sizes.PEER_TYPES)


def _rows(names: list[str], folder: Path, wikitext: Path) -> Iterator[Row]:
    if small := [name for name in _SMALL if name in names]:
        comparison = Comparison(folder, wikitext)
        for name in small:
            yield from comparison.cost() if name == "cost" else comparison.quality(name)
    for size in (size for size in _SIZES if size in names):
        for bits in local_sizes.PEER_TYPES[size]:
            built = local_sizes.build_twin(size, bits, folder)
            yield from local_sizes.compare_with_llama_cpp(size, bits, built, wikitext)
    if "spill" in names:
        yield local_spill.measure_spill(folder)
    if "hybrids" in names:
        yield from local_hybrids.measure_layers(folder)


def main() -> None:
    """Run the benchmark."""
    names = [*_SMALL, *_SIZES, "spill", "hybrids"]
    samples = Path(os.environ.get("NPU_ASSETS_SAMPLES", "."))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=names, default=names, help="default: all")
    parser.add_argument(
        "--wikitext",
        type=Path,
        default=samples / "wikitext-2",
        help="a folder with WikiText-2's valid.txt and test.txt",
    )
    parser.add_argument(
        "--keep", type=Path, help="a folder that keeps downloads, Olive and the builds"
    )
    arguments = parser.parse_args()
    missing = [
        name for name in ("valid.txt", "test.txt") if not (arguments.wikitext / name).exists()
    ]
    if missing and {*_SMALL, *_SIZES} & set(arguments.rows):
        parser.error(f"{arguments.wikitext} lacks {missing[0]}. Name its folder with --wikitext.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        rows = _rows(arguments.rows, folder, arguments.wikitext.resolve())
        print_table(("Measure", "npu-assets", "Peer"), rows)


if __name__ == "__main__":
    main()
