"""What users stored with an earlier release still opens, through these migrations.

Locks and journals have had one format so far. Other work in build/ is a cache and is made again,
but AI Hub's results take hours, so they are found where earlier releases left them.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.seal import read_seal

Document = dict[str, Any]

FIRST_LAYOUT = re.compile(r"\.?(?P<key>[0-9a-f]{16})(?:[.-].*)?")
"""The first release named each result build/<rule>/<16 hex digits>."""
FORMER_RULES = ("list_binaries", "skip_check")
_BUILD = Path("build")
_FIRST_KEY = "[0-9a-f]" * 16


class EarlierCompile(NamedTuple):
    """This model went to AI Hub before, under a key that no longer names it."""

    prepared: Path
    journal: Path | None
    """Its journal, if that had another name."""
    result: Path | None


def migrate_report(report: Document) -> Document:
    """Bring validation.json up to format 2, which only adds the status `warning`."""
    return report | {"format_version": 2}


def migrate_manifest(manifest: Document) -> Document:
    """Name the runtime of a language model's bundle from when GenAI was the only one."""
    model = manifest.get("model", {})
    if manifest.get("kind") == "llm" and isinstance(model, dict):
        return manifest | {"model": {"runtimes": ["genai"]} | model}
    return manifest


def read_first_receipts() -> Iterator[dict[str, list[int]]]:
    """Yield the signatures of the files that the first release published, which kept no hashes."""
    for rule in ("gate", "publish"):
        for path in (_BUILD / rule).glob(f"{_FIRST_KEY}.json"):
            with suppress(BuildError, KeyError):
                yield files.read_json(path)["files"]


def locate_first_result(rule: str, arguments: Mapping[str, Any]) -> Path:
    """Return where the first release kept what AI Hub made for a rule with these arguments."""
    return _BUILD / rule / files.digest([rule, "1", arguments, None])


def find_earlier_compiles(chip: Document, options: str, journals: Path) -> Iterator[EarlierCompile]:
    """Yield the models that AI Hub compiled for this chip's record with these options.

    Their keys held the code of that time, so only their bytes can tell which one fits.
    """
    records = (chip, chip | {"vtcm_mb": None})  # some chips once had no VTCM size
    folders = (_BUILD / "prepare_onnx", _BUILD / "search_precision")
    for prepared in sorted(path for folder in folders for path in folder.glob("[!.]*")):
        journal_key = files.digest([prepared.name, chip["hub_device"], options])
        journal = journals / f"compile-{journal_key}.json"
        inputs = {"prepared": [prepared.name.rpartition("-")[2]]}
        for record in records:
            if journal.exists():
                arguments = {"prepared": str(prepared), "chip": record, "options": options}
                result = locate_first_result("compile_on_hub", arguments)
                yield EarlierCompile(prepared, journal, result)
            settings: Document = {"chip": record | {"aliases": []}, "options": options}
            key = files.digest(["compile_on_hub", False, settings, inputs])[:10]
            for result in (_BUILD / "compile_on_hub").glob(f"[!.]*-{key}"):
                yield EarlierCompile(prepared, None, result)
        hashes = read_seal(prepared) or {}
        content = {name: sha256 for name, sha256 in hashes.items() if ".onnx" in name}
        journal = journals / f"compile-{files.digest([content, chip['hub_device'], options])}.json"
        if journal.exists():  # its jobs may have finished on AI Hub since
            yield EarlierCompile(prepared, journal, None)
