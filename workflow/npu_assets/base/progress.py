"""What a job tells the user while its output goes to its log.

Each event is a line of JSON in a file that the run follows, so it arrives from a cluster's node
and from a child process alike.
"""

import json
import os
import sys
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

EVENTS, JOB = "NPU_ASSETS_EVENTS", "NPU_ASSETS_JOB"
_INTERVAL_SECONDS = 1


def send(**event: object) -> bool:
    """Append an event to the run's file, and return whether there was a run to tell."""
    try:
        line = json.dumps({"job": os.environ[JOB], **event})
        with Path(os.environ[EVENTS]).open("a") as events:
            events.write(f"{line}\n")
    except (KeyError, OSError):
        return False
    return True


def say(message: str) -> None:
    """Tell the user, and the log if there is one."""
    print(message, file=sys.stderr, flush=True)
    send(said=message)


class Meter:
    """A meter reports how far `activity` has come, and how long the rest will take."""

    def __init__(self, activity: str, total: int, done: int = 0) -> None:
        self._activity, self._total, self._first = activity, total, done
        self._start = self._last = time.monotonic()

    def reach(self, done: int) -> None:
        """Record that `done` units are finished. At most one event is sent each second."""
        now = time.monotonic()
        if now - self._last >= _INTERVAL_SECONDS and self._first < done <= self._total:
            left = (now - self._start) / (done - self._first) * (self._total - done)
            send(doing=f"{self._activity}: {done:,} of {self._total:,}", left=left)
            self._last = now


def track(items: Collection[T], activity: str) -> Iterator[T]:
    """Yield the items, and report progress as the caller finishes each."""
    meter = Meter(activity, len(items))
    for done, item in enumerate(items, 1):
        yield item
        meter.reach(done)
