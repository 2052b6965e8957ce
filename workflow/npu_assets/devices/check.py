"""The device level reaches a device, sees that it suits the bundle, and runs the checks there."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.bundle.manifest import MANIFEST, Target
from npu_assets.bundle.results import Check, judge
from npu_assets.config.chips import Chip
from npu_assets.config.devices import AdbDevice, AnyDevice, HubDevice, KitDevice
from npu_assets.devices.advice import add_advice
from npu_assets.devices.agent import AgentTransport
from npu_assets.devices.check_scripts import convert_findings
from npu_assets.devices.job import Job, add_tasks
from npu_assets.devices.kit import KitTransport
from npu_assets.devices.outcome import DeviceResult
from npu_assets.devices.readiness import LEVEL, check_readiness
from npu_assets.devices.transport import Transport


def _connect(device: AnyDevice, chip: Chip, sdk: Path | None, scratch: Path) -> Transport:
    if isinstance(device, AdbDevice):
        from npu_assets.devices.adb import AdbTransport

        return AdbTransport(device, chip, sdk, scratch)
    if isinstance(device, HubDevice):
        from npu_assets.devices.hosted import HubTransport

        return HubTransport(device, chip, scratch)
    return KitTransport(device) if isinstance(device, KitDevice) else AgentTransport(device)


def _has_failure(checks: Sequence[Check]) -> bool:
    return any(check.status == "failed" for check in checks)


def _require_loadable(emulator: bool, shared: bool) -> None:
    if emulator and shared:
        raise BuildError(
            "The binaries share weights, which an emulator cannot load. Set `weight_sharing:"
            " false`, or list a real device."
        )


def reach(
    name: str,
    device: AnyDevice,
    chip: Chip,
    sdk: Path | None,
    packages: Sequence[str],
    *,
    shared: bool,
) -> DeviceResult:
    """Check all that can be known of a device before the bundle exists."""
    result = DeviceResult(device=name, transport=device.transport, emulator=device.emulator)
    try:
        _require_loadable(device.emulator, shared)
        with closing(_connect(device, chip, sdk, Path())) as transport:
            result.facts = transport.probe(packages)
            wanted = packages if transport.has_python else ()
            result.add(*check_readiness(result.facts, Target.of(chip), wanted, {}, device.emulator))
    except BuildError as error:
        result.add(judge("reach", LEVEL, [str(error)], ""))
    return result


def _locate_lock(transport: Transport) -> Path:
    """Return the path of the device's lock, which all this user's projects share.

    Devices with Python hold a lock of their own too, against other hosts.
    """
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "npu-assets" / f"device-{files.digest(transport.address)}.lock"


def _run_checks(transport: Transport, job: Job, result: DeviceResult) -> Iterator[Check]:
    manifest = job.manifest
    _require_loadable(result.emulator, bool(manifest.model.get("weight_sharing")))
    with files.locked(_locate_lock(transport)):
        result.facts = transport.probe(job.packages)
        wanted = job.packages if transport.has_python else ()
        ready = list(
            check_readiness(result.facts, manifest.chip, wanted, manifest.runtime, result.emulator)
        )
        yield from ready
        if _has_failure(ready):
            return
        found = []
        for run in transport.run(job):
            new = convert_findings(run, LEVEL, "emulated" if result.emulator else "device")
            found += new
            yield from new
    if not _has_failure(found) and not any(c.evidence and c.status == "passed" for c in found):
        raise BuildError("No check showed that the NPU gave right results.")


def check(
    *,
    name: str,
    device: AnyDevice,
    chip: Chip,
    sdk: Path | None,
    bundle: Path,
    recorded: Path | None,
    replay: Path | None,
    scripts: list[Path],
    settings: dict[str, Any],
    packages: list[str],
    performance_modes: list[str],
    output: Path,
    tasks: Path | None = None,
    brought_back: Path | None = None,
) -> None:
    """Validate a bundle on one device, and write the result whether or not it passes.

    `brought_back` is a kit's result, and is there to put its content in the step's key.
    """
    job = Job(
        bundle, recorded, replay, scripts, add_tasks(settings, tasks), packages, performance_modes
    )
    result = DeviceResult(
        device=name,
        transport=device.transport,
        emulator=device.emulator,
        manifest_sha256=files.sha256(bundle / MANIFEST),
    )
    try:
        with closing(_connect(device, chip, sdk, output.parent)) as transport:
            try:
                for found in _run_checks(transport, job, result):
                    result.add(found)
            finally:
                result.sent_bytes = transport.sent_bytes
    except BuildError as error:
        fault = add_advice(str(error))
        result.add(judge("run" if result.facts else "reach", LEVEL, [fault], ""))
    result.write(output)
