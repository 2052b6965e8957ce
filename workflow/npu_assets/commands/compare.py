"""Show built entries side by side, here and as one page.

It prints size, memory, bits, KL divergence, task score, speed and verdict, and then the questions
that the builds answer differently. The page needs no network, and also plots quality against size.

KL, SQNR and task scores stand side by side only if they were measured on the same text, samples or
tasks. The largest group of builds that share them keeps its figures, and the others show `not
comparable`, with how to mend that. In JSON such a figure is `null`, and `not_compared` has the
reason.

A report of an earlier release is matched by its questions, and by the float model's perplexity on
its text. Board models that share only the emulator's samples, as an `fp16` and a quantised one do,
all show the emulator's SQNR.
"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from npu_assets.base.errors import BuildError
from npu_assets.bundle.ownership import replacing
from npu_assets.config.load import load_config
from npu_assets.config.settings import bare_name
from npu_assets.flow.launch import add_configfile_option

_MOST_SHOWN = 10


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the entries to compare, and where the page goes."""
    parser.add_argument("names", nargs="+", metavar="NAME", help="entries that have been built")
    parser.add_argument("--json", action="store_true", help="print a list of objects")
    page = Path("reports/compare.html")
    parser.add_argument("--page", type=Path, default=page, help="where to write the page")
    add_configfile_option(parser)


def _list_bundles(typed: str, configfiles: list[Path]) -> list[str]:
    """Return the bundles that a name stands for, one for each chip of its entry."""
    name = bare_name(typed)
    if Path("reports", name, "validation.json").is_file():
        return [name]
    return [variant.name for variant in load_config(configfiles).select(name)]


def run(args: argparse.Namespace) -> int:
    """Write the comparison page, then print its table and the task answers that differ."""
    from npu_assets.base.tables import format_table
    from npu_assets.report.comparison import (
        find_differing_answers,
        keep_comparable,
        list_caveats,
        make_table_rows,
        read_build,
        write_comparison,
    )

    if args.page.is_dir() or not args.page.name:
        raise BuildError(f"{args.page} is a folder. Name a file, as {args.page / 'compare.html'}.")
    names = dict.fromkeys(
        name for typed in args.names for name in _list_bundles(typed, args.configfile)
    )
    builds = keep_comparable([read_build(name) for name in names])
    with replacing(args.page) as draft:
        write_comparison(builds, draft)
    if args.json:
        print(json.dumps([asdict(build) for build in builds], indent=2))
        return 0
    print(format_table([["", *names], *make_table_rows(builds)]))
    for caveat in list_caveats(builds):
        print(f"\n{caveat}")
    tasks = find_differing_answers(builds)
    for row, answers in tasks[:_MOST_SHOWN]:
        print(f"\nLine {row['line']}: {row['prompt'][:200]!r} expects {row['expected']!r}")
        marked = (
            [f"  {n}", "right" if ok else "wrong", repr(text[:100])] for n, text, ok in answers
        )
        print(format_table(list(marked), left=3))
    more = f"{len(tasks)} answers differ. " if len(tasks) > _MOST_SHOWN else ""
    print(f"\n{more}See {args.page}.")
    return 0
