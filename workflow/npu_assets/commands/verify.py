"""Check the hashes and the structure of a bundle folder or a release archive."""

import argparse
from pathlib import Path

from npu_assets.api import check_bundle, require_sound


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path)
    parser.add_argument(
        "--qnn-sdk-root", type=Path, help="an SDK to read binaries that are newer than our reader"
    )


def run(args: argparse.Namespace) -> int:
    checks = check_bundle(args.bundle, args.qnn_sdk_root)
    for check in checks:
        print(f"{check.status:8}{check.name}: {check.detail}")
    require_sound(args.bundle, checks)
    return 0
