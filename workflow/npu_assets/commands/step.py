"""Run one step of the workflow, as its rule does.

Each further option, such as `--checkpoint PATH`, names an input of the step's function. A build
with `-p` prints each step's command, so a failed one can be run alone.
"""

import argparse
import json
from pathlib import Path

from npu_assets.base.errors import BuildError
from npu_assets.flow.runner import run_job

PASSES_ON = True


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.allow_abbrev = False
    parser.add_argument("function", help="module:function within npu_assets")
    parser.add_argument("settings", type=json.loads, nargs="?", default={}, help="a JSON object")
    parser.add_argument("--output", type=Path, required=True, help="the path of the result")
    parser.add_argument("--log", type=Path, required=True, help="the file for the step's output")


def run(args: argparse.Namespace) -> int:
    """Run the step, and return its exit status."""
    inputs: dict[str, list[str]] = {}
    for word in args.passed_on:
        if word.startswith("--"):
            inputs[word[2:].replace("-", "_")] = []
        elif inputs:
            inputs[next(reversed(inputs))].append(word)
        else:
            raise BuildError(f"{word} follows no option. Give an input as --NAME PATH.")
    return run_job(args.function, args.settings, inputs, args.output, args.log)
