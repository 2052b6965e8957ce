"""Giving Qualcomm's x86 emulator one CPU while it runs a language model.

One of its threads multiplies while the others spin. On one CPU they give way to it. Spread over
several, they take as much time again from whatever else is running.
"""

import errno
import os
import random
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress


def _claim(claim: socket.socket, allowed: set[int]) -> int:
    """Claim one of the least used of the `allowed` CPUs, and return its number.

    An abstract socket's name is a claim that every folder sees and that the kernel frees.

    Other containers do not see it, so the order is random, or they would all take the first CPU.
    """
    turn = 0
    while True:
        for cpu in random.sample(sorted(allowed), len(allowed)):
            try:
                claim.bind(f"\0npu-assets-cpu-{cpu}-{turn}")
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                return cpu
        turn += 1


@contextmanager
def one_cpu() -> Iterator[None]:
    """Hold this thread, and whatever it starts, to one CPU: if possible, one that is not taken."""
    allowed = os.sched_getaffinity(0)
    with ExitStack() as stack:
        with suppress(OSError):  # where it is forbidden, the emulator is only slower
            claim = stack.enter_context(socket.socket(socket.AF_UNIX))
            os.sched_setaffinity(0, {_claim(claim, allowed)})
            stack.callback(os.sched_setaffinity, 0, allowed)
        yield
