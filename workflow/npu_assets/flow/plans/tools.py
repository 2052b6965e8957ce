"""The programs that an entry is built and checked with count towards its keys."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from npu_assets.base.resources import ROOT
from npu_assets.bundle.manifest import RUNTIMES, tool_versions
from npu_assets.flow.fingerprint import parse_source
from npu_assets.flow.pinned import Pinned
from npu_assets.flow.pins import INTERPRETER, Pinboard
from npu_assets.qnn.sdk import UTILITY


@dataclass(frozen=True, eq=False)
class Tools:
    """All plans of one variant share these, so each tool is hashed once."""

    pins: Pinboard
    check_scripts: tuple[str, ...]
    """In scripts/: the check for the emulator and devices, then what it imports."""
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
        return tool_versions(RUNTIMES)

    @cached_property
    def readers(self) -> Pinned | None:
        """The SDK's readers, which take the binaries that are too new for the built-in one."""
        if not (self.sdk and self.sdk.is_dir()):
            return None
        return self.pins.hash(self.sdk, self.sdk.glob(f"bin/*/{UTILITY}"))

    @cached_property
    def device_scripts(self) -> list[Pinned]:
        """The scripts that are copied to a device, identified by their bytes."""
        names = (*self.check_scripts, "check_replay.py", "device_support.py", "device_agent.py")
        return [self.pins.hash(ROOT / "scripts" / name) for name in names]

    @cached_property
    def scripts(self) -> list[Pinned]:
        """The scripts that run on the emulator, identified by their code without comments."""
        paths = [each.path for each in self.device_scripts if each.path.stem != "check_replay"]
        return [Pinned(p, self.pins.stats.get(p, parse_source)["digest"], 0) for p in paths]
