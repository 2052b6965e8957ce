"""A model comes from the user's folder or from Hugging Face."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from npu_assets.base.errors import BuildError
from npu_assets.config.entry import Entry, is_hub_id
from npu_assets.config.local import LocalEntry
from npu_assets.config.model_files import (
    ADAPTER,
    DESCRIPTIVE,
    GGUF,
    NOTICES,
    SETTINGS,
    WEIGHTS,
    matching,
    require_weights,
)
from npu_assets.config.settings import Variant
from npu_assets.config.validation import Validation
from npu_assets.flow.pinned import Pinned
from npu_assets.flow.pins import Pinboard

_SETTINGS_OF_ALL_TASKS = (
    *Entry.model_fields,
    *(f"validation.{key}" for key in Validation.model_fields),
    *("checkpoint", "revision", "task"),
)


def make_entry_error(variant: Variant[Entry], cause: object) -> BuildError:
    """Return the error for an entry that cannot be built as it stands."""
    return BuildError(f"{variant.entry_name}: {cause}")


def refuse_other_settings(variant: Variant[LocalEntry], kind: str, taken: Collection[str]) -> None:
    """Refuse any setting beyond `taken` and those of every local entry, for a model of `kind`."""
    for setting in variant.entry.list_given_settings():
        if setting not in (*_SETTINGS_OF_ALL_TASKS, *taken):
            cause = f"`{setting}` does not apply to {variant.entry.checkpoint}, which is {kind}."
            raise make_entry_error(variant, f"{cause} Remove it.")


@dataclass(frozen=True)
class Remote:
    """A remote names a Hugging Face repository, and which of its files to fetch.

    `None` marks a choice that does not apply, and keeps it out of the download's key.
    """

    repository: str
    revision: str | None
    weights: bool | None = None
    file: str | None = None
    adapter: bool | None = None
    further_files: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Origin:
    """An origin says where a model's files are, and what the manifest records of that."""

    model: str
    """The name that labels the model's results in build/."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    remote: Remote | None = None
    folder: Pinned | None = None
    """The user's folder, identified by the files that steps compute from."""
    folder_with_notices: Pinned | None = None
    """The same folder, identified by its README and licences too."""


def locate_checkpoint(
    variant: Variant[Entry],
    pins: Pinboard,
    checkpoint: str,
    revision: str | None,
    *,
    weights: bool = False,
    further_files: tuple[str, ...] = (),
) -> Origin:
    """Find a checkpoint, and hash it if it is a folder."""
    if checkpoint.lower().endswith(".gguf"):
        raise make_entry_error(variant, f"{checkpoint} {GGUF}")
    if is_hub_id(checkpoint):
        remote = Remote(checkpoint, revision, weights, further_files=further_files or None)
        return Origin(checkpoint.partition("/")[2], remote=remote)
    folder = Path(checkpoint)
    if not (folder / "config.json").is_file():
        ggufs = matching(folder, ["*.gguf"]) if folder.is_dir() else []
        if ggufs:
            raise make_entry_error(variant, f"{ggufs[0]} {GGUF}")
        raise make_entry_error(
            variant,
            f"the checkpoint '{checkpoint}' is neither a folder that holds config.json nor a"
            " Hugging Face id such as owner/model. Correct `checkpoint`.",
        )
    small_files = (*SETTINGS, *further_files)
    read = set(matching(folder, small_files))
    weight_patterns: tuple[str, ...] = ()
    if weights:
        read.update(require_weights(folder))  # or the lock file would record their absence
        read.update(matching(folder, ADAPTER))
        weight_patterns = WEIGHTS
    everything = read.union(matching(folder, (*NOTICES, *weight_patterns)))
    sha256 = pins.pin(variant.entry_name, "checkpoint", folder, everything).sha256
    described = pins.hash(folder, matching(folder, DESCRIPTIVE), DESCRIPTIVE)
    model = folder.absolute().name
    return Origin(
        model,
        facts={"checkpoint": model, "sha256": sha256},
        folder=pins.hash(folder, read, (*small_files, *weight_patterns)),
        folder_with_notices=replace(described, sha256=sha256),
    )
