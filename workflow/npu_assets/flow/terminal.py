"""Progress is shown in words: live on a terminal, and in a few lines when piped."""

import json
import logging
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from npu_assets.flow.keys import KEYED, Result
from snakemake_logger_plugin_npu_assets import LogHandler

_PIPED_LINES = {"step": 28, "said": 12, "left": 4}  # with the closing words, at most 60
_WORTH_A_LINE_SECONDS, _LONG_SECONDS = 5, 120
_STOPPING = ("Will exit after finishing", "Terminating processes on user request")


def _format_duration(seconds: float) -> str:
    if seconds > 5400:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.0f} min" if seconds > 90 else f"{seconds:.0f} s"


def _read_last_duration(result: Result) -> float | None:
    """Return how long the rule took last time for this model, or for another of its parts."""
    with suppress(OSError, ValueError, IndexError):
        timed = Path("logs", result.step).glob(f"{result.label}-*.tsv")
        newest = max(timed, key=lambda path: path.stat().st_mtime)
        return float(newest.read_text().splitlines()[1].split()[0])
    return None


@dataclass
class _Job:
    title: str
    doing: str = ""
    due: float | None = None
    start: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        now = time.monotonic()
        left = (
            f", about {_format_duration(self.due - now)} left"
            if self.due and self.due > now
            else ""
        )
        elapsed = _format_duration(now - self.start)
        return f"{self.title}\n    {self.doing or 'running'}, {elapsed}{left}"


class Terminal:
    """This display follows Snakemake's log, and the events that jobs append to a file."""

    def __init__(self) -> None:
        self.results: dict[str, Result] = {}
        self.failures: dict[str, str] = {}
        """The cause for each key whose job failed."""
        self.engine_errors: list[str] = []
        self.interrupted = False
        self._jobs: dict[str, _Job] = {}
        self._count = ""
        self._live: Any = None
        self._printed, self._seen = Counter[str](), set[str]()
        self._closing = threading.Event()

    def open(self, events: Path) -> None:
        """Start following the file `events` in a thread."""
        self._replaces_log = LogHandler.is_brief and not LogHandler.is_quiet
        self._is_live = self._replaces_log and sys.stderr.isatty()
        LogHandler.listener = self._handle_log_record
        self._follower = threading.Thread(target=self._follow, args=[events], daemon=True)
        self._follower.start()

    def close(self) -> None:
        """Show the remaining events, and stop."""
        self._closing.set()
        self._follower.join()
        if self._live:
            self._live.stop()

    def terminate(self, number: int, frame: object) -> None:
        """Handle a signal that asks the run to end."""
        self.interrupted = True
        raise SystemExit(128 + number)

    def _handle_log_record(self, record: logging.LogRecord) -> None:
        message, given = record.getMessage(), vars(record)
        if "done" in given and "total" in given:
            self._count = f"{given['done']} of {given['total']} steps done"
        elif message.startswith(_STOPPING):
            self.interrupted = True
            self._print("said", "Stopping, once the steps that are running have ended.")
        elif record.levelno >= logging.ERROR:
            self.engine_errors.append(message.strip())
        elif LogHandler.is_brief and message.startswith("Nothing to be done"):
            self._print("said", "Nothing to be done.")

    def _follow(self, events: Path) -> None:
        with events.open("rb") as file:
            rest, last = b"", False
            while not last:
                last = self._closing.wait(0.1)
                *lines, rest = (rest + file.read()).split(b"\n")
                for line in lines:
                    with suppress(ValueError, OSError):  # a full disk can cut a line short
                        self._handle_event(json.loads(line))

    def _handle_event(self, event: dict[str, Any]) -> None:
        output = event["job"]
        found = KEYED.fullmatch(output.split("/")[2]) if output.count("/") > 1 else None
        key = found["key"] if found else output
        if "failed" in event:
            self.failures.setdefault(key, event["failed"])
        self.interrupted |= "interrupted" in event
        if "said" in event:
            self._print("said", event["said"])
        elif "started" in event and key in self.results:
            self._begin(output, self.results[key])
        elif job := self._jobs.get(output):
            if "doing" in event:
                job.doing, job.due = event["doing"], time.monotonic() + event["left"]
                if not self._is_live and event["left"] > _LONG_SECONDS:
                    line = f"  {job.doing}, about {_format_duration(event['left'])} left"
                    self._print("left", line, once=output + job.doing.partition(":")[0])
            elif "ended" in event:
                took = time.monotonic() - self._jobs.pop(output).start
                if self._is_live and took > _WORTH_A_LINE_SECONDS and len(event) == 2:
                    self._print(
                        "step", f"{job.title}: done in {_format_duration(took)}", once=output
                    )

    def _begin(self, output: str, result: Result) -> None:
        part = f", {Path(output).stem}" if "{part}" in result.path else ""
        words = result.description.strip().partition("\n")[0].rstrip(".")
        job = _Job(f"{words} ({result.label}{part})")
        self._jobs[output] = job
        if usual := _read_last_duration(result):
            job.due = job.start + usual
        if self._is_live and not self._live:
            from rich.console import Console  # a run with nothing to do needs none of it
            from rich.live import Live

            self._live = Live(
                console=Console(stderr=True), get_renderable=self._render, transient=True
            )
            self._live.start()
        elif self._replaces_log and not self._is_live:
            self._print("step", f"{words} ({result.label})", once=words)

    def _render(self) -> Any:
        from rich.text import Text

        return Text("\n".join([*map(str, list(self._jobs.values())), self._count]))

    def _print(self, kind: str, text: str, once: str = "") -> None:
        lines = text.count("\n") + 1
        is_limited = LogHandler.is_brief and not self._is_live
        if (once or text) in self._seen or (
            is_limited and self._printed[kind] + lines > _PIPED_LINES[kind]
        ):
            return
        self._seen.add(once or text)
        self._printed[kind] += lines
        if self._live:
            self._live.console.print(text, markup=False, highlight=False, emoji=False)
        else:
            print(text, file=sys.stderr, flush=True)
