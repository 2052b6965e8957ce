"""The plans of all sources share an origin, devices, kits and targets."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

from npu_assets.base.errors import BuildError
from npu_assets.base.resources import ROOT
from npu_assets.bundle.signing import require_library
from npu_assets.config.chips import WHEEL_SKELS, Chip
from npu_assets.config.devices import KIT_PLATFORMS
from npu_assets.config.entry import Entry
from npu_assets.config.model_files import ADAPTER_CONFIG
from npu_assets.config.runtime import Runtime
from npu_assets.config.settings import Variant
from npu_assets.flow.pinned import Pinned
from npu_assets.flow.pins import Pinboard
from npu_assets.flow.plans.devices import DeviceCheck, Kit, plan_device_check, plan_kit
from npu_assets.flow.plans.origin import Origin, Remote, make_entry_error
from npu_assets.flow.plans.tools import Tools

E = TypeVar("E", bound=Entry, covariant=True)

OPTIMIZATION_LEVEL = 3


def locate_lock(environment: str | None) -> Path:
    """Return the hashed lock of one of the environments in envs/."""
    return ROOT / "envs" / f"{environment}.txt"


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan(Generic[E]):
    """A plan holds what the rules need to know about one entry for one chip.

    A plan never changes. Its `for_…` methods return copies that are narrowed to one target,
    device or kit.
    """

    checkpoint_files: ClassVar[tuple[str, ...]] = ()
    """What is fetched beside the weights. A download that lacks a newer name is done again."""
    device_lock: ClassVar[str] = "device"
    """Kits hold the wheels of envs/<device_lock>-<platform>.txt."""
    has_tower: ClassVar[bool] = False
    is_encoder: ClassVar[bool] = False
    """Whether a local checkpoint is exported to ONNX. Its `source` then reads as `onnx`."""

    variant: Variant[E]
    tools: Tools
    origin: Origin
    asked: Mapping[str, Any]
    """The settings that the manifest records."""
    environment: str | None = None
    """The name of the lock in envs/ with the tools that this source runs."""
    tasks: Pinned | None = None

    is_trial: bool = False
    """Whether this plans the emulator's bundle, with only the settings that change a number."""
    target: str = ""
    device: DeviceCheck | None = None
    kit: Kit | None = None
    members: Sequence["Plan[Entry]"] = ()
    """The plans that a release packs together."""

    @property
    def entry(self) -> E:
        """The entry as the config gives it."""
        return self.variant.entry

    @property
    def pins(self) -> Pinboard:
        """The hashes and revisions of this run."""
        return self.tools.pins

    @property
    def name(self) -> str:
        """The bundle's name."""
        return "release" if self.members else self.variant.name

    @property
    def member_names(self) -> list[str]:
        """The names of a release's bundles."""
        return [member.name for member in self.members]

    @property
    def model(self) -> str:
        """The label of results that several entries or chips may share."""
        return self.origin.model

    @property
    def source(self) -> str:
        """The entry's `source`."""
        return self.entry.source

    @property
    def remote(self) -> Remote | None:
        """What to fetch from Hugging Face, if anything."""
        return self.origin.remote

    @property
    def commit(self) -> str | None:
        """The commit of `remote`, which only a real build may look up on the network."""
        remote = self.remote
        if not remote:
            return None
        file = remote.file or (ADAPTER_CONFIG if remote.adapter else "config.json")
        return self.pins.find_commit(
            self.variant.entry_name, remote.repository, remote.revision, file
        )

    @cached_property
    def chip(self) -> Chip:
        """The chip without its aliases, which change no result."""
        return self.variant.chip.model_copy(update={"aliases": ()})

    @cached_property
    def runtime(self) -> Runtime:
        """The `runtime` settings for this chip."""
        runtime = self.entry.runtime.for_chip(self.variant.chip)
        return self._reduce_for_trial(runtime) if self.is_trial else runtime

    def _reduce_for_trial(self, runtime: Runtime) -> Runtime:
        raise NotImplementedError

    @cached_property
    def trial(self) -> Self:
        """The plan of the bundle that runs on the emulator."""
        return replace(self, is_trial=True)

    @cached_property
    def lock(self) -> Pinned:
        """The lock of `environment`."""
        return self.pins.hash(locate_lock(self.environment))

    @cached_property
    def signing_key(self) -> Pinned | None:
        """The key that signs archives. It changes no bundle, so no lock or manifest names it."""
        if not (key := self.pins.config.signing_key):
            return None
        require_library()
        if not key.is_file():
            raise BuildError(f"signing_key: {key} is no file. Name your private key's PEM file.")
        return self.pins.hash(key)

    @property
    def shared(self) -> bool:
        """Whether the binaries are known to share weights before they exist."""
        return False

    @property
    def packages(self) -> tuple[str, ...]:
        """What a device must have, in the versions of the manifest's `runtime` or later."""
        return ("onnxruntime", "onnxruntime-qnn")

    @property
    def skipped(self) -> dict[str, str]:
        """The reason for each validation level that does not run."""
        if self.entry.validation.emulator:
            return {}
        return {"emulator": "validation.emulator is false"}

    @property
    def transports(self) -> dict[str, str]:
        """The transport of each device that the entry lists."""
        return {name: self.pins.config.devices[name].transport for name in self.entry.devices}

    @property
    def emulators(self) -> list[str]:
        """The listed devices that are x86 machines."""
        return [name for name in self.transports if self.pins.config.devices[name].emulator]

    @property
    def reports(self) -> list[str]:
        """The files that are published under reports/<name>/."""
        if self.device:
            return [f"devices/{self.device.name}.json"]
        of_devices = (f"devices/{name}.json" for name in self.transports)
        return ["validation.json", "report.html", *of_devices]

    def resolve_commits(self) -> list[str | None]:
        """Return the commit of each repository that the entry fetches."""
        return [self.commit]

    def reconcile_lock(self) -> None:
        """Hold the entry's inputs to the lock file, or bring the lock file up to date."""
        self.resolve_commits()
        self.pins.reconcile(self.variant.entry_name)

    def for_target(self, target: str) -> Self:
        """Plan the copy that is published at the path `target`."""
        return replace(self, target=target)

    def for_device(self, name: str) -> Self:
        """Plan the check on one device, which the entry need not list."""
        mode = self.runtime.htp_performance_mode
        return replace(self, device=plan_device_check(name, self.name, mode, self.pins))

    @cached_property
    def for_each_device(self) -> list[Self]:
        """The plan of the check on each device that the entry lists."""
        return [self.for_device(name) for name in self.transports]

    def for_report(self, report: str) -> Self:
        """Plan the checks behind one file under reports/<name>/."""
        if of_device := re.fullmatch(r"devices/(.+)\.json", report):
            return self.for_device(of_device[1])
        if report not in self.reports:
            known = "validation.json, report.html or devices/<device>.json"
            raise BuildError(f"{self.name} has no report {report}. Name {known}.")
        return self

    def _locate_kit_locks(self) -> dict[str, Path]:
        locks = {name: locate_lock(f"{self.device_lock}-{name}") for name in KIT_PLATFORMS}
        return {platform: lock for platform, lock in locks.items() if lock.is_file()}

    def _has_skel(self, platform: str) -> bool:
        return self.chip.hexagon in WHEEL_SKELS[platform]

    @property
    def kit_platforms(self) -> list[str]:
        """The platforms for which a kit can be made."""
        return [platform for platform in self._locate_kit_locks() if self._has_skel(platform)]

    def for_kit(self, platform: str) -> Self:
        """Plan the kit for one platform."""
        locks = self._locate_kit_locks()
        if platform not in locks:
            known = ", ".join(f"kits/{self.name}-{name}" for name in locks)
            raise BuildError(f"{self.name} has no kit for {platform}. It has {known}.")
        if not self._has_skel(platform):
            raise make_entry_error(
                self.variant,
                f"the {platform} wheel of onnxruntime-qnn has no Skel for {self.chip.name}"
                f" (Hexagon v{self.chip.hexagon}), so its kit could not run. Check the platform, or"
                " validate on an `adb` or `hub` device.",
            )
        mode = self.runtime.htp_performance_mode
        return replace(self, kit=plan_kit(platform, locks[platform], mode, self.pins))

    @cached_property
    def for_each_python(self) -> list[Self]:
        """The plan of the kit's wheels for each Python version."""
        assert self.kit
        return [replace(self, kit=replace(self.kit, python=each)) for each in self.kit.pythons]
