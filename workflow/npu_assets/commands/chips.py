"""Show the chip table.

It gives each chip's SoC number, Hexagon version, VTCM, fp16, weight sharing and system. A chip
answers to its name here (`8-gen-3`), its part number (`SM8650`) or its AI Hub device, whatever the
case and punctuation.
"""

import argparse
import json

from rich.console import Console
from rich.table import Table

from npu_assets.config.chips import all_chips, find_chip

_HEADINGS = ("Chip", "SoC", "Hexagon", "VTCM MB", "fp16", "Sharing", "OS", "AI Hub", "Aliases")


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the optional chip name and the choice of JSON."""
    parser.add_argument("name", nargs="?", help="show one chip, by any of its names")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    """Print one chip or all of them, as a table or as JSON."""
    chips = [find_chip(args.name)] if args.name else all_chips()
    if args.json:
        print(json.dumps([chip.model_dump() for chip in chips], indent=2))
        return 0
    table = Table(*_HEADINGS, box=None, caption="? = no source gives it")
    for chip in chips:
        table.add_row(
            chip.name,
            str(chip.soc_model),
            f"v{chip.hexagon}",
            str(chip.vtcm_mb),
            "yes" if chip.fp16 else "no",
            "yes" if chip.can_share_weights else "no",
            chip.os or "?",
            chip.hub_device or "not hosted",
            ", ".join(chip.aliases),
        )
    Console(width=200).print(table, highlight=False)
    return 0
