"""What a command costs, counting every process that it starts."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import psutil

REPOSITORY = Path(__file__).resolve().parent.parent
_SAMPLE_SECONDS = 0.2

Row = tuple[str, str, str]
"""A measure, our figure, and the peer's."""


@dataclass
class Cost:
    """The time and memory that a command took."""

    seconds: float = 0
    cpu_seconds: float = 0
    largest_mb: float = 0
    """The peak resident memory of any one process, mapped files included."""
    private_mb: float = 0
    """The same without mapped files and shared pages. Sampled."""
    total_mb: float = 0
    """The peak of all processes' private memory together. Sampled."""


def _sample(root: psutil.Process, cost: Cost, done: threading.Event) -> None:
    while not done.wait(_SAMPLE_SECONDS):
        private = [0.0]
        with suppress(psutil.Error):
            for process in (root, *root.children(recursive=True)):
                with suppress(psutil.Error):
                    memory = process.memory_info()
                    private.append((memory.rss - memory.shared) / 1e6)
        cost.private_mb = max(cost.private_mb, *private)
        cost.total_mb = max(cost.total_mb, sum(private))


def measure(
    command: Sequence[str | Path],
    cwd: Path,
    env: Mapping[str, str] | None = None,
    *,
    enough: Path | None = None,
) -> Cost:
    """Run `command`. If it fails without writing `enough`, its output ends the benchmark."""
    cost, done = Cost(), threading.Event()
    variables = {**os.environ, "ORT_DISABLE_TELEMETRY": "1", **(env or {})}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=cwd, env=variables, stdout=log, stderr=log)
        sampler = threading.Thread(target=_sample, args=(psutil.Process(process.pid), cost, done))
        sampler.start()
        try:
            _, status, usage = os.wait4(process.pid, 0)
            cost.seconds = time.perf_counter() - start
        finally:
            done.set()
            sampler.join()
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode and not (enough and enough.exists()):
            log.seek(0)
            sys.exit(f"{log.read()[-4000:].decode(errors='replace')}\nThe command failed.")
    cost.cpu_seconds = usage.ru_utime + usage.ru_stime
    cost.largest_mb = usage.ru_maxrss * 1024 / 1e6
    return cost


def snakemake(*arguments: str | Path, cores: int = 4) -> list[str | Path]:
    """The command that runs this checkout's workflow in any folder."""
    snakefile = REPOSITORY / "Snakefile"
    return [sys.executable, "-m", "snakemake", "-s", snakefile, f"--cores={cores}", *arguments]


def print_table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """In Markdown, as the docs hold it."""
    for row in chain([heads, ["---"] * len(heads)], rows):
        print(f"| {' | '.join(row)} |", flush=True)
