"""The `npu-assets` command.

Each module of `npu_assets.commands` is one subcommand: its docstring is the help, `configure`
declares its arguments and `run` returns its exit status.
"""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence

from npu_assets import __version__, commands
from npu_assets.base.errors import BuildError, explain


def make_parser(chosen: str = "") -> argparse.ArgumentParser:
    """Return the parser, with only the subcommand `chosen` if there is one of that name."""
    parser = argparse.ArgumentParser(
        prog="npu-assets", description="Build and check model bundles for Snapdragon NPUs."
    )
    parser.add_argument("--version", action="version", version=f"npu-assets {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    for name in [chosen] if chosen in names else names:  # import no more than is needed
        command = importlib.import_module(f"{commands.__name__}.{name}")
        description = command.__doc__ or ""
        subparser = subparsers.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.configure(subparser)
        subparser.set_defaults(run=command.run)
        subparser.set_defaults(passed_on=getattr(command, "PASSES_ON", False))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand that `argv` names, and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = make_parser(words[0] if words else "")
    args, unknown = parser.parse_known_args(words)
    if unknown and not args.passed_on:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    args.passed_on = unknown
    try:
        return int(args.run(args))
    except (BuildError, OSError, MemoryError) as error:
        print(f"error: {explain(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
