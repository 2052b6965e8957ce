"""A bundle is checked on a connected device, or by a kit that is carried to one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from npu_assets.base.errors import BuildError, did_you_mean
from npu_assets.config.devices import KIT_PYTHONS, AdbDevice, AnyDevice, KitDevice, PythonDevice
from npu_assets.flow.pinned import Pinned
from npu_assets.flow.pins import Pinboard


@dataclass(frozen=True)
class DeviceCheck:
    """These settings describe the check of one bundle on one device."""

    name: str
    connection: AnyDevice
    performance_modes: Sequence[str]
    sdk: Path | None
    """The SDK that holds the programs for an Android device."""
    brought_back: Pinned | None
    """The result of a kit, once it has been carried back."""


@dataclass(frozen=True)
class Kit:
    """These settings describe the kit for one platform."""

    platform: str
    pythons: Sequence[str]
    performance_modes: Sequence[str]
    lock: Pinned
    python: str | None = None
    """The one Python version whose wheels are meant, if not all."""

    @property
    def name(self) -> str:
        """The label of the kit's results in build/."""
        return f"{self.platform}-python{self.python}" if self.python else self.platform


def _choose_modes(devices: Iterable[AnyDevice], default: str) -> list[str]:
    timed = (device for device in devices if isinstance(device, PythonDevice))
    asked: list[str] = [mode for device in timed for mode in device.performance_modes]
    return list(dict.fromkeys(asked or [default]))


def plan_device_check(name: str, bundle: str, default_mode: str, pins: Pinboard) -> DeviceCheck:
    """Plan the check of the bundle called `bundle` on the config's device called `name`."""
    config = pins.config
    if name not in config.devices:
        hint = did_you_mean(name, config.devices) or " Describe it under `devices:`."
        raise BuildError(f"There is no device '{name}' in the config.{hint}")
    device, brought_back = config.devices[name], None
    if isinstance(device, KitDevice):
        result = Path(str(device.result).replace("{name}", bundle))
        device = device.model_copy(update={"result": result})
        brought_back = pins.hash(result) if result.is_file() else None
    sdk = config.qnn_sdk_root if isinstance(device, AdbDevice) else None
    return DeviceCheck(name, device, _choose_modes([device], default_mode), sdk, brought_back)


def plan_kit(platform: str, lock: Path, default_mode: str, pins: Pinboard) -> Kit:
    """Plan a kit that serves every `kit` device of the config."""
    devices = [device for device in pins.config.devices.values() if isinstance(device, KitDevice)]
    asked = {device.python_version for device in devices}
    takes_any = not asked or None in asked
    return Kit(
        platform,
        pythons=[python for python in KIT_PYTHONS if takes_any or python in asked],
        performance_modes=_choose_modes(devices, default_mode),
        lock=pins.hash(lock),
    )
