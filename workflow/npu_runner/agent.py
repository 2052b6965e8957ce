"""The agent is the far end of a connection. It reports facts, receives files and runs checks.

The host pipes this file into a bare `python`, then sends one JSON request a line. Names, paths and
prompts travel as data, so no shell ever sees them. This file therefore imports only the standard
library, and it runs on Python 3.8 so as to report one that is too old.
"""

from __future__ import annotations

import ctypes
import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import IO, Any

MARK = "npu-assets-agent:"
_CHUNK = 1 << 20
_LOG_TAIL = 8000
_CHIP_FILES = ("/sys/devices/soc0/machine", "/proc/device-tree/compatible")
_running: list[subprocess.Popen[bytes]] = []


def _read_chip_names() -> list[str]:
    names = []
    if sys.platform == "win32":
        import winreg

        place = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, place) as key:
            names.append(winreg.QueryValueEx(key, "ProcessorNameString")[0])
    for path in _CHIP_FILES:
        with suppress(OSError):
            names += Path(path).read_text(errors="replace").split("\0")
    return [name.strip() for name in names if name.strip()]


def _find_missing_libraries() -> list[str]:
    """Name the system's libraries that the wheels need, do not bring, and would not find here."""
    needed = "msvcp140.dll" if sys.platform == "win32" else "libatomic.so.1"
    try:
        ctypes.CDLL(needed)
    except OSError:
        return [needed]
    return []


def probe(packages: list[str]) -> dict[str, Any]:
    """Describe this machine without loading any of the runtime's libraries."""
    versions = {}
    facts: dict[str, Any] = {"platform": sysconfig.get_platform(), "chip": _read_chip_names()}
    for package in packages:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    if "onnxruntime-qnn" in versions:
        wheel = metadata.distribution("onnxruntime-qnn")
        info = Path(str(wheel.locate_file("onnxruntime_qnn/build_and_package_info.py")))
        with suppress(OSError, IndexError):
            versions["qairt"] = re.findall(r"qnn_version\W+([\d.]+)", info.read_text())[0]
        skels = (re.fullmatch(r"libQnnHtpV(\d+)Skel\.so", p.name) for p in info.parent.rglob("*"))
        facts["skels"] = sorted({int(found[1]) for found in skels if found})
        facts["missing_libraries"] = _find_missing_libraries()
    versions["python"] = ".".join(map(str, sys.version_info[:3]))
    return {**facts, "versions": versions}


def hash_file(path: Path) -> str | None:
    """Return a file's SHA-256, or None if it cannot be read."""
    digest = hashlib.sha256()
    with suppress(OSError), path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
        return digest.hexdigest()
    return None


def _stop(child: subprocess.Popen[bytes]) -> None:
    with suppress(OSError):
        if sys.platform == "win32":
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(child.pid)], capture_output=True)
        else:
            os.killpg(child.pid, signal.SIGKILL)
    child.wait()


def run_script(
    root: Path,
    words: list[str],
    settings: dict[str, Any],
    timeout: float | None,
    env: dict[str, str],
) -> dict[str, Any]:
    """Run a check script in `root`. `status` is its exit status, or None if time ran out."""
    with tempfile.TemporaryDirectory(dir=root, prefix="run-") as name:
        scratch = Path(name).resolve()
        given, result, log = (scratch / n for n in ("settings.json", "result.json", "log"))
        given.write_text(json.dumps(settings))
        own = {"TMPDIR": str(scratch), "PYTHONUTF8": "1", "PYTHONSAFEPATH": ""}
        with log.open("wb") as output:
            child = subprocess.Popen(
                [sys.executable, "-B", *words, "--settings", str(given), "--output", str(result)],
                cwd=root,
                env={**os.environ, **env, **own},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        _running.append(child)
        status = None
        try:
            with suppress(subprocess.TimeoutExpired):
                status = child.wait(timeout)
        finally:
            if status is None:
                _stop(child)
            _running.remove(child)
        written = {}
        with suppress(OSError, ValueError):
            written = json.loads(result.read_bytes())
        return {
            "status": status,
            "timeout": timeout,
            "finished": written.get("finished", False),
            "checks": written.get("checks", []),
            "log": log.read_bytes()[-_LOG_TAIL:].decode(errors="replace"),
        }


def _acquire_lock(path: Path) -> IO[bytes]:
    """Wait for a lock that lasts as long as the returned file is open."""
    file = path.open("ab")
    while True:
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        except (BlockingIOError, PermissionError):
            time.sleep(0.2)


class Agent:
    """Each method answers the request of its name."""

    probe = staticmethod(probe)

    def enter(self, folder: str, name: str) -> dict[str, Any]:
        """Wait until no other job uses this device. All later requests stay in one subfolder."""
        self._root = Path(folder).expanduser().resolve() / f"npu-assets-{name}"
        self._root.mkdir(parents=True, exist_ok=True)
        self._lock = _acquire_lock(self._root.with_name("npu-assets.lock"))
        return {}

    def compare(self, files: dict[str, str]) -> dict[str, Any]:
        """Keep only the files that have the given hashes, and name those still missing."""
        kept = set()
        for path in sorted(self._root.rglob("*"), reverse=True):
            name = path.relative_to(self._root).as_posix()
            if path.is_dir() and not path.is_symlink():
                with suppress(OSError):
                    path.rmdir()
            elif name in files and hash_file(path) == files[name]:
                kept.add(name)
            else:
                path.unlink()
        missing = [name for name in files if name not in kept]
        return {"missing": missing, "free_bytes": shutil.disk_usage(self._root).free}

    def put(self, name: str, size: int, digest: str) -> dict[str, Any]:
        """Receive a file of `size` bytes from standard input, and check its digest."""
        path, received = self._root / name, hashlib.sha256()
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            while size and (chunk := sys.stdin.buffer.read(min(size, _CHUNK))):
                file.write(chunk)
                received.update(chunk)
                size -= len(chunk)
        if received.hexdigest() != digest:
            path.unlink()
            raise OSError(f"{name} arrived damaged")
        return {}

    def run(self, **request: Any) -> dict[str, Any]:
        """Run a script in the agent's folder, and return the result."""
        return run_script(self._root, **request)


def serve() -> None:
    """Answer the host's requests over standard input and output."""
    sending = threading.Lock()

    def send(message: dict[str, Any]) -> None:
        with sending:
            sys.stdout.buffer.write(f"\n{MARK}{json.dumps(message)}\n".encode())
            sys.stdout.buffer.flush()

    def send_heartbeats() -> None:
        """Show the host that the line is alive; once it is not, free the device."""
        with suppress(OSError, ValueError):
            while True:
                send({})
                time.sleep(0.5)
        for child in _running:
            _stop(child)
        os._exit(1)

    threading.Thread(target=send_heartbeats, daemon=True).start()
    agent = Agent()
    while line := sys.stdin.buffer.readline():
        request = json.loads(line)
        try:
            send({"reply": getattr(agent, request.pop("do"))(**request)})
        except OSError as error:
            with suppress(OSError):
                send({"error": str(error)})
            break
    os._exit(0)


if __name__ == "__main__":
    serve()
