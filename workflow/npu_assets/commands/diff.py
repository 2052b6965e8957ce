"""Explain how two bundles or twins differ.

It lists the causes that the manifests show, and then each file that differs, down to the JSON value
or ONNX constant. The exit status is 0 if they are equal, and otherwise 1.
"""

import argparse
from pathlib import Path

from npu_assets.bundle.archive import open_bundle


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the two bundles or twins."""
    for name in ("a", "b"):
        parser.add_argument(name, type=Path, help="a bundle's folder or archive, or a twin")


def run(args: argparse.Namespace) -> int:
    """Print the differences, and return 1 if there are any."""
    from npu_assets.bundle.compare import is_twin, list_differences

    with open_bundle(args.a) as a, open_bundle(args.b) as b:
        text = "\n".join(list_differences(a, b))
        kind = "twins" if is_twin(a) else "bundles"
    for folder, given in ((a, args.a), (b, args.b)):
        text = text.replace(str(folder), str(given))
    print(text or f"The {kind} are identical.")
    return 1 if text else 0
