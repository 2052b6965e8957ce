"""The hashes that a finished result had, kept beside it, so that later damage shows."""

from collections.abc import Callable
from pathlib import Path

from npu_assets.base import files
from npu_assets.base.errors import BuildError

Hashes = dict[str, str]
Hasher = Callable[[Path], str]


def _locate_seal(result: Path) -> Path:
    return result.with_name(f".{result.name}.seal")


def hash_files(path: Path, sha256: Hasher = files.sha256) -> Hashes:
    """Return each file's SHA-256, by its path within the folder. A single file is named "."."""
    found = files.members(path) if path.is_dir() else [path]
    return {str(member.relative_to(path)): sha256(member) for member in found}


def write_seal(result: Path, hashes: Hashes) -> None:
    """Record a finished result's hashes in a hidden file beside it."""
    files.write_json(_locate_seal(result), {"format_version": 1, "files": hashes})


def read_seal(result: Path) -> Hashes | None:
    """Return the hashes that were recorded for a result, or `None` if none can be read."""
    try:
        return dict(files.read_json(_locate_seal(result))["files"])
    except (BuildError, KeyError, TypeError, ValueError):
        return None


def require_sealed(result: Path, found: Hashes) -> None:
    """Refuse a result unless `found`, the hashes of the bytes just read, match its seal."""
    if found != read_seal(result):
        raise BuildError(
            f"{result} has changed since it was made, so nothing of it is published. Run the same"
            " command, which makes it again."
        )
