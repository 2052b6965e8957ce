"""Which entries have been built in this folder, and with what besides its own config."""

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


def layers(configfiles: Sequence[Path], overrides: Mapping[str, object]) -> list[str]:
    added = [os.path.relpath(path) for path in configfiles]
    return [*added, *([OVERRIDES] if set(overrides) - {"locked"} else [])]


def _read(name: str) -> list[str] | None:
    with suppress(BuildError, KeyError, TypeError):
        return list(files.read_json(_NOTES / f"{name}.json")["layers"])
    return None


def add(name: str, used: Sequence[str]) -> None:
    """A file that is gone cannot be given again, so it counts as overrides do."""
    before = (layer for layer in _read(name) or () if layer != _FORGOTTEN)
    note(name, sorted({*(layer if Path(layer).exists() else OVERRIDES for layer in before), *used}))


def note(name: str, used: Sequence[str]) -> None:
    if _read(name) != list(used):
        files.write_json(_NOTES / f"{name}.json", {"format_version": 1, "layers": used})


def forget(name: str) -> None:
    note(name, [_FORGOTTEN])


def built() -> dict[str, list[str]]:
    """Each with the layers of its builds. Published files tell of builds that left no note."""
    marks = ("reports/*/validation.json", "assets/*/manifest.json", "twins/*/genai_config.json")
    names = {path.parent.name for mark in marks for path in Path().glob(mark)}
    names |= {path.parent.name.rpartition("-")[0] for path in Path().glob("kits/*/run_kit.py")}
    names |= {path.stem for path in _NOTES.glob("*.json")}
    found = {name: _read(name) or [] for name in sorted(names) if re.fullmatch(NAME_PATTERN, name)}
    return {name: used for name, used in found.items() if used != [_FORGOTTEN]}
