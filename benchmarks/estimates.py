"""`npu-assets estimate` against real builds of the three sizes of SmolLM2."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import npu_assets
from main_build import first_build
from measure import print_table
from npu_assets.bundle.headline import get_metrics
from npu_assets.bundle.manifest import read_manifest
from npu_assets.bundle.results import read_report

_ENTRIES = ("smollm2_135m", "smollm2_360m_phone", "smollm2_1_7b")
_HEADS = ("Bundle, MB", "Device memory, MB", "Build, min", "Host memory, MB", "Disk, MB")


def _disk_bytes(folder: Path) -> int:
    """A file with several names counts once."""
    paths = (path for top in ("build", "assets") for path in (folder / top).rglob("*"))
    return sum({(s := path.stat()).st_ino: s.st_size for path in paths if path.is_file()}.values())


def _row(name: str, folder: Path) -> Iterator[str]:
    folder.mkdir(parents=True, exist_ok=True)
    cost = first_build(name, folder)
    [guess] = npu_assets.estimate(name, workdir=folder, cores=2)
    checks = read_report(folder / "reports" / name / "validation.json").checks
    shipped = read_manifest(folder / "assets" / name).files.values()
    yield f"`{name}`"
    for estimated, real in (
        (guess.bundle_mb, sum(record.bytes for record in shipped) / 1e6),
        (guess.memory_mb, get_metrics(checks, "structure", "memory")["total_bytes"] / 1e6),
        (guess.build_minutes, cost.seconds / 60),
        (guess.host_memory_mb, cost.total_mb),
        (guess.disk_mb, _disk_bytes(folder) / 1e6),
    ):
        yield f"{real:,.{int(real < 100)}f} ({estimated / real:.2f})"


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", nargs="+", choices=_ENTRIES, default=_ENTRIES)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the builds and their costs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.keep or Path(scratch)).resolve()
        rows = (list(_row(name, folder / name)) for name in arguments.entries)
        print_table(("Real (estimate over real)", *_HEADS), rows)


if __name__ == "__main__":
    main()
