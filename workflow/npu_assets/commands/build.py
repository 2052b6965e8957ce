"""Build entries in the working directory.

Options that are not listed here go to Snakemake, such as `-n` for the plan, which uses no network.
Put them after the names. With no name, it lists the entries.

With `--chip`, the name is a Hugging Face id or a checkpoint's folder, and needs no config. That
builds its bundle and its twin, and prints the entry that repeats the build.

On a terminal, each running step shows with its time. Piped, a build prints each kind of step once.
The verdict, or the cause of a failure, comes last. `-p` or `--verbose` prints Snakemake's own log
instead.
"""

import argparse
import os
from pathlib import Path

from npu_assets.base.errors import BuildError
from npu_assets.base.resources import ROOT
from npu_assets.config.entry import is_hub_id
from npu_assets.flow.launch import add_configfile_option, run_snakemake

PASSES_ON = True
_TARGET_FOLDERS = ("assets", "build", "dist", "kits", "reports", "twins")


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.allow_abbrev = False
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="an entry, a target such as twins/NAME, or release"
    )
    parser.add_argument("--chip", help="build the checkpoint NAME for this chip, with no config")
    parser.add_argument("--cores", "-c", help="how many cores to use; by default all")
    parser.add_argument("--profile", help="a Snakemake profile's folder, or slurm")
    add_configfile_option(parser)


def _locate_profile(name: str) -> str:
    shipped = ROOT / "profiles" / name
    return str(shipped) if shipped.is_dir() and not Path(name).exists() else name


def _to_target(name: str) -> str:
    is_model = is_hub_id(name) or Path(name, "config.json").is_file()
    if "/" in name and is_model and name.partition("/")[0] not in _TARGET_FOLDERS:
        raise BuildError(
            f"To build the checkpoint {name}, add --chip. `npu-assets chips` lists them."
        )
    return name if "/" in name or name == "release" else f"assets/{name}"


def _plan_checkpoint(args: argparse.Namespace) -> list[str]:
    """Add an entry for the named checkpoint to the config files, and return its targets."""
    from npu_assets.flow.one_off import write_config

    if len(args.names) != 1:
        raise BuildError("With --chip, name one Hugging Face id or one checkpoint's folder.")
    name, path = write_config(args.names[0], args.chip, args.configfile)
    args.configfile = [*args.configfile, path]
    entry = path.read_text("utf-8")
    print(
        f"To repeat this build or to change it, add to config/config.yaml:\n\n{entry}", flush=True
    )
    return [f"assets/{name}", f"twins/{name}"]


def run(args: argparse.Namespace) -> int:
    """Hand the process over to Snakemake."""
    if not os.access(".", os.W_OK):
        raise BuildError(f"{Path.cwd()} cannot be written. Build in another folder.")
    targets = _plan_checkpoint(args) if args.chip else list(map(_to_target, args.names))
    options = ["--profile", _locate_profile(args.profile)] if args.profile else []
    if args.cores or not args.profile:
        options += ["--cores", args.cores or "all"]
    run_snakemake([*targets, *options, *args.passed_on], args.configfile)
