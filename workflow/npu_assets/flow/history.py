"""A folder remembers which entries were built in it, and with which added config layers."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.config.fields import NAME_PATTERN
from npu_assets.flow.pins import BUILD

OVERRIDES = "--config"
_NOTES = BUILD / ".entries"
_FORGOTTEN = "forgotten"


def list_layers(configfiles: Sequence[Path], overrides: Mapping[str, object]) -> list[str]:
    """Name what is added to the folder's own config: each file, and `--config` for overrides."""
    added = [os.path.relpath(path) for path in configfiles]
    return [*added, *([OVERRIDES] if set(overrides) - {"locked"} else [])]


def _read(name: str) -> list[str] | None:
    with suppress(BuildError, KeyError, TypeError):
        return list(files.read_json(_NOTES / f"{name}.json")["layers"])
    return None


def add_layers(name: str, used: Sequence[str]) -> None:
    """Record that the entry `name` has now been built with the layers `used` too."""
    before = [layer for layer in _read(name) or () if layer != _FORGOTTEN]
    # A file that is gone cannot be given again, so it counts as overrides do.
    before = [layer if Path(layer).exists() else OVERRIDES for layer in before]
    set_layers(name, sorted({*before, *used}))


def set_layers(name: str, used: Sequence[str]) -> None:
    """Record `used` as the only layers that the entry `name` was built with."""
    if _read(name) != list(used):
        files.write_json(_NOTES / f"{name}.json", {"format_version": 1, "layers": used})


def forget(name: str) -> None:
    """Record that the cached work of the entry `name` has been pruned."""
    set_layers(name, [_FORGOTTEN])


def list_built() -> dict[str, list[str]]:
    """Return each built entry with its layers. Published files reveal builds with no record."""
    marks = ("reports/*/validation.json", "assets/*/manifest.json", "twins/*/genai_config.json")
    names = {path.parent.name for mark in marks for path in Path().glob(mark)}
    names |= {path.parent.name.rpartition("-")[0] for path in Path().glob("kits/*/run_kit.py")}
    names |= {path.stem for path in _NOTES.glob("*.json")}
    found = {name: _read(name) or [] for name in sorted(names) if re.fullmatch(NAME_PATTERN, name)}
    return {name: used for name, used in found.items() if used != [_FORGOTTEN]}
