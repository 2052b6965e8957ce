"""Talk to a twin or a bundle."""

import argparse
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from npu_assets.base.isolation import CrashError, isolated


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="such as twins/NAME or assets/NAME")
    parser.add_argument(
        "--prompt", action="append", help="answer this and leave; repeat it for further turns"
    )
    parser.add_argument("--system", help="a system message")
    parser.add_argument("--max-tokens", type=int, default=256, help="the longest reply")


def _typed(fd: int) -> Iterator[str]:
    with open(fd, encoding="utf-8", errors="replace") as lines:
        while True:
            if lines.isatty():
                print("> ", end="", flush=True)
            if not (line := lines.readline()):
                return
            if line.strip():
                yield line.strip()


def _talk(folder: Path, prompts: list[str] | None, system: str | None, max_tokens: int) -> None:
    from npu_assets.genai.chat import Chat
    from npu_assets.genai.generation import Model

    chat = Chat(Model(folder), system)
    for prompt in prompts or _typed(0):
        for piece in chat.reply(prompt, max_tokens):
            print(piece, end="", flush=True)
        print()
        if chat.is_full:
            print(
                f"[stopped: the context of {chat.model.capacity} tokens is full]", file=sys.stderr
            )


def run(args: argparse.Namespace) -> int:
    talk = partial(_talk, args.folder, args.prompt, args.system, args.max_tokens)
    try:
        isolated(talk, f"Running {args.folder}")
    except CrashError as error:
        raise CrashError(f"{error} Check the folder with `npu-assets verify`.") from error
    return 0
