"""This starts Snakemake on the workflow, wherever that is installed.

Snakemake reads --configfile before any workflow code runs, and ends in a traceback on UTF-16 or
never ends on nested aliases. So those files are handed to the workflow's own reader instead.
"""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from npu_assets.base.resources import ROOT

DIVERTED = "NPU_ASSETS_CONFIGFILES"


def add_configfile_option(parser: argparse.ArgumentParser, *, greedy: bool = False) -> None:
    """Add `--configfile`. If `greedy`, it takes all words that follow, as Snakemake's does."""
    parser.add_argument(
        "--configfile",
        "--configfiles",
        type=Path,
        nargs="+" if greedy else 1,
        action="extend",
        default=[],
        metavar="FILE",
        help="add to the config; repeat it for more, and later files win",
    )


def read_diverted_files() -> list[Path]:
    """Return the config files that `run_snakemake` was given."""
    return [Path(path) for path in json.loads(os.environ.get(DIVERTED, "[]"))]


def make_snakemake_command(
    arguments: Sequence[str], configfiles: Sequence[Path]
) -> tuple[list[str], dict[str, str]]:
    """Return the command and its variables. It names the profile, which a folder could hide."""
    command = [sys.executable, "-P", "-m", "snakemake", "--snakefile", str(ROOT / "Snakefile")]
    command.append(f"--profile={ROOT / 'profiles/default'}")
    diverted = json.dumps([str(path.absolute()) for path in configfiles])
    # Snakemake's log cannot name every folder without UTF-8 mode.
    return [*command, *arguments], {DIVERTED: diverted, "PYTHONUTF8": "1"}


def run_snakemake(arguments: Sequence[str], configfiles: Sequence[Path]) -> NoReturn:
    """Replace this process with Snakemake."""
    command, variables = make_snakemake_command(arguments, configfiles)
    os.execve(sys.executable, command, os.environ | variables)


if __name__ == "__main__":
    _parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    add_configfile_option(_parser, greedy=True)
    _known, _others = _parser.parse_known_args()
    run_snakemake(_others, _known.configfile)
