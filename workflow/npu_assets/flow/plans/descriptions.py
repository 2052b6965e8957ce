"""The small files of a local entry's checkpoint are read before the entry is planned.

What a commit on Hugging Face says is noted in build/, so a repeated build needs no network.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.config.checkpoint_tasks import MODULES, Description
from npu_assets.config.entry import is_hub_id
from npu_assets.config.local import LocalEntry, base_of
from npu_assets.config.model_files import ADAPTER_CONFIG, find_saved_model
from npu_assets.config.settings import Variant
from npu_assets.flow.pins import BUILD, UNRESOLVED, Pinboard

_NOTES = BUILD / ".descriptions"


def _read_folder(folder: Path, file: str) -> dict[str, Any]:
    """A file that is missing or faulty reads as empty. The entry's planner words that fault."""
    with suppress(BuildError, OSError):
        return {"content": files.read_json(folder / file), "modules": (folder / MODULES).is_file()}
    return {}


def _read_repository(
    entry_name: str, repository: str, revision: str | None, file: str, pins: Pinboard
) -> dict[str, Any]:
    commit = pins.find_commit(entry_name, repository, revision, file)
    note = _NOTES / f"{files.digest([repository, commit, file])}.json"
    with suppress(BuildError, OSError):
        return files.read_json(note)
    from npu_assets.fetch import huggingface  # slow to import, and seldom needed

    asked = revision if commit == UNRESOLVED else commit
    if not pins.is_online:
        cached = huggingface.find_cached(repository, asked, file)
        return _read_folder(cached, file) if cached else {}
    folder = huggingface.download(repository, asked, file).parent
    is_certain = huggingface.download_if_present(repository, folder.name, MODULES)
    found = _read_folder(folder, file)
    if found and is_certain and pins.recording:
        files.write_json(note, found)
    return found


def describe_checkpoint(variant: Variant[LocalEntry], pins: Pinboard) -> Description:
    """Read what the entry's checkpoint and adapter say. Offline, that may be nothing yet."""

    def read(named: str, revision: str | None, file: str) -> dict[str, Any]:
        if is_hub_id(named) and not named.lower().endswith(".gguf"):
            return _read_repository(variant.entry_name, named, revision, file, pins)
        return _read_folder(Path(named), file)

    entry = variant.entry
    checkpoint, revision = find_saved_model(entry.checkpoint), entry.revision
    adapter = entry.first_adapter and find_saved_model(entry.first_adapter)
    if _read_folder(Path(checkpoint), ADAPTER_CONFIG):
        adapter = adapter or checkpoint
        if not Path(checkpoint, "config.json").exists():
            with suppress(BuildError):
                checkpoint, base_revision = base_of(Path(checkpoint))
                revision = revision or base_revision
    model = read(checkpoint, revision, "config.json")
    tuning = read(adapter, entry.adapter_revisions[0], ADAPTER_CONFIG) if adapter else {}
    return Description(
        config=model.get("content", {}),
        has_modules=bool(model.get("modules") or tuning.get("modules")),
        adapter=tuning.get("content", {}),
    )
