"""The programs that an entry is built and checked with count towards its keys."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from npu_assets.bundle.manifest import RUNTIMES, read_tool_versions
from npu_assets.devices.check_scripts import RUNNER, SCRIPTS, list_runner_files
from npu_assets.flow.pinned import Pinned
from npu_assets.flow.pins import INTERPRETER, Pinboard
from npu_assets.qnn.sdk import UTILITY


@dataclass(frozen=True, eq=False)
class Tools:
    """All plans of one variant share these, so each tool is hashed once."""

    pins: Pinboard
    check_scripts: tuple[str, ...]
    """The names of the scripts in npu_runner/scripts/ that run a whole bundle of this kind."""
    utility: Pinned | None = None
    """The SDK's reader of context binaries for this host."""
    interpreter: str = INTERPRETER

    @property
    def sdk(self) -> Path | None:
        """The user's QAIRT SDK, if the config names one."""
        return self.pins.config.qnn_sdk_root

    @cached_property
    def versions(self) -> dict[str, str]:
        """The versions of npu-assets and of the runtimes, which the manifest records."""
        return read_tool_versions(RUNTIMES)

    @cached_property
    def readers(self) -> Pinned | None:
        """The SDK's readers, which take the binaries that are too new for the built-in one."""
        if not (self.sdk and self.sdk.is_dir()):
            return None
        return self.pins.hash(self.sdk, self.sdk.glob(f"bin/*/{UTILITY}"))

    @cached_property
    def runner(self) -> Pinned:
        """The package npu_runner. It counts by its bytes, since a kit's result is tied to them."""
        return self.pins.hash(RUNNER, list_runner_files())

    @cached_property
    def device_scripts(self) -> list[Pinned]:
        """The scripts that a device runs."""
        return [self.pins.hash(SCRIPTS / name) for name in (*self.check_scripts, "check_replay.py")]
