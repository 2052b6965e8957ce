"""Check the hashes and the structure of a bundle folder or a release archive.

It runs no model. If a check fails, it names the file and the fault, and the exit status is 1.
"""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the bundle, and the optional key and SDK to check it with."""
    parser.add_argument("bundle", type=Path, help="such as assets/NAME or dist/NAME.tar")
    parser.add_argument(
        "--public-key",
        type=Path,
        metavar="FILE",
        help="a PEM file; the archive must have this key's signature beside it",
    )
    parser.add_argument(
        "--qnn-sdk-root",
        type=Path,
        help="an SDK, for binaries that the built-in reader cannot read",
    )


def run(args: argparse.Namespace) -> int:
    """Print each structure check. A failed one ends the command with an error."""
    from npu_assets.validate.structure_level import verify_bundle  # it loads the runtimes

    verify_bundle(args.bundle, args.qnn_sdk_root, print, args.public_key)
    return 0
