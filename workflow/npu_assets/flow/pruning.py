"""Pruning finds the cached work that the config no longer leads to."""

import json
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypedDict

from npu_assets.base.errors import BuildError
from npu_assets.base.migrations import FIRST_LAYOUT, FORMER_RULES
from npu_assets.base.tools import run_tool
from npu_assets.config.settings import Config
from npu_assets.flow import history
from npu_assets.flow.keys import KEYED
from npu_assets.flow.launch import make_snakemake_command
from npu_assets.flow.pins import BUILD, LOGS

_PUBLISHED = ("assets", "dist", "kits", "reports", "twins")


class _Inventory(TypedDict):
    live: list[str]
    """The keys that the config leads to."""
    faults: dict[str, str]
    rules: list[str]
    costly: list[str]
    """The rules whose results took hours or gigabytes from a service that may not have them now."""
    in_parts: list[str]
    """The rules whose result is a folder that several jobs fill."""


def _take_inventory(configfiles: Sequence[Path], built: Collection[str]) -> _Inventory:
    """Only the rules know what an entry needs, so the workflow is asked."""
    words = ["inventory", "--cores=1", "--force-use-threads", "--quiet=all"]
    command, variables = make_snakemake_command(words, configfiles)
    done = run_tool(command, "Install npu-assets again.", env=os.environ | variables, on_line=str)
    answers = [line for line in done.output.splitlines() if line.startswith('{"live"')]
    if done.status or not answers:
        raise BuildError(f"Nothing was pruned: the workflow {done.ending}.{done.last_words}")
    inventory: _Inventory = json.loads(answers[0])
    for name, fault in inventory["faults"].items():
        if name in built:
            raise BuildError(
                f"Nothing was pruned, because it is not known what {name} needs. {fault}"
            )
    return inventory


def find_doubts(config: Config, configfiles: Sequence[Path]) -> dict[str, str]:
    """Return the entries whose work would look stale only because some config is not given."""
    given, found = history.list_layers(configfiles, {}), {}
    for name, used in history.list_built().items():
        if name not in config.variants:
            found[name] = f"{name} was built here but is not in the config"
        elif missing := [layer for layer in used if layer not in given]:
            found[name] = f"{name} was built with {', '.join(missing)}"
    return found


def find_stale_paths(configfiles: Sequence[Path], *, exports: bool) -> Iterator[Path]:
    """Yield the results and logs that no entry needs, and what interrupted jobs left behind."""
    inventory = _take_inventory(configfiles, history.list_built())
    live, rules = set(inventory["live"]), {*inventory["rules"], *FORMER_RULES}
    # Other folders are a user's, or another workflow's.
    for path in sorted(p for top in (BUILD, LOGS) for rule in rules for p in top.glob(f"{rule}/*")):
        keyed = KEYED.fullmatch(path.name) or FIRST_LAYOUT.fullmatch(path.name)
        if not keyed or (path.parent.name in inventory["costly"] and not exports):
            continue
        if keyed["key"] not in live or path.name.endswith(".partial"):
            yield path
        elif path.parent.name in inventory["in_parts"]:
            yield from path.glob(".*.partial")
    for folder in _PUBLISHED:
        yield from Path(folder).glob(".*.partial")


def count_freed_bytes(paths: Iterable[Path]) -> int:
    """Count what removing `paths` frees. A file that is also linked from elsewhere stays."""
    links: dict[int, int] = {}
    freed = 0
    for path in paths:
        for member in path.rglob("*") if path.is_dir() else [path]:
            status = member.lstat()
            links[status.st_ino] = links.get(status.st_ino, 0) + 1
            if links[status.st_ino] == status.st_nlink:
                freed += status.st_size
    return freed
