"""The settings that entries of every source have: their origin, devices and kits."""

import copy
import re
from collections.abc import Iterable
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

from npu_assets.base.errors import BuildError, did_you_mean
from npu_assets.base.resources import ROOT
from npu_assets.bundle.manifest import RUNTIMES, tool_versions
from npu_assets.config.devices import (
    KIT_PLATFORMS,
    KIT_PYTHONS,
    AdbDevice,
    AnyDevice,
    KitDevice,
    PythonDevice,
)
from npu_assets.config.entry import Entry
from npu_assets.config.settings import Variant
from npu_assets.flow.pins import INTERPRETER, Pinboard, Pinned

_tools = cache(lambda: tool_versions(RUNTIMES))


class Recipe:
    """One entry for one chip. What is not set here is taken from the entry itself."""

    interpreter = INTERPRETER
    environment: str | None = None
    """The lock in envs/ of the tools that this source runs."""
    repository: str | None = None
    remote_file: str | None = None
    weights: bool | None = None
    """The Hugging Face repository to fetch, and what of it."""
    check_scripts: tuple[str, ...] = ()
    """In scripts/: the check for the emulator and devices, then what it imports."""
    packages: tuple[str, ...] = ("onnxruntime", "onnxruntime-qnn")
    """What a device must have, in the versions of the manifest's `runtime` or later."""
    device_lock = "device"
    """Kits hold the wheels of envs/<device_lock>-<platform>.txt."""
    shared = False
    """Whether the binaries are known to share weights before they exist."""

    def __init__(self, variant: Variant[Entry], pins: Pinboard) -> None:
        self.entry: Any = variant.entry
        self.variant, self.pins, self.config = variant, pins, pins.config
        self.name = self.model = variant.name
        self.chip = variant.chip.model_copy(update={"aliases": ()})
        self.sdk, self.tools = pins.config.qnn_sdk_root, _tools()
        self.origin: dict[str, Any] = {}
        self.skipped: dict[str, str] = {}
        """Why each level that does not run is left out."""
        if not self.entry.validation.emulator:
            self.skipped["emulator"] = "validation.emulator is false"

    def read_entry(self) -> None:
        raise NotImplementedError

    def __getattr__(self, setting: str) -> Any:
        if setting.startswith("_") or setting == "entry":
            raise AttributeError(setting)
        return getattr(self.entry, setting)

    def but(self, **changes: Any) -> Self:
        other = copy.copy(self)
        for name in vars(self):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(other, name)
        vars(other).update(changes)
        return other

    def refusal(self, cause: str) -> BuildError:
        return BuildError(f"{self.variant.entry_name}: {cause}")

    def pin(self, setting: str, path: Path, members: Iterable[Path] | None = None) -> Pinned:
        return self.pins.pin(self.variant.entry_name, setting, path, members)

    def settle(self) -> None:
        _ = self.commit
        self.pins.settle(self.variant.entry_name)

    @property
    def commit(self) -> str | None:
        if not self.repository:
            return None
        file = self.remote_file or "config.json"
        return self.pins.commit(self.variant.entry_name, self.repository, self.revision, file)

    @property
    def lock(self) -> Pinned:
        return self.pins.hashed(ROOT / "envs" / f"{self.environment}.txt")

    def _scripts(self, *more: str) -> list[Pinned]:
        names = (*self.check_scripts, *more, "device_support.py", "device_agent.py")
        return [self.pins.hashed(ROOT / "scripts" / name) for name in names]

    @property
    def scripts(self) -> list[Pinned]:
        return self._scripts()

    @property
    def device_scripts(self) -> list[Pinned]:
        return self._scripts("check_replay.py")

    def _modes(self, *devices: AnyDevice) -> list[str]:
        asked = [m for d in devices if isinstance(d, PythonDevice) for m in d.performance_modes]
        return list(dict.fromkeys(asked or [self.runtime.htp_performance_mode]))

    def on(self, name: str) -> Self:
        """The check on one device, which the entry need not list."""
        if name not in self.config.devices:
            hint = did_you_mean(name, self.config.devices) or " Describe it under `devices:`."
            raise BuildError(f"There is no device '{name}' in the config.{hint}")
        device, brought_back = self.config.devices[name], None
        if isinstance(device, KitDevice):
            result = Path(str(device.result).replace("{name}", self.name))
            device = device.model_copy(update={"result": result})
            brought_back = self.pins.hashed(result) if result.is_file() else None
        return self.but(
            device=name,
            connection=device,
            brought_back=brought_back,
            adb_sdk=self.sdk if isinstance(device, AdbDevice) else None,
            performance_modes=self._modes(device),
        )

    def device_of(self, report: str) -> Self | None:
        """The check that a file under reports/<name>/ is the result of, if it is one device's."""
        if found := re.fullmatch(r"devices/(.+)\.json", report):
            return self.on(found[1])
        if report not in ("validation.json", "report.html"):
            raise BuildError(
                f"{self.name} has no report {report}. Name validation.json, report.html or"
                " devices/<device>.json."
            )
        return None

    @cached_property
    def on_devices(self) -> list[Self]:
        return [self.on(name) for name in self.transports]

    @property
    def transports(self) -> dict[str, str]:
        return {name: self.config.devices[name].transport for name in self.devices}

    @property
    def emulators(self) -> list[str]:
        return [name for name in self.transports if self.config.devices[name].emulator]

    @property
    def kit_locks(self) -> dict[str, Path]:
        locks = {name: ROOT / "envs" / f"{self.device_lock}-{name}.txt" for name in KIT_PLATFORMS}
        return {name: lock for name, lock in locks.items() if lock.is_file()}

    def kit(self, platform: str) -> Self:
        if platform not in self.kit_locks:
            known = ", ".join(f"kits/{self.name}-{name}" for name in self.kit_locks)
            raise BuildError(f"{self.name} has no kit for {platform}. It has {known}.")
        carried = [d for d in self.config.devices.values() if isinstance(d, KitDevice)]
        versions = {device.python_version for device in carried} or {None}
        return self.but(
            platform=platform,
            pythons=[python for python in KIT_PYTHONS if versions & {python, None}],
            wheel_lock=self.pins.hashed(self.kit_locks[platform]),
            runner=self.pins.hashed(ROOT / "scripts" / "run_kit.py"),
            performance_modes=self._modes(*carried),
        )

    @cached_property
    def for_each_python(self) -> list[Self]:
        return [self.but(python=python) for python in self.pythons]
