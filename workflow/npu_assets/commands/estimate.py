"""Estimate the size, memory, build time and speed of language models and of Whisper.

It takes entries whose source is `local`, `hub_export` or `hub_prebuilt`, and downloads only each
model's `config.json`. `--json` prints the fields of the Python API's `Estimate`.

Speed is an estimate for Qualcomm's runtime, from the figures that Qualcomm publishes for six chips.
Those cover about 0.6 to 7.5 billion weights and contexts of 512 to 4096. Another chip or context,
or a size more than 15% outside those, gets no speed.

All those models have 4-bit layers, so an 8-bit model is taken for a 4-bit one of as many bytes. The
time to the first token is for one prompt window of 128 tokens. A smaller window takes at most that
time, but a prompt needs more of them.

An encoder gets rough sizes and costs, from the size of its weights, and no speed. For Whisper, the
speed is what Qualcomm publishes for its own graphs of the same size and precision. A
vision-language model's speed is its decoder's. Its tower's time comes on top, and is given
where Qualcomm publishes one.
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from npu_assets.config.load import load_config
from npu_assets.flow.launch import add_configfile_option

_COLUMNS = {
    "bundle_mb": "Bundle, MB",
    "memory_mb": "Device memory, MB",
    "io_buffers_mb": "I/O buffers, MB",
    "build_minutes": "Build, min",
    "host_memory_mb": "Host memory, MB",
    "disk_mb": "Disk, MB",
}


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the entries to estimate, and the choice of JSON."""
    parser.add_argument("names", nargs="+", metavar="NAME", help="entries of the config")
    parser.add_argument("--json", action="store_true", help="print a list of objects")
    add_configfile_option(parser)


def _format_with_range(row: dict[str, Any], key: str, digits: int) -> str:
    low, high = row[f"{key}_range"]
    return f"{row[key]:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def _make_speed_rows(found: list[dict[str, Any]]) -> Iterator[list[str]]:
    for each in found:
        for row in (row for row in each["speed"] if "context" in row):
            rate = _format_with_range(row, "tokens_per_s", digits=1)
            first = _format_with_range(row, "first_window_ms", digits=0)
            yield [each["name"], str(row["context"]), rate, first]


def run(args: argparse.Namespace) -> int:
    """Print each entry's sizes and build cost, and its speed where published figures cover it."""
    from npu_assets.base.tables import format_table
    from npu_assets.report.estimates import estimate_entries

    found = [asdict(each) for each in estimate_entries(load_config(args.configfile), args.names)]
    if args.json:
        print(json.dumps(found, indent=2))
        return 0
    sizes = ([each["name"], *(f"{each[key]:,.0f}" for key in _COLUMNS)] for each in found)
    print(format_table([["Estimates", *_COLUMNS.values()], *sizes]))
    if rows := list(_make_speed_rows(found)):
        print("\nSpeed is an estimate for Qualcomm's runtime, from its published figures.")
        print("The first token comes after one prompt window, of 128 tokens in those figures.")
        print(format_table([["", "Context", "Tokens/s (range)", "First token, ms (range)"], *rows]))
    for each in found:
        for row in (row for row in each["speed"] if "encoder_ms" in row):
            print(
                f"\nFor a Whisper like {each['name']}, Qualcomm publishes {row['encoder_ms']:.0f}"
                f" ms to encode 30 seconds, and then {row['tokens_per_s']:.0f} tokens/s."
            )
        for row in (row for row in each["speed"] if "tower_ms" in row):
            print(
                f"\nFor a tower like that of {each['name']}, Qualcomm publishes {row['tower_ms']}"
                f" ms for a picture of {row['tower_tokens']} tokens."
            )
    if without := [each["name"] for each in found if not each["speed"]]:
        print(f"\nNo published speed covers the chip, size and context of {', '.join(without)}.")
    return 0
