"""Delete cached work that no entry needs any more.

Published files stay, and so do AI Hub's exports and downloads unless you pass `--exports`.

In doubt about an entry that was built here, it deletes nothing and says why. If the entry was built
with a `--configfile`, pass that file. If an input is missing or is not as in the lock file, restore
it or run `npu-assets lock NAME`. `--force` overrides the doubt.
"""

import argparse

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.config.load import load_config
from npu_assets.flow import history
from npu_assets.flow.launch import add_configfile_option
from npu_assets.flow.pinned import RECORDS
from npu_assets.flow.pins import BUILD
from npu_assets.flow.pruning import count_freed_bytes, find_doubts, find_stale_paths
from npu_assets.flow.run import lock_folder


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("--dry-run", "-n", action="store_true", help="only list what would go")
    parser.add_argument(
        "--exports", action="store_true", help="also delete stale AI Hub exports and downloads"
    )
    parser.add_argument(
        "--force", action="store_true", help="also delete work whose config is not given"
    )
    add_configfile_option(parser)


def run(args: argparse.Namespace) -> int:
    """Delete the stale work, or list it."""
    config = load_config(args.configfile)
    if not BUILD.is_dir():
        print("Nothing has been built here.")
        return 0
    lock_folder()
    doubtful = find_doubts(config, args.configfile)
    if doubtful and not args.force:
        raise BuildError(
            f"Nothing was pruned, because {'; '.join(doubtful.values())}. Pass the same"
            " --configfile, or --force to delete that cached work."
        )
    stale = list(find_stale_paths(args.configfile, exports=args.exports))
    freed = count_freed_bytes(stale)
    for path in stale:
        if args.dry_run:
            print(path)
        else:
            files.discard(path)
    if not args.dry_run:
        files.discard(RECORDS)  # each build writes those that it needs
        for name in doubtful:
            if name in config.variants:
                history.set_layers(name, history.list_layers(args.configfile, {}))
            else:
                history.forget(name)
    print(f"{'Would free' if args.dry_run else 'Freed'} {freed / 1e6:,.1f} MB.")
    return 0
