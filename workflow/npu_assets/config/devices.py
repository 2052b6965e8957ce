"""`devices:` settings: where bundles are validated."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, model_validator

from npu_assets.config import fields
from npu_assets.config.fields import AnyCase, OneOrMore, Settings, Text, UserPath, fault_at
from npu_assets.config.runtime import PerformanceMode

KIT_PYTHONS = ("3.11", "3.12", "3.13")
KIT_PLATFORMS = ("win_arm64", "linux_aarch64")


def _check_word(text: str) -> str:
    if not re.fullmatch(r"[\w\[][\w.:@%\[\]\\-]*", text):
        raise ValueError(f"'{text}' is no plain name. Use letters, digits and . : @ _ -")
    return text


def _check_line(text: str) -> str:
    if not text.strip() or re.search("[\0\r\n]", text):
        raise ValueError("Expected one line of text.")
    return text


Word = Annotated[Text, AfterValidator(_check_word)]
Line = Annotated[Text, AfterValidator(_check_line)]


class Device(Settings):
    """Every device has these settings, whatever its transport.

    Only files whose SHA-256 differs are sent, once the free space is checked, so a broken transfer
    resumes at the file where it stopped. Jobs on one device take turns.
    """

    transport: str
    """How the device is reached: `local`, `ssh`, `adb`, `hub` or `kit`."""
    emulator: bool = False
    """The far end is an x86 machine, which earns `emulated` at most, is never timed, and cannot
    load shared weights. Without this mark, a machine with no NPU fails."""
    timeout: PositiveFloat = 3600
    """The seconds allowed for each check, each file, each AI Hub job, and the wait for another
    host's job."""


class PythonDevice(Device):
    """The transports `local`, `ssh` and `kit` reach a Python, and so run and time whole models."""

    performance_modes: Annotated[tuple[Annotated[PerformanceMode, AnyCase], ...], OneOrMore] = ()
    """The modes to time. The default is the entry's `runtime.htp_performance_mode`."""


class ConnectedDevice(PythonDevice):
    """With `local` and `ssh`, the checks run while the host stays connected.

    The device holds a lock in its `folder`, so jobs from other hosts take turns too. If the line
    drops, the device stops the check and frees the NPU.
    """

    python: Line | None = None
    """The device's Python, 3.11 or later, with the packages of `envs/device-*.txt`.

    For `local`, the default is the workflow's own Python, or `python.exe` under WSL. For `ssh`,
    `python3` is tried and then `python`, which is its name on Windows.
    """
    folder: Line = "~/.cache/npu-assets"
    """Where files stay on the device between validations. Its subfolder `npu-assets-<name>` is
    yours to delete."""
    env: dict[Word, Line] = Field(default_factory=dict)
    """Environment variables for the checks."""
    connect_timeout: float = Field(default=30, ge=1)
    """Seconds of silence after which the device counts as gone."""


class LocalDevice(ConnectedDevice):
    """The device is this host. Under WSL, which cannot see the NPU, it is the Windows side."""

    transport: Literal["local"]


class SshDevice(ConnectedDevice):
    """The checks run on a machine that is reached with OpenSSH's client.

    The login must ask nothing, so use a key and accept the host's key beforehand. The remote shell
    reads one command, which starts Python. All file names, prompts and files then travel over its
    standard input.
    """

    transport: Literal["ssh"]
    host: Word
    """A host name, `user@host`, or an alias from `~/.ssh/config`."""
    user: Word | None = None
    """The user to log in as."""
    port: int | None = Field(default=None, ge=1, le=65535)
    """The server's port."""
    identity_file: UserPath | None = None
    """A private key."""
    ssh_config: UserPath | None = None
    """A file to read in place of `~/.ssh/config`."""
    shell: Annotated[Literal["sh", "cmd", "powershell"], AnyCase] | None = None
    """The login shell, which decides how `python` is quoted. The default is `cmd` if that is a
    Windows path, and otherwise `sh`. PowerShell need be named only if the path holds spaces or
    other special characters."""
    container: Word | None = None
    """A running container on the device to work in. It must have the NPU passed through."""
    container_engine: Annotated[Literal["docker", "podman"], AnyCase] = "docker"
    """The program that runs `container`."""

    @property
    def login_shell(self) -> str:
        """The shell that reads the remote command: as set, or guessed from `python`."""
        on_windows = re.match(r"[A-Za-z]:[\\/]|.*\.exe$", self.python or "")
        return self.shell or ("cmd" if on_windows else "sh")

    @model_validator(mode="after")
    def _quotable(self) -> "SshDevice":
        if self.login_shell == "cmd" and re.search('["%!]', self.python or ""):
            raise fault_at("python", 'cmd cannot quote " % or !. Give the plain, full path.')
        return self


class AdbDevice(Device):
    """An Android device replays graphs with `qnn-net-run`.

    That program and its libraries are pushed from the SDK at `qnn_sdk_root`, whose version counts
    as the device's.
    """

    transport: Literal["adb"]
    serial: Word | None = None
    """The serial from `adb devices`. It is needed if several are attached."""
    adb: UserPath | None = None
    """The adb program, if it is not on the PATH."""
    folder: Line = "/data/local/tmp"
    """Where files are kept on the device between validations."""
    connect_timeout: float = Field(default=30, ge=1)
    """Seconds to wait for the device's first answer."""


class HubDevice(Device):
    """A device that AI Hub hosts replays graphs. The binaries are uploaded to Qualcomm for that.

    Each graph is one inference job, on the oldest QAIRT on offer that is new enough. If none is,
    build with AI Hub's release as `qairt_version`. It takes no `uint32` or `uint64` input.
    `journals/devices/` remembers the uploads by hash, and the jobs of an interrupted run.
    """

    transport: Literal["hub"]
    device: Line | None = None
    """AI Hub's name for it. The default is the hosted device with the entry's chip."""
    connect_timeout: float = Field(default=120, ge=1)
    """Seconds that an outage of the service may last."""


class KitDevice(PythonDevice):
    """A kit is carried to a machine that cannot be reached, and its result is carried back."""

    transport: Literal["kit"]
    result: UserPath
    """Where you put the kit's `result.json`. `{name}` stands for the bundle's name."""
    python_version: Annotated[Literal["3.11", "3.12", "3.13"], BeforeValidator(str)] | None = None
    """Pack wheels for this Python only, and not for all three."""


AnyDevice = Annotated[
    LocalDevice | SshDevice | AdbDevice | HubDevice | KitDevice,
    Field(discriminator="transport"),
    BeforeValidator(fields.lower_tag),
]
