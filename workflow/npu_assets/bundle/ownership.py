"""Replacing published files. What is not provably ours is moved aside, and never removed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import count
from pathlib import Path

from npu_assets.base import files, progress
from npu_assets.base.errors import BuildError
from npu_assets.base.migrations import read_first_receipts
from npu_assets.base.seal import Hashes, hash_files
from npu_assets.bundle.manifest import read_manifest

_LEDGERS = Path("build/.published")


def _locate_ledger(target: Path) -> Path:
    return _LEDGERS / f"{files.digest(str(target))}.json"


class Ownership:
    """This ledger knows which files at `target` the workflow wrote."""

    def __init__(self, target: Path) -> None:
        self._target = target
        self._ledger = _locate_ledger(target)
        self._written: set[tuple[str, str]] = set()
        with suppress(BuildError, KeyError, TypeError, ValueError):
            self._written = {(n, sha256) for n, sha256 in files.read_json(self._ledger)["files"]}
        with suppress(BuildError):
            listed = read_manifest(target).files
            self._written.update((name, record.sha256) for name, record in listed.items())

    @cached_property
    def _first_receipts(self) -> list[dict[str, list[int]]]:
        return list(read_first_receipts())

    def wrote(self, path: Path) -> bool:
        """Tell whether `path` still holds bytes that the workflow put there."""
        if path.is_symlink() or not path.is_file():
            return False
        name = str(path.relative_to(self._target))
        if any(name == known for known, _ in self._written):
            with suppress(PermissionError):
                if (name, files.sha256(path)) in self._written:
                    return True
        return any(known.get(str(path)) == files.signature(path) for known in self._first_receipts)

    def claim(self, hashes: Hashes, *, only: bool = False) -> None:
        """Record these files as the workflow's. With `only`, forget all earlier ones."""
        self._written = {*hashes.items(), *(() if only else self._written)}
        entry = {"format_version": 1, "target": str(self._target), "files": sorted(self._written)}
        files.write_json(self._ledger, entry)

    def _find_foreign(self, path: Path) -> Iterator[Path]:
        if path.is_symlink() or not path.is_dir():
            if os.path.lexists(path) and not self.wrote(path):
                yield path
        elif children := sorted(path.iterdir()):
            for child in children:
                yield from self._find_foreign(child)
        elif path != self._target:
            yield path

    def make_way(self) -> None:
        """Move all else to `<target>~added`, or to `~added2` and so on where a name is taken."""
        names = [path.relative_to(self._target) for path in self._find_foreign(self._target)]
        refuges = (Path(f"{self._target}~added{n if n > 1 else ''}") for n in count(1))
        refuge = next(r for r in refuges if all(_is_free(r, name) for name in names))
        for name in names:
            (refuge / name).parent.mkdir(parents=True, exist_ok=True)
            (self._target / name).rename(refuge / name)
        if len(names) == 1:
            old, new = self._target / names[0], refuge / names[0]
            progress.say(f"  {old} is not as npu-assets wrote it; it is now {new}")
        elif names:
            progress.say(f"  {len(names)} files of yours in {self._target} are now in {refuge}")


def _is_free(refuge: Path, name: Path) -> bool:
    above = (refuge / parent for parent in name.parents)
    is_barred = any(p.is_symlink() or (p.exists() and not p.is_dir()) for p in above)
    return not (is_barred or os.path.lexists(refuge / name))


@contextmanager
def replacing(target: Path, hashes: Hashes | None = None) -> Iterator[Path]:
    """Work like `files.staged`, but first move aside any files of the user's at `target`.

    The block may fill in `hashes`, which spares hashing the draft again.
    """
    with files.locked(_locate_ledger(target).with_suffix(".lock")):
        ownership = Ownership(target)
        with files.staged(target) as draft:
            yield draft
            new = hashes or hash_files(draft)
            ownership.claim(new)  # before the swap, so that a crash leaves either copy ours
            ownership.make_way()
        ownership.claim(new, only=True)


def withdraw(target: Path) -> None:
    """Remove a published file or folder, after moving aside whatever the user added to it."""
    with files.locked(_locate_ledger(target).with_suffix(".lock")):
        Ownership(target).make_way()
        files.remove(target)
