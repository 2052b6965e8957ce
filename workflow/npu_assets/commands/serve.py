"""Serve twins and bundles through OpenAI's API, under /v1.

Each model is named after its folder. A twin runs on any CPU, and a bundle on the NPU. With
NPU_ASSETS_API_KEY set, every request needs that key. Any address but loopback needs one.
"""

import argparse
from functools import partial
from pathlib import Path

from npu_assets.base.errors import BuildError
from npu_assets.base.isolation import CrashError, isolated


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the folders, the address and the queue."""
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER", help="twins or bundles")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on")
    parser.add_argument("--port", type=int, default=8000, help="with 0, any free one")
    parser.add_argument(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="a further name that clients may know the server by",
    )
    parser.add_argument(
        "--queue", type=int, default=32, help="the most requests that run or wait at once"
    )


def _serve(folders: list[Path], host: str, port: int, names: list[str], queue: int) -> None:
    from npu_assets.serve.server import serve  # it loads the web framework

    serve(folders, host=host, port=port, names=names, queue=queue)


def run(args: argparse.Namespace) -> int:
    """Serve from a child process, so that a runtime's crash becomes a message."""
    if args.queue < 1:
        raise BuildError("--queue must be at least 1.")
    if not 0 <= args.port < 1 << 16:
        raise BuildError("--port must be between 0 and 65535.")
    serve = partial(_serve, args.folders, args.host, args.port, args.allow_host, args.queue)
    try:
        isolated(serve, "The server")
    except CrashError as error:
        raise CrashError(f"{error} Check the folders with `npu-assets verify`.") from error
    return 0
