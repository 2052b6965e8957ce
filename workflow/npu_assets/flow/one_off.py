"""`npu-assets build OWNER/MODEL --chip CHIP` makes up the entry that a config would have."""

import re
from collections.abc import Sequence
from pathlib import Path

import yaml

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.config.chips import find_chip
from npu_assets.config.entry import is_hub_id
from npu_assets.config.fields import host_path
from npu_assets.config.load import load_config
from npu_assets.config.local import base_of
from npu_assets.flow.pins import BUILD

Entry = dict[str, str]

_FOLDER = BUILD / ".configs"
_LONGEST_NAME = 100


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
    path = _FOLDER / f"{name}.yaml"
    with files.staged(path) as draft:
        text = yaml.safe_dump({"models": {name: entry}}, sort_keys=False, allow_unicode=True)
        draft.write_text(text, "utf-8")
    return name, path
