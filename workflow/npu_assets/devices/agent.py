"""The `local` and `ssh` transports use one pipe to npu_runner's agent, in the far Python."""

import json
import os
import re
import select
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from npu_assets.base import progress
from npu_assets.base.errors import BuildError
from npu_assets.base.host import under_wsl
from npu_assets.config.devices import LocalDevice, SshDevice
from npu_assets.devices.check_scripts import AGENT, Run, make_script_flags, quote_last_output
from npu_assets.devices.job import Job
from npu_assets.devices.readiness import Facts, require_space
from npu_assets.devices.transport import Transport
from npu_runner.agent import MARK

# Between double quotes, this means the same to sh, cmd and PowerShell.
_BOOTSTRAP = "import sys;exec(eval(sys.stdin.buffer.readline()))"
_MARK = MARK.encode()
_CHUNK = 1 << 20
_GRACE_SECONDS = 3
_SSH_FAILED = 255  # any other status is the far shell's


def make_remote_command(device: SshDevice) -> str:
    """Return the command that starts the agent. It is all that the device's shell reads."""
    shell = device.login_shell
    python = device.python or ("python3" if shell == "sh" else "python")
    inside = [device.container_engine, "exec", "-i", device.container] if device.container else []
    words = [*inside, python]
    if shell == "sh":
        start = re.sub(r"^'~/", "~/'", shlex.join(words))
    elif all(re.fullmatch(r"[\w:\\.-]+", word, re.ASCII) for word in words):
        start = " ".join(words)  # cmd and PowerShell read it alike, so `shell` need not be known
    elif shell == "cmd":
        start = " ".join(f'"{word}"' for word in words)
    else:  # PowerShell also takes typographic quotes for '
        start = "& " + " ".join("'" + re.sub("(['\u2018-\u201b])", r"\1\1", w) + "'" for w in words)
    return f'{start} -c "{_BOOTSTRAP}"'


def make_command(device: LocalDevice | SshDevice) -> list[str]:
    """Return the command on this host whose pipes lead to the device's Python."""
    if isinstance(device, LocalDevice):
        own = "python.exe" if under_wsl() and not device.emulator else sys.executable
        return [os.path.expanduser(device.python or own), "-c", _BOOTSTRAP]  # noqa: PTH111
    given = {"-F": device.ssh_config, "-i": device.identity_file}
    options = {**given, "-l": device.user, "-p": device.port}
    return [
        "ssh",
        "-T",
        "-oBatchMode=yes",
        *(str(word) for pair in options.items() if pair[1] for word in pair),
        "--",
        device.host,
        make_remote_command(device),
    ]


