"""Build entries in the working directory.

Options that are not listed here go to Snakemake, such as `-n` for the plan, which uses no network.
Put them after the names. With no name, it lists the entries.

On a terminal, each running step shows with its time. Piped, a build prints each kind of step once.
The verdict, or the cause of a failure, comes last. `-p` or `--verbose` prints Snakemake's own log
instead.
"""

import argparse
import os
from pathlib import Path

from npu_assets.base.errors import BuildError
from npu_assets.base.resources import ROOT
from npu_assets.flow.launch import add_configfile_option, run_snakemake

PASSES_ON = True


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.allow_abbrev = False
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="an entry, a target such as twins/NAME, or release"
    )
    parser.add_argument("--cores", "-c", help="how many cores to use; by default all")
    parser.add_argument("--profile", help="a Snakemake profile's folder, or slurm")
    add_configfile_option(parser)


def _locate_profile(name: str) -> str:
    shipped = ROOT / "profiles" / name
    return str(shipped) if shipped.is_dir() and not Path(name).exists() else name


def run(args: argparse.Namespace) -> int:
    """Hand the process over to Snakemake."""
    if not os.access(".", os.W_OK):
        raise BuildError(f"{Path.cwd()} cannot be written. Build in another folder.")
    targets = [
        name if "/" in name or name == "release" else f"assets/{name}" for name in args.names
    ]
    options = ["--profile", _locate_profile(args.profile)] if args.profile else []
    if args.cores or not args.profile:
        options += ["--cores", args.cores or "all"]
    run_snakemake([*targets, *options, *args.passed_on], args.configfile)
