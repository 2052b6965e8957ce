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
    """Every device has these settings, whatever its transport."""

    transport: str
    emulator: bool = False
    """The far end is an x86 machine. It earns `emulated` at most, and is not timed."""
    timeout: PositiveFloat = 3600
    """Seconds allowed for each check, each file, and the wait for another host's job."""


class PythonDevice(Device):
    """This kind of device has Python, and so runs and times whole models."""

    performance_modes: Annotated[tuple[Annotated[PerformanceMode, AnyCase], ...], OneOrMore] = ()
    """The modes to time. The default is the entry's `runtime.htp_performance_mode`."""


class ConnectedDevice(PythonDevice):
    """This kind of device runs the checks while the host stays connected to it."""

    python: Line | None = None
    """The device's Python, with the packages of envs/device-*.txt."""
    folder: Line = "~/.cache/npu-assets"
    """Where files are kept on the device between validations."""
    env: dict[Word, Line] = Field(default_factory=dict)
    """Environment variables for the checks."""
    connect_timeout: float = Field(default=30, ge=1)
    """Seconds of silence after which the device counts as gone."""


class LocalDevice(ConnectedDevice):
    """This host; under WSL, its Windows side."""

    transport: Literal["local"]


class SshDevice(ConnectedDevice):
    """The checks run on a machine that is reached with OpenSSH's client."""

    transport: Literal["ssh"]
    host: Word
    """A host name, user@host, or an alias from ~/.ssh/config. Login must need no password."""
    user: Word | None = None
    port: int | None = Field(default=None, ge=1, le=65535)
    identity_file: UserPath | None = None
    """A private key."""
    ssh_config: UserPath | None = None
    """A file to read in place of ~/.ssh/config."""
    shell: Annotated[Literal["sh", "cmd", "powershell"], AnyCase] | None = None
    """The login shell, which says how to quote `python`. Default: cmd for a Windows path, or sh."""
    container: Word | None = None
    """A running container on the device to work in."""
    container_engine: Annotated[Literal["docker", "podman"], AnyCase] = "docker"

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
    """An Android device. It replays graphs with the qnn-net-run of `qnn_sdk_root`."""

    transport: Literal["adb"]
    serial: Word | None = None
    """From `adb devices`. Needed if several are attached."""
    adb: UserPath | None = None
    """The adb program, if it is not on the PATH."""
    folder: Line = "/data/local/tmp"
    """Where files are kept on the device between validations."""
    connect_timeout: float = Field(default=30, ge=1)
    """Seconds to wait for the device's first answer."""


class HubDevice(Device):
    """A device that AI Hub hosts. It replays graphs, and the binaries are uploaded for that."""

    transport: Literal["hub"]
    device: Line | None = None
    """AI Hub's name for it. The default is the hosted device with the entry's chip."""
    connect_timeout: float = Field(default=120, ge=1)
    """Seconds that an outage of the service may last."""


class KitDevice(PythonDevice):
    """A machine that cannot be reached: a kit is carried there, and its result is carried back."""

    transport: Literal["kit"]
    result: UserPath
    """Where the kit's result.json is put. `{name}` stands for the bundle's name."""
    python_version: Annotated[Literal["3.11", "3.12", "3.13"], BeforeValidator(str)] | None = None
    """Pack wheels for this Python only."""


AnyDevice = Annotated[
    LocalDevice | SshDevice | AdbDevice | HubDevice | KitDevice,
    Field(discriminator="transport"),
    BeforeValidator(fields.lower_tag),
]
