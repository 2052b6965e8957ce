"""Finding the cached work that the config no longer leads to."""

import json
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from npu_assets.base.errors import BuildError
from npu_assets.base.tools import run_tool
from npu_assets.config.settings import Config
from npu_assets.flow import history
from npu_assets.flow.keys import KEYED
from npu_assets.flow.launch import snakemake_command
from npu_assets.flow.pins import BUILD, LOGS
from npu_assets.flow.upgrade import FIRST_LAYOUT, FORMER_RULES

COSTLY_RULES = ("export", "adopt", "download")
"""Their results took hours or gigabytes from a service, and may not be there to get again."""

_PUBLISHED = ("assets", "dist", "kits", "reports", "twins")


def _live_keys(configfiles: Sequence[Path], built: Collection[str]) -> tuple[set[str], set[str]]:
    """Only the rules know what an entry needs, so the workflow is asked."""
    words = ["inventory", "--cores=1", "--force-use-threads", "--quiet=all"]
    command, variables = snakemake_command(words, configfiles)
    done = run_tool(command, "Install npu-assets again.", env=os.environ | variables, on_line=str)
    answers = [line for line in done.output.splitlines() if line.startswith('{"live"')]
    if done.status or not answers:
        raise BuildError(f"Nothing was pruned: the workflow {done.ending}.{done.last_words}")
    inventory = json.loads(answers[0])
    for name, fault in inventory["faults"].items():
        if name in built:
            raise BuildError(
                f"Nothing was pruned, because it is not known what {name} needs. {fault}"
            )
    return set(inventory["live"]), {*inventory["rules"], *FORMER_RULES}


def doubts(config: Config, configfiles: Sequence[Path]) -> dict[str, str]:
    """The entries whose work would look stale only because some of their config is not given."""
    given, found = history.layers(configfiles, {}), {}
    for name, used in history.built().items():
        if name not in config.variants:
            found[name] = f"{name} was built here but is not in the config"
        elif missing := [layer for layer in used if layer not in given]:
            found[name] = f"{name} was built with {', '.join(missing)}"
    return found


def stale_paths(configfiles: Sequence[Path], *, exports: bool) -> Iterator[Path]:
    """Results and logs under keys that no entry has, and what interrupted jobs left behind."""
    live, rules = _live_keys(configfiles, history.built())
    # Other folders are a user's, or another workflow's.
    for path in sorted(p for top in (BUILD, LOGS) for rule in rules for p in top.glob(f"{rule}/*")):
        keyed = KEYED.fullmatch(path.name) or FIRST_LAYOUT.fullmatch(path.name)
        if not keyed or (path.parent.name in COSTLY_RULES and not exports):
            continue
        if keyed["key"] not in live or path.name.endswith(".partial"):
            yield path
        elif path.parent.name == "compile":
            yield from path.glob(".*.partial")
    for folder in _PUBLISHED:
        yield from Path(folder).glob(".*.partial")


def freed_bytes(paths: Iterable[Path]) -> int:
    """What removing `paths` frees: a file that is also linked from elsewhere stays."""
    links: dict[int, int] = {}
    freed = 0
    for path in paths:
        for member in path.rglob("*") if path.is_dir() else [path]:
            status = member.lstat()
            links[status.st_ino] = links.get(status.st_ino, 0) + 1
            freed += status.st_size if links[status.st_ino] == status.st_nlink else 0
    return freed
