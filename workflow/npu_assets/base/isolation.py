"""Calling a function in a fresh process, so that a fault in native code becomes a message."""

import ctypes
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import IO, TypeVar, cast

from npu_assets.base.errors import BuildError

T = TypeVar("T")

KEEP_FREED = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}
"""Variables that make a child reuse its memory, where the kernel would clear new pages for it."""
_PR_SET_PDEATHSIG = 1


class CrashError(BuildError):
    """The child process ended, or was ended, without a result."""


def die_with_parent() -> None:
    """Have the kernel end this process when its parent goes, so that no orphan keeps writing."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def describe_exit(status: int) -> str:
    """Finish the sentence "The process ..." for a `subprocess` return code."""
    if status == -signal.SIGKILL:
        return "was killed, most likely for lack of memory"
    if status < 0:
        return f"crashed ({signal.strsignal(-status)})"
    return f"stopped with exit status {status}"


def isolated(
    call: Callable[[], T],
    activity: str,
    *,
    env: Mapping[str, str] | None = None,
    timeout: float | None = None,
    quiet: bool = False,
    log: IO[bytes] | None = None,
) -> T:
    """Return `call()` from a child process. `call` is a `functools.partial` or a plain function.

    `activity` opens the message of a `CrashError`, as in "Compiling part 2". A `BuildError` in
    the child is raised again here. What the child prints goes to `log`, or nowhere if `quiet`.
    """
    with tempfile.TemporaryFile() as exchange:
        pickle.dump(call, exchange)
        exchange.seek(0)
        try:
            status = subprocess.run(
                [sys.executable, "-P", "-m", __name__, str(exchange.fileno())],
                env={**os.environ, **(env or {})},
                pass_fds=[exchange.fileno()],
                timeout=timeout,
                stdout=subprocess.DEVNULL if quiet else log,
                stderr=subprocess.DEVNULL if quiet else log,
            ).returncode
        except subprocess.TimeoutExpired:
            raise CrashError(f"{activity} did not finish within {timeout:.0f} s.") from None
        return cast(T, _read_outcome(status, exchange, activity))


def forked(call: Callable[[], T], activity: str, log: IO[bytes]) -> T:
    """Work like `isolated`, but fork. That is quicker, and safe only before any thread starts."""
    with tempfile.TemporaryFile() as exchange:
        child = os.fork()
        if child == 0:
            try:
                for stream in (sys.stdout, sys.stderr):
                    os.dup2(log.fileno(), stream.fileno())
                _serve(lambda: call, exchange)
            finally:
                os._exit(1)
        try:
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        except KeyboardInterrupt:
            os.waitpid(child, 0)  # it has had the same signal, and is clearing up
            raise
        return cast(T, _read_outcome(status, exchange, activity))


def _read_outcome(status: int, exchange: IO[bytes], activity: str) -> object:
    if status != 0:
        raise CrashError(f"{activity} {describe_exit(status)}.")
    exchange.seek(0)
    result, error = pickle.load(exchange)
    if error is not None:
        raise error
    return result


def _serve(load: Callable[[], Callable[[], object]], exchange: IO[bytes]) -> None:
    die_with_parent()
    outcome: tuple[object, BaseException | None]
    try:
        outcome = (load()(), None)
    except (BuildError, OSError, MemoryError, KeyboardInterrupt) as error:
        outcome = (None, error)
    exchange.seek(0)
    pickle.dump(outcome, exchange)
    exchange.flush()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(0)  # the result is safe; native libraries can crash while they unload


if __name__ == "__main__":
    with os.fdopen(int(sys.argv[1]), "r+b") as _exchange:
        _serve(lambda: pickle.load(_exchange), _exchange)
