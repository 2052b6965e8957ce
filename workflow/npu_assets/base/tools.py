"""Running another program: its output goes to the step's log, and it never outlives us."""

import os
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from npu_assets.base.errors import BuildError
from npu_assets.base.isolation import describe_exit, die_with_parent

_LINES_KEPT, _LINES_SHOWN = 10_000, 4
_STACK = ("  ", "Traceback ", "During handling ", "The above exception ")


@dataclass(frozen=True)
class Outcome:
    """An outcome holds a program's exit status and the end of its output."""

    status: int | None
    """`None` if the time ran out."""
    output: str

    @property
    def ending(self) -> str:
        """Finish the sentence "The program ...", where it should have written something."""
        if self.status is None:
            return "did not finish in time"
        return describe_exit(self.status) if self.status else "wrote nothing"

    @property
    def last_words(self) -> str:
        """The end of the output without Python's stack, to follow a sentence about the failure."""
        lines = [line for line in self.output.splitlines() if line and not line.startswith(_STACK)]
        return "".join(f"\n  | {line}" for line in lines[-_LINES_SHOWN:])


def logged(line: str) -> str:
    """Print a line of a program's output to the step's log, and keep it."""
    print(line, flush=True)
    return line


def run_tool(
    command: Sequence[str | Path],
    remedy: str,
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    timeout: float | None = None,
    on_line: Callable[[str], str | None] = logged,
) -> Outcome:
    """Run a program to its end or its timeout, and return how it ended.

    `remedy` is for a program that cannot start. `on_line` returns what to keep of a line.
    """
    try:
        process = subprocess.Popen(
            command,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            preexec_fn=die_with_parent,
            process_group=0 if timeout else None,
        )
    except OSError as error:
        raise BuildError(f"Cannot run {command[0]}: {error.strerror}. {remedy}") from error
    expired = threading.Event()

    def expire() -> None:  # the whole group, since a child could hold the pipe open
        expired.set()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    timer = threading.Timer(timeout or threading.TIMEOUT_MAX, expire)
    timer.daemon = True
    timer.start()
    with process:
        try:
            seen = (on_line(line.rstrip()) for line in process.stdout or ())
            kept = deque((line for line in seen if line is not None), maxlen=_LINES_KEPT)
            status = process.wait()
        finally:
            timer.cancel()
            process.kill()
    return Outcome(None if expired.is_set() else status, "\n".join(kept))
