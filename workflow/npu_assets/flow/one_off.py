"""`npu-assets build OWNER/MODEL --chip CHIP` makes up the entry that a config would have."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.bundle.manifest import read_manifest
from npu_assets.config.chips import find_chip
from npu_assets.config.entry import is_hub_id
from npu_assets.config.fields import host_path
from npu_assets.config.load import load_config
from npu_assets.config.local import base_of
from npu_assets.flow.pins import BUILD, Pinboard

Entry = dict[str, str]

_FOLDER = BUILD / ".configs"
_LONGEST_NAME = 100
_FOLDER_HASHES = ("sha256", "adapter_sha256")


def _name_checkpoint(checkpoint: str) -> str:
    last = (
        checkpoint.partition("/")[2] if is_hub_id(checkpoint) else Path(checkpoint).resolve().name
    )
    return re.sub(r"[^A-Za-z0-9_.+-]+", "_", last).lstrip("_.+-")[:_LONGEST_NAME] or "model"


def _locate(checkpoint: str) -> Entry:
    """An adapter on Hugging Face is no checkpoint by itself, but it names one."""
    if not is_hub_id(checkpoint):
        if not Path(checkpoint).exists():
            raise BuildError(
                f"{checkpoint} is neither a folder nor a Hugging Face id such as owner/model. An"
                " entry of the config is built without --chip."
            )
        return {"checkpoint": checkpoint}
    from npu_assets.fetch import huggingface  # slow to import

    if adapter := huggingface.find_bare_adapter(checkpoint):
        return {"checkpoint": base_of(adapter)[0], "adapter": checkpoint}
    return {"checkpoint": checkpoint}


def _hash_folder(name: str, entry: Entry) -> list[str | None]:
    """Return the hashes that a manifest would record for the entry's folder."""
    from npu_assets.flow.plans import make_plan  # slow to import

    config = load_config(overrides={"models": {name: entry}})
    plan = make_plan(config.variants[name], Pinboard(config, recording=False, online=True))
    return [plan.origin.facts.get(key) for key in _FOLDER_HASHES]


def _is_same_source(source: Mapping[str, Any], name: str, entry: Entry, was_named: bool) -> bool:
    """Tell whether a manifest's `source` is the entry's checkpoint.

    A folder is the same if it has only moved, or has been trained further where it was.
    `was_named` says that the last such build under this name was of the same id or path.
    """
    if "adapter_2" in source:  # only a config can list several
        return False
    hashes = [source.get(key) for key in _FOLDER_HASHES]
    if is_hub_id(entry["checkpoint"]):
        keys = ("checkpoint", "adapter")
        is_equal = all(source.get(key, "").lower() == entry.get(key, "").lower() for key in keys)
        return is_equal and not any(hashes)
    return any(hashes) and (was_named or hashes == _hash_folder(name, entry))


def _claim_name(name: str, checkpoint: str, entry: Entry) -> None:
    """Refuse a name under which another checkpoint is published, and note whose it is now.

    The note is needed since a manifest has no folder's path, and a twin has no manifest.
    """
    note, bundle = _FOLDER / f"{name}.json", Path("assets", name)
    place = checkpoint.lower() if is_hub_id(checkpoint) else str(Path(checkpoint).resolve())
    was_named, source = False, None
    with suppress(BuildError):
        was_named = files.read_json(note).get("checkpoint") == place
    with suppress(BuildError):
        source = read_manifest(bundle).source
    published = [str(path) for path in (bundle, Path("twins", name)) if path.exists()]
    if published and not (_is_same_source(source, name, entry, was_named) if source else was_named):
        raise BuildError(
            f"This would replace {' and '.join(published)}, which {checkpoint} is not known to have"
            " made. Move that away, build in another folder, or add an entry with a name of its"
            " own to config/config.yaml."
        )
    files.write_json(note, {"format_version": 1, "checkpoint": place})


def write_config(typed: str, chip: str, configfiles: Sequence[Path]) -> tuple[str, Path]:
    """Write a config file with one entry for a checkpoint, and return the entry's name too."""
    try:
        checkpoint = str(host_path(typed))
    except ValueError as error:
        raise BuildError(str(error)) from error
    name, chip = _name_checkpoint(checkpoint), find_chip(chip).name
    entry = {"source": "local", **_locate(checkpoint), "chip": chip}
    known = load_config(configfiles).models.get(name)
    if known and any(getattr(known, key, None) != entry[key] for key in entry.keys() - {"chip"}):
        raise BuildError(
            f"The config has another model called {name}, whose bundle this would replace. Add an"
            f" entry with a name of its own for {checkpoint}, and build that."
        )
    if not known:  # else the config itself gives the name to this checkpoint
        _claim_name(name, checkpoint, entry)
    path = _FOLDER / f"{name}.yaml"
    with files.staged(path) as draft:
        text = yaml.safe_dump({"models": {name: entry}}, sort_keys=False, allow_unicode=True)
        draft.write_text(text, "utf-8")
    return name, path
