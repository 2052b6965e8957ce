"""Running Snakemake and its steps in forks of a process that has done their imports.

Imports are most of what a build of a toy costs. Each fork is still a process of its own, which runs
the real code on the real arguments. Tests of starting, installing and signals run everything cold.
"""

import atexit
import functools
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent


@functools.cache
def start_python():
    """Start the server, once. Return a command that works like `python -m`."""
    folder = tempfile.mkdtemp()  # a socket's path must be short
    atexit.register(shutil.rmtree, folder)
    address = f"{folder}/socket"
    command = [sys.executable, "-P", HERE / "server.py", address]
    with subprocess.Popen(command, stdout=subprocess.PIPE).stdout as said:
        assert said.readline() == b"ready\n"
    return [sys.executable, "-I", "-S", str(HERE / "client.py"), address]
