"""Run a twin or a bundle on one input, and print its answer.

A twin runs on any CPU. On x86-64 a bundle runs on the emulator, which is slow. Language models have
`npu-assets chat`.
"""

import argparse
import json
import os
import pkgutil
from functools import partial
from pathlib import Path

from npu_assets.base.isolation import CrashError, isolated
from npu_assets.bundle.task_file import Answer, Request, read_task
from npu_assets.encoders.tasks import TASKS as ENCODER_TASKS

# For each task, the function that takes a folder and a `Request`, and returns an `Answer`.
_RUNNERS = {
    **dict.fromkeys(ENCODER_TASKS, "npu_assets.encoders.loading:answer_request"),
    "speech-recognition": "npu_assets.speech.transcriber:answer_request",
}


def _decode_argument(argument: str) -> str:
    return os.fsencode(argument).decode(errors="replace")


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the folder, the input and the choice of JSON."""
    parser.add_argument("folder", type=Path, help="such as twins/NAME or assets/NAME")
    parser.add_argument(
        "--text",
        action="append",
        default=[],
        type=_decode_argument,
        help="a text; give it twice for a pair, such as a reranker's query and passage",
    )
    parser.add_argument("--image", type=Path, metavar="FILE", help="a picture")
    parser.add_argument("--audio", type=Path, metavar="FILE", help="a recording")
    parser.add_argument("--json", action="store_true", help="print one object")


def _answer(runner: str, folder: Path, request: Request) -> Answer:
    os.dup2(2, 1)  # Qualcomm's libraries print their own messages there
    answer: Answer = pkgutil.resolve_name(runner)(folder, request)
    return answer


def run(args: argparse.Namespace) -> int:
    """Run the model in a child process, so that a runtime's crash becomes a message."""
    runner = _RUNNERS[read_task(args.folder, known=_RUNNERS)]
    request = Request(tuple(args.text), args.image, args.audio)
    try:
        answer = isolated(partial(_answer, runner, args.folder, request), f"Running {args.folder}")
    except CrashError as error:
        raise CrashError(f"{error} Check the folder with `npu-assets verify`.") from error
    print(json.dumps(answer.fields) if args.json else answer.text)
    return 0
