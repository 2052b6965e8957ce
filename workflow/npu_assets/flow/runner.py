"""A step runs in a process of its own, with a log, and writes to a scratch place."""

import gc
import importlib
import inspect
import os
import shutil
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, get_origin, get_type_hints

from npu_assets.base import files, progress
from npu_assets.base.errors import DISK_FULL, BuildError, explain
from npu_assets.base.isolation import CrashError, die_with_parent, forked
from npu_assets.base.seal import hash_files, write_seal
from npu_assets.flow.pinned import require_unchanged

RECEIPT = "receipt.json"
INTERRUPTED = "The build was interrupted. Run the same command to resume it."
_NO_ROOM_BYTES = 1 << 20
# Most jobs are mostly imports. Spare them a search for plug-ins, and BLAS threads that spin.
_QUICK_START = {"PYDANTIC_DISABLE_PLUGINS": "1", "OPENBLAS_THREAD_TIMEOUT": "4"}


def locate_result(output: Path) -> Path:
    """Return an output's result. A receipt.json stands for the folder beside it."""
    return output.with_name("kept") if output.name == RECEIPT else output


def locate_work(result: Path) -> Path:
    """Return the folder that lets a step resume. It outlives a failure, and goes on success."""
    return result.with_name(f"{result.name}.work")


def is_full(folder: Path) -> bool:
    """Tell whether the disk that holds `folder` has run out of room."""
    return shutil.disk_usage(folder).free < _NO_ROOM_BYTES


def _call(step: Callable[[], None], folder: Path) -> None:
    try:
        step()
    except Exception as error:  # libraries word a full disk in many ways, or not at all
        if is_full(folder):
            raise BuildError(DISK_FULL) from error
        raise


def call_step(
    function: str,
    settings: Mapping[str, Any],
    output: Path,
    inputs: Mapping[str, Sequence[str]] | None = None,
) -> None:
    """Call "module:function" with its arguments converted to the types that it declares.

    An input with no file leaves its argument to `settings`. `threads` and `work` go to functions
    that take them. `pinned` and `sealed` are for the runner.
    """
    from pydantic import TypeAdapter  # the job's outer process has no use for it

    module, _, name = function.partition(":")
    gc.disable()  # imports make no garbage
    step = getattr(importlib.import_module(f"npu_assets.{module}"), name)
    gc.enable()
    wanted, types = inspect.signature(step).parameters, get_type_hints(step)
    result = locate_result(output)
    lists = {key for key in wanted if get_origin(types[key]) is list}
    required = [key for key, parameter in wanted.items() if parameter.default is parameter.empty]
    given: dict[str, Any] = {key: [] if key in lists else None for key in required}
    given |= settings
    for key, words in (inputs or {}).items():
        paths = [str(locate_result(Path(word))) for word in words]
        if paths:
            given[key] = paths if key in lists else paths[0]
    threads = min(given.pop("threads", 1), len(os.sched_getaffinity(0)))  # --cores may overstate
    pinned = [Path(record) for record in given.pop("pinned", ())]
    sealed = given.pop("sealed", True)
    own = {"threads": threads, "work": locate_work(result), "output": result}
    given |= {key: value for key, value in own.items() if key in wanted}
    with files.locked(result.with_name(f".{result.name}.lock")):
        if result == output or not result.exists():
            typed = {key: TypeAdapter(types[key]).validate_python(given[key]) for key in given}
            if "work" in wanted:
                locate_work(result).mkdir(exist_ok=True)
            with files.staged(result) as draft:
                with require_unchanged(pinned, locate_work(result)):
                    _call(partial(step, **typed | {"output": draft}), draft.parent)
                if sealed:
                    write_seal(result, hash_files(draft))
        if result != output:
            files.write_json(output, {"format_version": 1, "result": result.name})
        files.remove(locate_work(result))


def _attempt(function: str, log: Path, *arguments: Any) -> None:
    try:
        call_step(function, *arguments)
    except (BuildError, OSError, MemoryError) as error:
        raise BuildError(explain(error)) from None
    except Exception as error:
        with suppress(OSError):
            traceback.print_exc()
        cause = f"{function} failed: {type(error).__name__}: {error}\nThe details are in {log}."
        raise BuildError(cause) from None


def run_job(
    function: str,
    settings: Mapping[str, Any],
    inputs: Mapping[str, Sequence[str]],
    output: Path,
    log: Path,
) -> int:
    """Return the exit status. Even a crash or the out-of-memory killer ends with a named cause."""
    die_with_parent()
    os.environ.update(_QUICK_START)
    os.environ[progress.JOB] = str(output)
    progress.send(started=True)
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("wb") as file:
            step = partial(_attempt, function, log, settings, output, inputs)
            forked(step, f"The step {function}", file)
    except CrashError as error:
        cause = f"{error} Its last output is in {log}."
    except (BuildError, OSError) as error:
        cause = explain(error)
    except KeyboardInterrupt:
        progress.send(ended=True, interrupted=True)
        raise
    else:
        progress.send(ended=True)
        return 0
    with suppress(OSError), log.open("a", errors="replace") as text:
        print(f"error: {cause}", file=text)
    is_noticed = cause == DISK_FULL and progress.EVENTS in os.environ  # the run sees that itself
    if not (progress.send(ended=True, failed=cause) or is_noticed):
        raise BuildError(cause)
    return 1
