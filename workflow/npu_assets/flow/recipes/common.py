"""The settings that entries of every source have: their origin, devices and kits."""

import copy
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from npu_assets.base.errors import BuildError, did_you_mean
from npu_assets.base.resources import ROOT
from npu_assets.bundle.manifest import RUNTIMES, tool_versions
from npu_assets.config import devices
from npu_assets.config.chips import WHEEL_SKELS
from npu_assets.config.entry import Entry
from npu_assets.config.model_files import ADAPTER_CONFIG
from npu_assets.config.settings import Variant
from npu_assets.flow.fingerprint import parse_source
from npu_assets.flow.pinned import Pinned
from npu_assets.flow.pins import INTERPRETER, Pinboard
from npu_assets.qnn.sdk import UTILITY


class Recipe:
    """One entry for one chip. What is not set here comes from the entry or its `validation`."""

    interpreter, device = INTERPRETER, ""
    environment: str | None = None
    """The lock in envs/ of the tools that this source runs."""
    repository: str | None = None
    remote_file: str | None = None
    weights: bool | None = None
    is_adapter: bool | None = None
    """The Hugging Face repository to fetch, and what of it."""
    has_own_sampling = False
    """Whether the entry sets `runtime.sampling`."""
    checkpoint_files: tuple[str, ...] = ()
    """What is fetched beside the weights. A download that lacks a newer name is done again."""
    check_scripts: tuple[str, ...] = ()
    """In scripts/: the check for the emulator and devices, then what it imports."""
    packages: tuple[str, ...] = ("onnxruntime", "onnxruntime-qnn")
    """What a device must have, in the versions of the manifest's `runtime` or later."""
    device_lock = "device"
    """Kits hold the wheels of envs/<device_lock>-<platform>.txt."""
    tasks: Pinned | None = None
    shared = False
    """Whether the binaries are known to share weights before they exist."""

    def __init__(self, variant: Variant[Entry], pins: Pinboard) -> None:
        self.entry: Any = variant.entry
        self.variant, self.pins, self.config = variant, pins, pins.config
        self.name = self.model = variant.name
        self.chip = variant.chip.model_copy(update={"aliases": ()})
        self.runtime = variant.entry.runtime.for_chip(variant.chip)
        self.sdk, self.tools = pins.config.qnn_sdk_root, tool_versions(RUNTIMES)
        readers = self.sdk.glob(f"bin/*/{UTILITY}") if self.sdk and self.sdk.is_dir() else None
        self.readers = self.sdk and readers and pins.hashed(self.sdk, readers)
        """The SDK reads the binaries that are too new for the built-in reader."""
        listed = {name: self.config.devices[name] for name in self.devices}
        self.transports = {name: device.transport for name, device in listed.items()}
        self.emulators = [name for name, device in listed.items() if device.emulator]
        self.reports = ["validation.json", "report.html", *(f"devices/{d}.json" for d in listed)]
        names = (*self.check_scripts, "check_replay.py", "device_support.py", "device_agent.py")
        self.device_scripts = [pins.hashed(ROOT / "scripts" / name) for name in names]
        own = (script.path for script in self.device_scripts if script.path.stem != "check_replay")
        self.scripts = [Pinned(p, pins.stats.get(p, parse_source)["digest"], 0) for p in own]
        self.origin: dict[str, Any] = {}
        self.skipped: dict[str, str] = {}
        """Why each level that does not run is left out."""
        if not self.entry.validation.emulator:
            self.skipped["emulator"] = "validation.emulator is false"

    @property
    def left_out(self) -> dict[str, str]:
        if self.tasks and "twin" in self.skipped:
            reason = self.skipped["twin"].rstrip(".")
            return self.skipped | {"twin": f"{reason}. So only devices score validation.tasks."}
        return self.skipped

    def __getattr__(self, setting: str) -> Any:
        if setting.startswith("_") or setting == "entry":
            raise AttributeError(setting)
        return getattr(self.entry if hasattr(self.entry, setting) else self.validation, setting)

    def but(self, **changes: Any) -> Self:
        other = copy.copy(self)
        for name in vars(self):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(other, name)
        vars(other).update(changes)
        return other

    def to(self, target: str) -> Self:
        return self.but(target=target.format_map(vars(self)))

    def refusal(self, cause: str) -> BuildError:
        return BuildError(f"{self.variant.entry_name}: {cause}")

    def pin(
        self,
        setting: str,
        path: Path,
        members: Iterable[Path] | None = None,
        sought: Sequence[str] = (),
    ) -> Pinned:
        return self.pins.pin(self.variant.entry_name, setting, path, members, sought)

    def settle(self) -> None:
        _ = self.commit
        self.pins.settle(self.variant.entry_name)

    @property
    def commit(self) -> str | None:
        if not self.repository:
            return None
        file = self.remote_file or (ADAPTER_CONFIG if self.is_adapter else "config.json")
        return self.pins.commit(self.variant.entry_name, self.repository, self.revision, file)

    @property
    def lock(self) -> Pinned:
        return self.pins.hashed(ROOT / "envs" / f"{self.environment}.txt")

    def _modes(self, *timed: devices.AnyDevice) -> list[str]:
        asked = [mode for device in timed for mode in getattr(device, "performance_modes", ())]
        return list(dict.fromkeys(asked or [self.runtime.htp_performance_mode]))

    def on(self, name: str) -> Self:
        """The check on one device, which the entry need not list."""
        if name not in self.config.devices:
            hint = did_you_mean(name, self.config.devices) or " Describe it under `devices:`."
            raise BuildError(f"There is no device '{name}' in the config.{hint}")
        device, brought_back = self.config.devices[name], None
        if isinstance(device, devices.KitDevice):
            result = Path(str(device.result).replace("{name}", self.name))
            device = device.model_copy(update={"result": result})
            brought_back = self.pins.hashed(result) if result.is_file() else None
        return self.but(
            device=name,
            reports=[f"devices/{name}.json"],
            connection=device,
            brought_back=brought_back,
            adb_sdk=self.sdk if isinstance(device, devices.AdbDevice) else None,
            performance_modes=self._modes(device),
        )

    def behind(self, report: str) -> Self:
        """The check that a file under reports/<name>/ tells of."""
        if found := re.fullmatch(r"devices/(.+)\.json", report):
            return self.on(found[1])
        if report not in self.reports:
            known = "validation.json, report.html or devices/<device>.json"
            raise BuildError(f"{self.name} has no report {report}. Name {known}.")
        return self

    @cached_property
    def on_devices(self) -> list[Self]:
        return [self.on(name) for name in self.transports]

    @property
    def kit_locks(self) -> dict[str, Path]:
        locks = {p: ROOT / f"envs/{self.device_lock}-{p}.txt" for p in devices.KIT_PLATFORMS}
        return {name: lock for name, lock in locks.items() if lock.is_file()}

    def kit(self, platform: str) -> Self:
        if platform not in self.kit_locks:
            known = ", ".join(f"kits/{self.name}-{name}" for name in self.kit_locks)
            raise BuildError(f"{self.name} has no kit for {platform}. It has {known}.")
        has_skel = self.chip.hexagon in WHEEL_SKELS[platform]
        if "onnxruntime-qnn" in self.packages and not has_skel:
            raise self.refusal(
                f"the {platform} wheel of onnxruntime-qnn has no Skel for {self.chip.name}"
                f" (Hexagon v{self.chip.hexagon}), so its kit could not run. Check the platform, or"
                " validate on an `adb` or `hub` device."
            )
        carried = [d for d in self.config.devices.values() if isinstance(d, devices.KitDevice)]
        versions = {device.python_version for device in carried} or {None}
        return self.but(
            platform=platform,
            pythons=[python for python in devices.KIT_PYTHONS if versions & {python, None}],
            wheel_lock=self.pins.hashed(self.kit_locks[platform]),
            runner=self.pins.hashed(ROOT / "scripts" / "run_kit.py"),
            performance_modes=self._modes(*carried),
        )

    @cached_property
    def for_each_python(self) -> list[Self]:
        return [self.but(python=python) for python in self.pythons]
