"""The publish and gate steps: copies of staged work, swapped into place, and their receipts."""

import filecmp
import os
from collections.abc import Iterable
from pathlib import Path

from npu_assets.base import files, progress
from npu_assets.base.errors import BuildError
from npu_assets.bundle.manifest import MANIFEST, read_manifest
from npu_assets.bundle.results import read_checks


def _signatures(targets: Iterable[Path]) -> dict[str, list[int]]:
    paths = (p for top in targets for p in (files.members(top) if top.is_dir() else [top]))
    return {str(path): files.signature(path) for path in paths}


def _write_receipt(targets: Iterable[Path], receipt: Path) -> None:
    names = {"targets": list(map(str, targets)), "files": _signatures(targets)}
    files.write_json(receipt, {"format_version": 1, **names})


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _copy(source: Path, target: Path) -> None:
    """Flushed before the swap, so that a power cut cannot leave empty files in its place."""
    if source.is_dir():
        target.mkdir()
        for child in source.iterdir():
            if child.name != files.ENGINE_TIMESTAMP:
                _copy(child, target / child.name)
    else:
        files.copy(source, target)
    target.chmod(0o755 if source.is_dir() else 0o644)
    _flush(target)


def _rescue_additions(bundle: Path) -> None:
    """What a user has put into a published bundle must not vanish with it."""
    try:
        ours = {MANIFEST, *read_manifest(bundle).files}
    except BuildError:
        return
    refuge = bundle.with_name(f"{bundle.name}~added")
    for path in files.members(bundle):
        if str(name := path.relative_to(bundle)) not in ours:
            with files.staged(refuge / name) as draft:
                files.copy(path, draft)
            progress.say(f"  {path} is not part of the bundle; it is now {refuge / name}")


def publish(*, source: Path, target: Path, output: Path) -> None:
    _rescue_additions(target)
    with files.staged(target) as draft:
        _copy(source, draft)
    _write_receipt([target], output)


def gate(*, results: list[Path], name: str, reports: list[str], output: Path) -> None:
    """Publish `results` as `reports`, then fail if the first holds a failed check."""
    targets = [Path("reports", name, report) for report in reports]
    with files.locked(Path("build/.reports.lock")):  # two jobs may bring one device's result
        for source, target in zip(results, targets, strict=True):
            if not (target.is_file() and filecmp.cmp(source, target, shallow=False)):
                with files.staged(target) as draft:
                    _copy(source, draft)
    if failed := [check for check in read_checks(results[0]) if check.status == "failed"]:
        causes = "".join(f"\n  {check.level}/{check.name}: {check.detail}" for check in failed)
        raise BuildError(f"Validation failed, so nothing is published. See {targets[0]}.{causes}")
    _write_receipt(targets, output)


def is_stale(receipt: Path) -> bool:
    """Whether the published copy has since been edited, removed or replaced."""
    try:
        recorded = files.read_json(receipt)
        return bool(_signatures(map(Path, recorded["targets"])) != recorded["files"])
    except (BuildError, OSError, KeyError):
        return True
