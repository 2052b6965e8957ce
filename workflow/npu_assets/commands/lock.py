"""Pin the entries' checkpoint revisions and input hashes in npu-assets.lock, without building."""

import argparse

from npu_assets.base.errors import BuildError
from npu_assets.config.load import load_config
from npu_assets.flow.launch import add_configfile_option
from npu_assets.flow.pins import LOCK, Pinboard, read_lock
from npu_assets.flow.plans import make_plan
from npu_assets.flow.run import lock_folder


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="the entries to pin; by default the locked ones and the release's",
    )
    parser.add_argument(
        "--update", action="store_true", help="move branches and tags to their newest commits"
    )
    add_configfile_option(parser)


def run(args: argparse.Namespace) -> int:
    """Bring the lock file up to date for the named entries."""
    config = load_config(args.configfile, {"locked": False})
    known = [name for name in read_lock().models if name in config.models]
    names = args.names or [*known, *config.release]
    if not names:
        raise BuildError(
            "Name the entries to lock, as in `npu-assets lock NAME`: none is locked yet,"
            " and none is listed under `release:`."
        )
    variants = [variant for name in names for variant in config.select(name)]
    entries = list(dict.fromkeys(variant.entry_name for variant in variants))
    lock_folder()
    pins = Pinboard(config, recording=True)
    if args.update:
        for name in entries:
            pins.forget_revisions(name)
    for variant in variants:
        make_plan(variant, pins).reconcile_lock()
    pins.stats.save()
    print(f"{LOCK} pins {', '.join(entries)}.")
    return 0
