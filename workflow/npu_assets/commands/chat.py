"""Talk to a twin or a bundle.

Without `--prompt`, each line of standard input is a turn. On x86-64 a bundle runs on the emulator,
so it must have been built with `weight_sharing: false`.

A vision-language model sees each `--image` with the `--prompt` that follows it, or else with the
last one.
"""

import argparse
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.isolation import CrashError, isolated
from npu_assets.bundle.task_file import TASK_FILE
from npu_assets.qnn.tensor_names import VISION_SETTINGS
from npu_assets.runtimes.titles import TITLES

if TYPE_CHECKING:
    from npu_assets.runtimes.interface import Chat
    from npu_assets.text.chat_settings import ChatSettings

_RUNTIMES = ("genai", "genie")


def _decode_argument(argument: str) -> str:
    """Bytes that are no UTF-8 become replacement characters, as they do in typed lines."""
    return os.fsencode(argument).decode(errors="replace")


class _AddPicture(argparse.Action):
    """This notes each picture with the number of prompts that came before it."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        namespace.image = [*(namespace.image or ()), (len(namespace.prompt or ()), values)]


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the folder, the prompts and the choice of runtime."""
    parser.add_argument("folder", type=Path, help="such as twins/NAME or assets/NAME")
    parser.add_argument(
        "--prompt",
        action="append",
        type=_decode_argument,
        help="answer this and leave; repeat it for further turns",
    )
    parser.add_argument(
        "--image",
        action=_AddPicture,
        type=Path,
        metavar="FILE",
        help="a picture; repeat it for more",
    )
    parser.add_argument(
        "--runtime",
        type=str.lower,
        choices=_RUNTIMES,
        help="the runtime to use; by default GenAI, if the bundle is for it",
    )
    parser.add_argument("--system", type=_decode_argument, help="a system message")
    parser.add_argument(
        "--tools",
        type=Path,
        metavar="FILE",
        help="a JSON list of tools; the turn after a call is the tool's result",
    )
    parser.add_argument(
        "--schema", type=Path, metavar="FILE", help="a JSON schema that every reply is held to"
    )
    parser.add_argument("--max-tokens", type=int, default=256, help="the longest reply")


def _read_prompts(fd: int) -> Iterator[str]:
    # A terminal's backspace can leave half a character, which should not end the chat.
    with open(fd, encoding="utf-8-sig", errors="replace" if os.isatty(fd) else "strict") as lines:
        while True:
            if lines.isatty():
                print("> ", end="", flush=True)
            try:
                line = lines.readline()
            except UnicodeDecodeError as error:
                raise BuildError("The piped prompts are not UTF-8. Save them as UTF-8.") from error
            if not line:
                return
            if line.strip():
                yield line.strip()


def _start_picture_chat(args: argparse.Namespace, runtime: str, settings: "ChatSettings") -> "Chat":
    from npu_assets.vision.chat import PictureChat
    from npu_assets.vision.prompts import read_picture

    last, by_turn = max(len(args.prompt or ()) - 1, 0), defaultdict(list)
    for turn, path in args.image or ():
        by_turn[min(turn, last)].append(read_picture(path))
    return PictureChat(args.folder, settings, runtime, by_turn)


def _talk(args: argparse.Namespace) -> None:
    from npu_assets.runtimes.table import RUNTIMES
    from npu_assets.text.chat_settings import ChatSettings, read_tools
    from npu_assets.text.constraints import unwrap_schema

    if (args.folder / TASK_FILE).is_file():
        raise BuildError(f"{args.folder} is no language model. Use `npu-assets run` on it.")
    tools = args.tools and read_tools(args.tools)
    schema = args.schema and unwrap_schema(files.read_json(args.schema))
    settings = ChatSettings(args.system, tools, schema)
    present = (name for name in _RUNTIMES if (args.folder / RUNTIMES[name].config).exists())
    name = args.runtime or next(present, "genai")
    runtime = RUNTIMES[name]
    if not (runtime.start_chat and (args.folder / runtime.config).is_file()):
        raise BuildError(
            f"{args.folder} has no {runtime.config}. Name a language model's bundle that is for"
            f" {TITLES[name]}; its README says so. Twins are for GenAI."
        )
    sys.stdout = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # Qualcomm's libraries print their own messages there
    chat: Chat
    if (args.folder / VISION_SETTINGS).is_file():
        chat = _start_picture_chat(args, name, settings)
    elif args.image:
        raise BuildError(f"{args.folder} takes no pictures. Remove --image.")
    else:
        chat = runtime.start_chat(args.folder, settings)
    for prompt in args.prompt or _read_prompts(0):
        for piece in chat.reply(prompt, args.max_tokens):
            print(piece, end="", flush=True)
        print()
        if chat.is_full:
            print(f"[stopped: the context of {chat.capacity} tokens is full]", file=sys.stderr)


def run(args: argparse.Namespace) -> int:
    """Hold the conversation in a child process, so that a runtime's crash becomes a message."""
    if args.max_tokens < 1:
        raise BuildError("--max-tokens must be at least 1.")
    names = ("folder", "runtime", "prompt", "image", "system", "tools", "schema", "max_tokens")
    talk = partial(_talk, argparse.Namespace(**{name: getattr(args, name) for name in names}))
    try:
        isolated(talk, f"Running {args.folder}")
    except CrashError as error:
        raise CrashError(f"{error} Check the folder with `npu-assets verify`.") from error
    return 0
