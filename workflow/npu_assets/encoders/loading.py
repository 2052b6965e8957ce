"""This module opens an encoder's twin or bundle on this host, for `run` and for other programs."""

import platform
import sys
from pathlib import Path
from typing import Any

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.ort_messages import format_ort_error
from npu_assets.bundle.task_file import TASK_FILE, Answer, Request
from npu_runner.encoder.answers import describe_answer
from npu_runner.encoder.model import Encoder
from npu_runner.encoder.pictures import open_picture
from npu_runner.sessions import qnn


def _is_emulated() -> bool:
    try:
        qnn.require_device(emulator=True)
    except RuntimeError as error:
        raise BuildError("This host has no NPU, and no emulator. Run the twin.") from error
    return platform.machine() == "x86_64"


def _open_on_npu(path: Path, settings: dict[str, Any]) -> Any:
    import onnxruntime

    options = dict(settings["provider_options"])
    if _is_emulated():
        options = {key: value for key, value in options.items() if key not in qnn.NPU_ONLY_OPTIONS}
    session_options = qnn.make_session_options(options, emulator=True)
    if settings["shares_weights"]:
        session_options.add_session_config_entry("ep.share_ep_contexts", "1")
    return onnxruntime.InferenceSession(path, session_options, enable_fallback=False)


def load_encoder(folder: Path) -> Encoder:
    """Open a twin on the CPU, or a bundle on the NPU, which on x86-64 is the emulator."""
    settings = files.read_json(folder / TASK_FILE)
    if "compiled" not in settings:
        return Encoder(folder)
    if settings["shares_weights"] and _is_emulated():
        print("note: the emulator cannot load shared weights, so the CPU runs.", file=sys.stderr)
        return Encoder(folder)
    return Encoder(folder, lambda path: _open_on_npu(path, settings))


def answer_request(folder: Path, request: Request) -> Answer:
    """Run the encoder in `folder` on a request's texts or picture, and tell of any cut."""
    if request.audio or bool(request.texts) == bool(request.image):
        wanted = "--image" if "picture" in files.read_json(folder / TASK_FILE) else "--text"
        raise BuildError(f"{folder} takes {wanted}, and no other input.")
    try:
        encoder = load_encoder(folder)
        if request.image:
            answer = encoder.answer_picture(open_picture(request.image))
        else:
            answer = encoder.answer_text(request.texts)
    except (BuildError, OSError):
        raise
    except ValueError as error:
        raise BuildError(str(error)) from error
    except Exception as error:  # the runtimes' exceptions share no narrower base
        raise BuildError(
            f"{folder} does not run: {format_ort_error(error)}. Build or copy it again."
        ) from error
    if "dropped_tokens" in answer:
        print(f"note: {encoder.describe_cut(answer)} Raise context_length.", file=sys.stderr)
    return Answer(answer, describe_answer(answer))
