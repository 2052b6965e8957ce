"""The hashes that a finished result had, kept beside it, so that later damage shows."""

from collections.abc import Callable
from pathlib import Path

from npu_assets.base import files
from npu_assets.base.errors import BuildError

Hashes = dict[str, str]
Hasher = Callable[[Path], str]


def _place(result: Path) -> Path:
    return result.with_name(f".{result.name}.seal")


def hashes_of(path: Path, sha256: Hasher = files.sha256) -> Hashes:
    """By path within a folder. A single file is "."."""
    found = files.members(path) if path.is_dir() else [path]
    return {str(member.relative_to(path)): sha256(member) for member in found}


def write_seal(result: Path, hashes: Hashes) -> None:
    files.write_json(_place(result), {"format_version": 1, "files": hashes})


def read_seal(result: Path) -> Hashes | None:
    try:
        return dict(files.read_json(_place(result))["files"])
    except (BuildError, KeyError, TypeError, ValueError):
        return None


def require_sealed(result: Path, found: Hashes) -> None:
    """`found` is of the bytes that were just read from `result`."""
    if found != read_seal(result):
        raise BuildError(
            f"{result} has changed since it was made, so nothing of it is published. Run the same"
            " command, which makes it again."
        )
