"""Delete cached work that no entry needs any more.

Published files stay. Pass the same --configfile as to the build.
"""

import argparse

from npu_assets.base import files
from npu_assets.config.load import load_config
from npu_assets.flow.launch import add_configfile_option
from npu_assets.flow.pins import BUILD
from npu_assets.flow.pruning import freed_bytes, require_known, stale_paths
from npu_assets.flow.run import lock_folder


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", "-n", action="store_true", help="only list what would go")
    parser.add_argument(
        "--exports", action="store_true", help="also delete stale AI Hub exports and downloads"
    )
    parser.add_argument(
        "--force", action="store_true", help="also delete the work of entries that the config lacks"
    )
    add_configfile_option(parser)


def run(args: argparse.Namespace) -> int:
    config = load_config(args.configfile)
    if not BUILD.is_dir():
        print("Nothing has been built here.")
        return 0
    lock_folder()
    if not args.force:
        require_known(config)
    stale = list(stale_paths(args.configfile, exports=args.exports))
    freed = freed_bytes(stale)
    for path in stale:
        if args.dry_run:
            print(path)
        else:
            files.discard(path)
    print(f"{'Would free' if args.dry_run else 'Freed'} {freed / 1e6:,.1f} MB.")
    return 0
