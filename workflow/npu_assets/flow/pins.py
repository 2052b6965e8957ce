"""What steps read from outside the workflow is identified here, and held to the lock file."""

import hashlib
import platform
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from pydantic import BaseModel, Field

from npu_assets.base import files, progress
from npu_assets.base.errors import BuildError
from npu_assets.base.formats import read_versioned
from npu_assets.config.settings import Config
from npu_assets.flow import published_inputs
from npu_assets.flow.pinned import HASHES, Pinned
from npu_assets.flow.statcache import StatCache

BUILD, LOGS, LOCK = Path("build"), Path("logs"), Path("npu-assets.lock")
UNRESOLVED = "unresolved"
INTERPRETER = f"{platform.machine()} {platform.python_version()} {sys.base_prefix}"


class Pins(BaseModel):
    """Pins are the revisions and the input hashes of one entry."""

    revisions: dict[str, str] = Field(default_factory=dict)
    """From `<Hugging Face id>@<revision asked for>` to its commit."""
    inputs: dict[str, str] = Field(default_factory=dict)
    """From a setting's name to the SHA-256 of the file or folder that it points to."""


class Lock(BaseModel):
    """The lock holds the revisions and the input hashes that each entry was last built from."""

    format_version: int = 1
    models: dict[str, Pins] = Field(default_factory=dict)


def read_lock() -> Lock:
    """Read npu-assets.lock, which is empty until something has been built or locked."""
    if not LOCK.exists():
        return Lock()
    return read_versioned(LOCK, Lock, "Restore it from version control, or delete it.")


def require_path(entry: str, setting: str, path: Path) -> None:
    """Refuse a setting that names neither a file nor a folder."""
    if not (path.is_file() or path.is_dir()):
        raise BuildError(
            f"{entry}: {setting} names {path}, which does not exist. Relative paths start at"
            f" {Path.cwd()}."
        )


class Pinboard:
    """A pinboard holds a run's pins. Unless `recording`, it writes nothing."""

    def __init__(self, config: Config, *, recording: bool, online: bool = False) -> None:
        self.config, self.recording = config, recording
        self.is_online = recording or online
        """Whether planning may fetch a checkpoint's small files."""
        self.stats = StatCache(HASHES)
        self._lock = read_lock()
        self._pins: dict[str, Pins] = defaultdict(Pins)

    def hash(
        self, path: Path, members: Iterable[Path] | None = None, sought: Sequence[str] = ()
    ) -> Pinned:
        """Identify a file by its content, or a folder by that of `members` (by default, all)."""
        if not path.is_dir():
            sha256 = self.stats.get(path, files.sha256)
            return Pinned(path, sha256, path.stat().st_size, {path: sha256})
        read = sorted(files.members(path) if members is None else members)
        hashes = {member: self.stats.get(member, files.sha256) for member in read}
        size = sum(member.stat().st_size for member in hashes)
        listing = "".join(f"{hashes[member]}  {member.relative_to(path)}\n" for member in read)
        sha256 = hashlib.sha256(listing.encode(errors="surrogateescape")).hexdigest()
        return Pinned(path, sha256, size, hashes, sought)

    def _refuse_published(self, entry: str, setting: str, pinned: Pinned) -> None:
        """Another entry's published files will do, and so will the ranges that it publishes."""
        for place, name in published_inputs.find_in_targets(pinned.members, self.config.variants):
            is_own = self.config.variants[name].entry_name == entry and setting != "ranges"
            if is_own or not published_inputs.is_ours(place):
                raise BuildError(
                    f"{entry}: {setting} reads {place}, but building {name} replaces"
                    f" {published_inputs.locate_target(place)}. Keep your files in another folder."
                )

    def pin(
        self,
        entry: str,
        setting: str,
        path: Path,
        members: Iterable[Path] | None = None,
        sought: Sequence[str] = (),
        attachments: Sequence[Path] = (),
    ) -> Pinned:
        """Hash the user's file or folder that `setting` names, and note it for the lock file.

        `attachments` are files that it refers to, which count as a part of it.
        """
        require_path(entry, setting, path)
        pinned = self.hash(path, members, sought)
        if attachments:
            hashes = {each: self.stats.get(each, files.sha256) for each in (path, *attachments)}
            sha256 = hashlib.sha256(" ".join(hashes.values()).encode()).hexdigest()
            pinned = Pinned(path, sha256, pinned.size, hashes)
        self._refuse_published(entry, setting, pinned)
        self._pins[entry].inputs[setting] = pinned.sha256
        return pinned

    def find_commit(self, entry: str, repository: str, revision: str | None, file: str) -> str:
        """Return the commit of a Hugging Face repository: as given, as locked, or as it is now."""
        asked, pins = f"{repository}@{revision or 'main'}", self._pins[entry].revisions
        locked = self._lock.models.get(entry, Pins()).revisions
        if revision and re.fullmatch("[0-9a-f]{40}", revision):
            pins[asked] = revision
        elif asked in locked:
            pins[asked] = locked[asked]
        elif not self.recording:
            return UNRESOLVED
        elif asked not in pins:
            from npu_assets.fetch import huggingface  # slow to import, and seldom needed

            pins[asked] = huggingface.resolve_commit(repository, revision, file)
        return pins[asked]

    def forget_revisions(self, entry: str) -> None:
        """Have the entry's branches and tags resolved anew."""
        self._lock.models.get(entry, Pins()).revisions.clear()

    def explain_drift(self, entry: str, commit: str | None) -> str:
        """Say why the entry, as it is now, may not lead to the work that was done for it."""
        now, locked = self._pins[entry].inputs, self._lock.models.get(entry, Pins()).inputs
        fix = f"Restore it, or run `npu-assets lock {entry}`."
        if changed := [name for name in now.keys() & locked.keys() if now[name] != locked[name]]:
            return f"Its {min(changed)} is not as in {LOCK}. {fix}"
        if commit == UNRESOLVED and "checkpoint" in locked:  # drive/model reads as an id too
            return f"Its checkpoint was a folder, which is not there now. {fix}"
        if commit == UNRESOLVED or (now and entry not in self._lock.models):
            return f"{LOCK} has no record of its inputs. {fix}"
        return ""

    def reconcile(self, entry: str) -> None:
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
