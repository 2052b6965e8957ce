"""A pinned input is one that no rule makes. A step must read it as it was when it was hashed."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.flow.statcache import StatCache

RECORDS, HASHES = Path("build/.pinned"), Path("build/.hashes.json")


def _list_matches(folder: Path, patterns: Sequence[str]) -> list[str]:
    found = {str(path.relative_to(folder)) for each in patterns for path in folder.glob(each)}
    return sorted(name for name in found if "/." not in f"/{name}")


@dataclass(frozen=True, eq=False)
class Pinned:
    """A pinned file or folder goes into keys by its content, and not by its path or time."""

    path: Path
    sha256: str
    size: int
    members: Mapping[Path, str] = field(default_factory=dict)
    """The files that steps read, with their hashes."""
    sought: Sequence[str] = ()
    """Patterns of the names that a step would read as well, if they turned up."""

    def __post_init__(self) -> None:
        _ = self._record

    @cached_property
    def _record(self) -> dict[str, Any]:
        members = {str(path): sha256 for path, sha256 in self.members.items()}
        seen = {"sought": list(self.sought), "found": _list_matches(self.path, self.sought)}
        return {"format_version": 1, "path": str(self.path), "members": members, **seen}

    @cached_property
    def record(self) -> Path:
        """Where `save` puts what a job needs to know."""
        return RECORDS / f"{files.digest(self._record)}.json"

    def save(self) -> None:
        """Write the record that lets a job check the input."""
        if not _reads_as(self.record, self._record):
            files.write_json(self.record, self._record)


def _reads_as(path: Path, value: object) -> bool:
    try:
        return files.read_json(path) == value
    except BuildError:
        return False


def _make_change_error(path: object) -> BuildError:
    return BuildError(
        f"{path} changed while the build was running, so nothing that read it is kept. Run the"
        " same command again."
    )


def _read_signatures(records: Sequence[Mapping[str, Any]]) -> dict[str, list[int]]:
    signatures = {}
    for record in records:
        folder = Path(record["path"])
        if differing := set(record["found"]) ^ set(_list_matches(folder, record["sought"])):
            raise _make_change_error(folder / min(differing))
        for name in record["members"]:
            if not Path(name).is_file():
                raise _make_change_error(name)
            signatures[name] = [*files.signature(Path(name)), Path(name).lstat().st_ctime_ns]
    return signatures


def _stat_parents(records: Sequence[Mapping[str, Any]]) -> dict[Path, os.stat_result]:
    """Their files show nothing when folders, or links to them, are swapped and swapped back."""
    parents = {Path(name).parent for record in records for name in record["members"]}
    found = {}
    for folder in {above for parent in parents for above in (parent, *parent.parents)}:
        with suppress(OSError):
            found[folder] = folder.lstat()
    return found


def _was_moved(folder: Path, before: os.stat_result, now: os.stat_result | None) -> bool:
    """A rename changes the status time alone. A new entry changes both times, and is no fault."""
    if now is None or now.st_ino != before.st_ino:
        return True
    is_refilled = now.st_mtime_ns != before.st_mtime_ns and not folder.is_symlink()
    return now.st_ctime_ns != before.st_ctime_ns and not is_refilled


@contextmanager
def require_unchanged(saved: Sequence[Path], work: Path) -> Iterator[None]:
    """Fail, whatever the block does, unless the inputs are as they were hashed all through it.

    `work` is what lets the step resume. It goes if the inputs were touched since it was begun.
    """
    records = [files.read_json(path) for path in saved]
    parents = _stat_parents(records)
    signatures = _read_signatures(records)
    stats = StatCache(HASHES)
    for name, sha256 in (pair for record in records for pair in record["members"].items()):
        if stats.get(Path(name), files.sha256) != sha256:
            raise _make_change_error(name)
    begun = work.with_name(f".{work.name}.json")
    if records and work.exists() and not _reads_as(begun, signatures):
        for child in work.iterdir():
            files.discard(child)
        files.write_json(begun, signatures)
    try:
        yield
    finally:
        try:
            now, after = _read_signatures(records), _stat_parents(records)
            touched = [name for name in signatures if now[name] != signatures[name]]
            for folder, before in parents.items():
                if _was_moved(folder, before, after.get(folder)):
                    touched.append(str(folder))
            if touched:
                raise _make_change_error(touched[0])
        except BuildError:
            files.discard(work)
            begun.unlink(missing_ok=True)
            raise
    begun.unlink(missing_ok=True)
