"""Giving Qualcomm's x86 emulator one CPU.

One of its threads does the work while the others spin. On one CPU they give way to it. Spread over
several, they take as much time again from whatever else is running.
"""

import errno
import itertools
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def one_cpu() -> Iterator[None]:
    """Hold this thread, and whatever it starts, to the CPU that the fewest others here hold."""
    allowed = os.sched_getaffinity(0)
    # An abstract socket's name is a claim that every folder sees and that the kernel frees.
    with socket.socket(socket.AF_UNIX) as claim:
        for turn, cpu in enumerate(itertools.cycle(sorted(allowed))):
            try:
                claim.bind(f"\0npu-assets-cpu-{cpu}-{turn // len(allowed)}")
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    continue
                raise
            os.sched_setaffinity(0, {cpu})
            break
        try:
            yield
        finally:
            os.sched_setaffinity(0, allowed)
