"""server.py ADDRESS: import what builds need, then fork for each client, until the parent ends."""

import atexit
import fcntl
import functools
import gc
import importlib
import marshal
import os
import runpy
import shlex
import signal
import socket
import socketserver
import sys
import traceback
from contextlib import suppress
from pathlib import Path

from npu_assets.base import isolation
from npu_assets.base.resources import PACKAGE
from npu_assets.flow import fingerprint, input_checks, keys

# None of these may read a variable on import that a test sets, as Hugging Face's client does.
PRELOADED = (
    *("snakemake.api", "snakemake.cli", "npu_assets.flow.directives", "npu_assets.commands.step"),
    *("npu_assets.boards.emulate", "npu_assets.boards.onnx.prepare", "npu_assets.report.page"),
    *("npu_assets.validate.structure_level", "npu_assets.validate.twin_level"),
)


def run_module(command):
    """Return the exit status of `python -m`."""
    sys.argv = command
    try:
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
    except SystemExit as leaving:
        if not isinstance(leaving.code, str):
            return leaving.code or 0
        print(leaving.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def end_with_client(connection):
    """End this fork if its client goes first, as it does at a timeout."""

    def look(*_):
        with suppress(BlockingIOError):
            if not connection.recv(1, socket.MSG_DONTWAIT):
                os._exit(1)

    signal.signal(signal.SIGIO, look)
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        isolation.die_with_parent()
        for number, stream in enumerate(socket.recv_fds(self.request, len("streams"), 3)[1]):
            os.dup2(stream, number)
            os.close(stream)
        command, folder, variables = marshal.load(self.rfile)
        end_with_client(self.request)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(variables)
        status = run_module(command)
        atexit._run_exitfuncs()  # a fork leaves without them, and a build sums up in one
        sys.stdout.flush()
        sys.stderr.flush()
        signal.signal(signal.SIGIO, signal.SIG_IGN)
        self.wfile.write(bytes([status]))


class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    pass


def fork_quietly(call, activity, **_):
    with Path(os.devnull).open("wb") as nowhere:
        return isolation.forked(call, activity, nowhere)


def warm_up(address):
    for module in PRELOADED:
        importlib.import_module(module)
    assert "huggingface_hub" not in sys.modules
    fingerprint.parse_source = functools.cache(fingerprint.parse_source)
    for path in PACKAGE.parent.rglob("*.py"):
        fingerprint.parse_source(path)
    client = [sys.executable, "-I", "-S", str(Path(__file__).with_name("client.py")), address]
    keys._LAUNCHER = f"{shlex.join(client)} {keys._LAUNCHER.partition(' -m ')[2]}"
    input_checks.isolated = fork_quietly
    gc.freeze()


if __name__ == "__main__":
    isolation.die_with_parent()
    warm_up(sys.argv[1])
    with Server(sys.argv[1], Handler) as server:
        print("ready", flush=True)
        server.serve_forever()