class AgentTransport(Transport):
    """This transport runs the check scripts through an agent in the device's Python."""

    def __init__(self, device: LocalDevice | SshDevice) -> None:
        self._device = device
        self._process: subprocess.Popen[bytes] | None = None
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the transport)
        self._received = b""
        self._answered = False
        self.address = "local"
        if isinstance(device, SshDevice):
            self.address = f"ssh {device.host.rpartition('@')[2]} {device.port or 22}"

    def _start(self) -> subprocess.Popen[bytes]:
        words = make_command(self._device)
        try:
            self._process = subprocess.Popen(
                words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._errors, bufsize=0
            )
        except OSError as error:
            fix = "Install OpenSSH's client." if words[0] == "ssh" else "Set the device's `python`."
            raise BuildError(f"Cannot start {words[0]}: {error.strerror}. {fix}") from error
        return self._process

    def _explain_loss(self, how: str, activity: str) -> BuildError:
        self._errors.seek(0)
        said = quote_last_output(self._errors.read().decode(errors="replace"))
        if self._answered:
            return BuildError(
                f"The connection was lost while {activity}: the device {how}. Run again; files"
                f" that arrived whole are not sent twice.{said}"
            )
        fix = "Check its `python`."
        if isinstance(self._device, SshDevice):
            fix = (
                f"Check that `ssh {self._device.host}` logs in with no question, its `python`, and"
                f" that its login `shell` is {self._device.login_shell}."
            )
        return BuildError(f"Cannot reach the device: it {how}. {fix}{said}")

    def _parse_reply(self, data: bytes) -> dict[str, Any] | None:
        """Take in `data`. Heartbeats, and whatever a login script prints, are passed over."""
        *lines, self._received = (self._received + data).split(b"\n")
        for line in lines:
            if line.startswith(_MARK):
                self._answered = True
                message = json.loads(line.removeprefix(_MARK))
                if "error" in message:
                    raise BuildError(f"The device reports: {message['error']}.")
                if "reply" in message:
                    return dict(message["reply"])
        return None

    def _ask(
        self, activity: str, request: dict[str, Any], payload: Iterable[bytes] = (), grace: int = 0
    ) -> dict[str, Any]:
        """Send a request and await its reply, watching all the while for silence."""
        first = b"" if self._process else f"{AGENT.read_bytes()!r}\n".encode()
        process = self._process or self._start()
        assert process.stdin and process.stdout
        sending, receiving = process.stdin.fileno(), process.stdout.fileno()
        os.set_blocking(sending, False)
        chunks, pending = iter(payload), memoryview(first + f"{json.dumps(request)}\n".encode())
        started = heard = time.monotonic()
        while True:
            readable, writable, _ = select.select(
                [receiving], [sending] if pending else [], [], 0.2
            )
            if writable:
                try:
                    pending = pending[os.write(sending, pending) :] or memoryview(next(chunks, b""))
                    heard = time.monotonic()  # on a slow line, heartbeats queue behind the file
                except BrokenPipeError:
                    pending = memoryview(b"")  # what it said before it went is still to be read
            if readable:
                if not (data := os.read(receiving, _CHUNK)):
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(_GRACE_SECONDS)
                    raise self._explain_loss("closed the connection", activity)
                if (reply := self._parse_reply(data)) is not None:
                    return reply
                heard = time.monotonic() if self._answered else heard
            if time.monotonic() - heard > self._device.connect_timeout:
                raise self._explain_loss(
                    f"was silent for {self._device.connect_timeout:g} s", activity
                )
            if self._answered and time.monotonic() - started > self._device.timeout + grace:
                raise BuildError(
                    f"Gave up {activity} after {self._device.timeout:g} s. Raise the device's"
                    " `timeout` if it is only slow."
                )

    def probe(self, packages: Sequence[str]) -> Facts:
        """Start the agent and ask for the device's facts. If `python3` fails, try `python`."""
        request = {"do": "probe", "packages": packages}
        try:
            reply = self._ask("probing", request)
        except BuildError:
            if not self._lacks_python3():
                raise
            self._stop()
            self._device = self._device.model_copy(update={"python": "python"})
            reply = self._ask("probing", request)
        return Facts.model_validate(reply)

    def _lacks_python3(self) -> bool:
        """Tell whether the login worked and our guess `python3` did not, as on Windows."""
        device = self._device
        if not isinstance(device, SshDevice) or device.python or device.login_shell != "sh":
            return False
        status = self._process.poll() if self._process else None
        return not self._answered and status not in (None, _SSH_FAILED)

    def _send(self, job: Job) -> None:
        state = self._ask("comparing files", {"do": "compare", "files": job.hashes})
        sizes = {name: job.files[name].stat().st_size for name in state["missing"]}
        require_space(sum(sizes.values()), state["free_bytes"], self._device.folder)
        for name in progress.track(sizes, "Sending files"):
            request = {"do": "put", "name": name, "size": sizes[name], "digest": job.hashes[name]}
            with job.files[name].open("rb") as file:
                self._ask(f"sending {name}", request, iter(partial(file.read, _CHUNK), b""))
            self.sent_bytes += sizes[name]

    def run(self, job: Job) -> Iterator[Run]:
        """Take the device's lock, send the files that it lacks, and run each script."""
        device = self._device
        place = {"do": "enter", "folder": device.folder, "name": job.manifest.name}
        self._ask("waiting for another job on the device", place)
        self._send(job)
        for words in job.commands:
            request = {
                "do": "run",
                "words": words + make_script_flags(device.emulator, job.performance_modes),
                "settings": job.settings,
                "timeout": device.timeout,
                "env": device.env,
            }
            run = Run.model_validate(self._ask(f"running {words[0]}", request, grace=30))
            yield run
            if run.status is None:
                return  # a device that hung once is not given the time again

    def _stop(self) -> None:
        if process := self._process:
            assert process.stdin and process.stdout
            process.stdin.close()
            process.stdout.close()  # the agent's next heartbeat fails, and it stops its script
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
            process.kill()
            process.wait()
        self._process, self._received = None, b""

    def close(self) -> None:
        """End the agent, and with it any script that is still running."""
        self._stop()
        self._errors.close()
