"""The publish and gate steps: copies of staged work, swapped into place, and their receipts."""

import filecmp
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from npu_assets.base import files, progress
from npu_assets.base.errors import BuildError
from npu_assets.base.seal import Hashes, hash_files, require_sealed
from npu_assets.bundle.manifest import MANIFEST
from npu_assets.bundle.ownership import Ownership, replacing, withdraw
from npu_assets.bundle.results import read_checks, read_report
from npu_assets.bundle.signing import is_signature_of, locate_signature

CHECKSUMS = Path("dist/SHA256SUMS")


def _read_signatures(targets: Iterable[Path]) -> dict[str, list[int]]:
    paths = (p for top in targets for p in (files.members(top) if top.is_dir() else [top]))
    return {str(path): files.signature(path) for path in paths}


def _write_receipt(targets: Iterable[Path], receipt: Path) -> None:
    names = {"targets": list(map(str, targets)), "files": _read_signatures(targets)}
    files.write_json(receipt, {"format_version": 1, **names})


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _copy(source: Path, target: Path) -> None:
    """Copy and flush before the swap, so that a power cut cannot leave empty files in place."""
    if source.is_dir():
        target.mkdir()
        for child in source.iterdir():
            if child.name != files.ENGINE_TIMESTAMP:
                _copy(child, target / child.name)
    else:
        files.copy(source, target)
    target.chmod(0o755 if source.is_dir() else 0o644)
    _flush(target)


def _swap_in(source: Path, target: Path) -> None:
    """Replace `target` with a copy of `source`.

    The copy itself is hashed, so what is swapped in is what was made and checked.
    """
    hashes: Hashes = {}
    with replacing(target, hashes) as draft:
        _copy(source, draft)
        hashes |= hash_files(draft)
        require_sealed(source, hashes)
        if target.parent == CHECKSUMS.parent and target != CHECKSUMS:
            _withdraw_stale_checksums(target, hashes["."])
            _withdraw_stale_signature(target, hashes["."])


def _withdraw_stale_checksums(archive: Path, sha256: str) -> None:
    listed = CHECKSUMS.read_bytes().splitlines() if CHECKSUMS.is_file() else []
    ours = (line for line in listed if line.endswith(os.fsencode(f"  {archive.name}")))
    if any(not line.startswith(sha256.encode()) for line in ours):
        withdraw(CHECKSUMS)
        progress.say(f"  {CHECKSUMS} was out of date, and is gone. `release` makes a new one.")


def _withdraw_stale_signature(archive: Path, sha256: str) -> None:
    signature = locate_signature(archive)
    if signature.is_file() and not is_signature_of(signature, sha256):
        withdraw(signature)


def publish(*, source: Path, target: Path, output: Path) -> None:
    """Swap a checked copy of `source` in at `target`, and write its receipt to `output`."""
    _swap_in(source, target)
    _write_receipt([target], output)


def gate(*, results: list[Path], name: str, reports: list[str], output: Path) -> None:
    """Publish `results` as `reports`, then fail if the first holds a failed check."""
    targets = [Path("reports", name, report) for report in reports]
    with files.locked(Path("build/.reports.lock")):  # two jobs may bring one device's result
        with suppress(BuildError):  # a manifest cannot vouch for itself, but its report can
            if checked := read_report(Path("reports", name, "validation.json")).manifest_sha256:
                Ownership(Path("assets", name)).claim({MANIFEST: checked})
        for source, target in zip(results, targets, strict=True):
            if target.is_file() and filecmp.cmp(source, target, shallow=False):
                require_sealed(source, hash_files(target))
                Ownership(target).claim(hash_files(target), only=True)
            else:
                _swap_in(source, target)
    if failed := [check for check in read_checks(results[0]) if check.status == "failed"]:
        causes = "".join(f"\n  {check.level}/{check.name}: {check.detail}" for check in failed)
        raise BuildError(f"Validation failed, so nothing is published. See {targets[0]}.{causes}")
    _write_receipt(targets, output)


def is_stale(receipt: Path) -> bool:
    """Tell whether the published copy has since been edited, removed or replaced."""
    try:
        recorded = files.read_json(receipt)
        return bool(_read_signatures(map(Path, recorded["targets"])) != recorded["files"])
    except (BuildError, OSError, KeyError):
        return True
