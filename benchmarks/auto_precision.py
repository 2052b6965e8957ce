"""`precision: auto` beside w8a8 and w8a16, on ResNet-18 and MiniLM."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import hf_hub_download

from main_build import configure
from measure import REPOSITORY, measure, print_table, snakemake
from npu_assets.base import files
from npu_assets.boards.interface import read_prepared
from npu_assets.bundle.headline import choose_board_metrics
from npu_assets.bundle.results import read_report

Entry = dict[str, Any]

_HEADS = ("Model", "Precision", "Against float", "8-bit operators", "Build, s", "Published")


def _resnet(folder: Path) -> Entry:
    if not (folder / "resnet/entry.json").exists():
        files.remove(folder / "resnet")
        (folder / "resnet").mkdir()
        measure([sys.executable, "-m", "support.resnet", folder / "resnet"], REPOSITORY / "tests")
    entry: Entry = files.read_json(folder / "resnet/entry.json")
    return entry


def _minilm() -> Entry:
    entry: Entry = yaml.safe_load((REPOSITORY / "config/config.yaml").read_text())["models"][
        "minilm"
    ]
    path = hf_hub_download(entry.pop("checkpoint"), entry["path"], revision=entry.pop("revision"))
    return entry | {"path": path}


def _share_of_8_bits(folder: Path, precision: str) -> str:
    step = "search_precision" if precision == "auto" else "prepare_onnx"
    [prepared] = folder.glob(f"build/{step}/[!.]*")
    counts = read_prepared(prepared).operators or {precision: 1}
    return f"{counts.get('w8a8', 0) / sum(counts.values()):.0%}"


def _rows(name: str, entry: Entry, folder: Path) -> Iterator[list[str]]:
    seconds = {}
    for precision in ("w8a16", "w8a8", "auto"):
        files.remove(own := folder / f"{name}-{precision}")
        own.mkdir()
        configure(own, {"net": entry | {"precision": precision}})
        report = own / "reports/net/validation.json"
        seconds[precision] = measure(snakemake("assets/net", cores=2), own, enough=report).seconds
        found = choose_board_metrics(read_report(report).checks)
        accuracy = f"{min(found['sqnr_db'].values()):.1f} dB, "
        accuracy += (
            f"top-1 {found['top1']:.0%}" if found["min_top1"] else f"cosine {found['cosine']:.4f}"
        )
        took = f"{seconds[precision]:.0f} ({seconds[precision] / seconds['w8a16']:.1f} times)"
        published = "yes" if (own / "assets/net").exists() else "no"
        yield [name, f"`{precision}`", accuracy, _share_of_8_bits(own, precision), took, published]


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the export and the builds")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (parser.parse_args().keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        entries = {"ResNet-18": _resnet(folder), "MiniLM": _minilm()}
        print_table(_HEADS, (row for pair in entries.items() for row in _rows(*pair, folder)))


if __name__ == "__main__":
    main()
