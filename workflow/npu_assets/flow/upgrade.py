"""Finding the costly results of earlier releases, to take them up.

The first layout was build/<rule>/<16 hex digits>.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from npu_assets.base import files
from npu_assets.base.seal import hashes_of, write_seal
from npu_assets.config.chips import Chip, find_chip
from npu_assets.flow.pins import BUILD, INTERPRETER
from npu_assets.flow.runner import locate_result, locate_work
from npu_assets.hub.journal import JOURNALS

if TYPE_CHECKING:
    from npu_assets.flow.keys import Result

FIRST_LAYOUT = re.compile(r"\.?(?P<key>[0-9a-f]{16})(?:[.-].*)?")
FORMER_RULES = ("list_binaries", "skip_check")
# That layout's keys for these rules held a fixed word in place of the code.
_WORDS = {
    "adopt": ["1"],
    "download": ["1"],
    "download_wheels": ["wheels 1"],
    "environment": [INTERPRETER],
    "export": ["1"],
    "fetch": ["1", "file 1"],
}

EarlierCompile = tuple[Path, Path | None, Path]
"""A prepared model, its journal if that had another name, and the place of its result."""


def _place(rule: str, word: str, arguments: dict[str, Any]) -> Path:
    return BUILD / rule / files.digest([rule, word, arguments, None])


def _chip_records(chip: Chip) -> list[dict[str, Any]]:
    """A compile's key holds the chip's record, which for some chips once gave no VTCM size."""
    record = chip.model_dump(mode="json")
    return [record, record | {"vtcm_mb": None}]


def _first_layout_compiles(chip: Chip, options: str) -> Iterator[EarlierCompile]:
    for model in sorted((BUILD / "prepare_onnx").glob("[0-9a-f]" * 16)):
        journal = JOURNALS / f"compile-{files.digest([model.name, chip.hub_device, options])}.json"
        if journal.exists():
            for record in _chip_records(chip):
                given = {"prepared": str(model), "chip": record, "options": options}
                yield model, journal, _place("compile_on_hub", "1", given)


def _finished_compiles(chip: Chip, options: str) -> Iterator[EarlierCompile]:
    for model in sorted((BUILD / "prepare_onnx").glob("[!.]*-*")):
        inputs = {"prepared": [model.name.rpartition("-")[2]]}
        for record in _chip_records(chip):
            settings = {"chip": record, "options": options}
            key = files.digest(["compile_on_hub", False, settings, inputs])[:10]
            for result in (BUILD / "compile_on_hub").glob(f"[!.]*-{key}"):
                yield model, None, result


def earlier_compiles(chip_name: str, options: str) -> list[EarlierCompile]:
    """Return the models that went to AI Hub with this device and these options.

    Their keys held the code of that time, so only their bytes can tell which fits.
    """
    chip = find_chip(chip_name)
    return [*_first_layout_compiles(chip, options), *_finished_compiles(chip, options)]


def earlier_places(result: "Result") -> Iterator[Path]:
    for word in _WORDS.get(result.step, ()):
        given = result.settings.identify(result.plan)
        yield _place(result.step, word, {k: v for k, v in given.items() if k[0] != "+"})
    if result.step == "compile_on_hub" and not Path(result.path).exists():
        for model, _, compiled in result.plan.earlier_compiles:
            yield from (model, compiled)


def take_up(result: "Result") -> None:
    """Move a finished result, or the work towards it, to where the rule has it now."""
    new = locate_result(Path(result.path))
    for old in earlier_places(result) if result.step in _WORDS else ():
        for source, target in ((old, new), (locate_work(old), locate_work(new))):
            if source.exists() and not (target.exists() or new.exists()):
                target.parent.mkdir(parents=True, exist_ok=True)
                if target == new and result.settings.sealed:
                    write_seal(new, hashes_of(old))
                source.rename(target)
