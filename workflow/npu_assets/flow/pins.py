"""Identifying what steps read from outside the workflow, and holding it to the lock file."""

import hashlib
import platform
import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field

from npu_assets.base import files, progress
from npu_assets.base.errors import BuildError
from npu_assets.base.formats import read_versioned
from npu_assets.config.settings import Config
from npu_assets.flow.statcache import StatCache

BUILD, LOGS, LOCK = Path("build"), Path("logs"), Path("npu-assets.lock")
INTERPRETER = f"{platform.machine()} {platform.python_version()} {sys.base_prefix}"


@dataclass(frozen=True)
class Pinned:
    """A file or folder that no rule makes. Its content, not its path or time, goes into keys."""

    path: Path
    sha256: str
    size: int


class Pins(BaseModel):
    revisions: dict[str, str] = Field(default_factory=dict)
    """From `<Hugging Face id>@<revision asked for>` to its commit."""
    inputs: dict[str, str] = Field(default_factory=dict)
    """From a setting's name to the SHA-256 of the file or folder that it points to."""


class Lock(BaseModel):
    """The revision and the input hashes that each entry was last built from."""

    format_version: int = 1
    models: dict[str, Pins] = Field(default_factory=dict)


def read_lock() -> Lock:
    if not LOCK.exists():
        return Lock()
    return read_versioned(LOCK, Lock, "Restore it from version control, or delete it.")


class Pinboard:
    """Unless it is `recording`, it uses no network and writes nothing."""

    def __init__(self, config: Config, *, recording: bool) -> None:
        self.config, self.recording = config, recording
        self.stats = StatCache(BUILD / ".hashes.json")
        self._lock = read_lock()
        self._pins: dict[str, Pins] = defaultdict(Pins)

    def hashed(self, path: Path, members: Iterable[Path] | None = None) -> Pinned:
        """Identify a file by its content, or a folder by that of `members` (by default, all)."""
        if not path.is_dir():
            return Pinned(path, self.stats.get(path, files.sha256), path.stat().st_size)
        each = [
            self.hashed(p) for p in (files.members(path) if members is None else sorted(members))
        ]
        listing = "".join(f"{one.sha256}  {one.path.relative_to(path)}\n" for one in each)
        sha256 = hashlib.sha256(listing.encode(errors="surrogateescape")).hexdigest()
        return Pinned(path, sha256, sum(one.size for one in each))

    def pin(
        self, entry: str, setting: str, path: Path, members: Iterable[Path] | None = None
    ) -> Pinned:
        """Hash the user's file or folder that `setting` names, and note it for the lock file."""
        if not (path.is_file() or path.is_dir()):
            raise BuildError(
                f"{entry}: {setting} names {path}, which does not exist. Relative paths start at"
                f" {Path.cwd()}."
            )
        pinned = self.hashed(path, members)
        self._pins[entry].inputs[setting] = pinned.sha256
        return pinned

    def commit(self, entry: str, repository: str, revision: str | None, file: str) -> str:
        """The commit of a Hugging Face repository with `file`: as given, as locked, or as it is."""
        asked, pins = f"{repository}@{revision or 'main'}", self._pins[entry].revisions
        locked = self._lock.models.get(entry, Pins()).revisions
        if revision and re.fullmatch("[0-9a-f]{40}", revision):
            pins[asked] = revision
        elif asked in locked:
            pins[asked] = locked[asked]
        elif not self.recording:
            return "unresolved"
        elif asked not in pins:
            from npu_assets.fetch import huggingface  # slow to import, and seldom needed

            pins[asked] = huggingface.resolve_commit(repository, revision, file)
        return pins[asked]

    def forget_revisions(self, entry: str) -> None:
        """Have the entry's branches and tags resolved anew."""
        self._lock.models.get(entry, Pins()).revisions.clear()

    def settle(self, entry: str) -> None:
        """Hold `entry` to the lock file, or bring the lock file up to date."""
        pins, old = self._pins[entry], self._lock.models.get(entry, Pins())
        now, before = pins.revisions | pins.inputs, old.revisions | old.inputs
        changed = ", ".join(sorted(k for k in now | before if now.get(k) != before.get(k)))
        if changed and self.config.locked:
            raise BuildError(
                f"{entry}: {changed} does not match {LOCK}, and `locked` is set. Restore the input,"
                f" or accept it with `npu-assets lock {entry}`."
            )
        if changed and self.recording:
            if before:
                progress.say(f"{entry}: {changed} changed; updating {LOCK}")
            self._lock.models[entry] = pins
            ordered = dict(sorted(self._lock.models.items()))
            files.write_json(LOCK, Lock(models=ordered).model_dump())
