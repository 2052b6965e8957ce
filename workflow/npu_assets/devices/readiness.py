"""What a device says of itself decides whether it can run a bundle at all."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from pydantic import BaseModel, Field

from npu_assets.base.errors import BuildError
from npu_assets.base.versions import parse_release
from npu_assets.bundle.manifest import Target
from npu_assets.bundle.results import Check, judge, skip
from npu_assets.config.chips import Chip, find_chip

LEVEL = "device"
OLDEST_PYTHON = "3.11"
HOSTED = "ai-hub"

_SPARE_BYTES = 20e6
_PACKAGE_OF = {
    "libatomic.so.1": "the system's libatomic1 package",
    "msvcp140.dll": "Microsoft's Visual C++ Redistributable",
}
# Windows gives marketing names, in which only the model number is dependable.
_LAPTOPS = {r"\bX2[EP]-?\d": "x2-elite", r"\bX1P-?\d": "x-plus", r"\bX1E?-?\d": "x-elite"}


class Facts(BaseModel):
    """A device reports these facts about itself when it is probed."""

    platform: str
    """As Python's `sysconfig.get_platform` words it."""
    chip: list[str] = Field(default_factory=list)
    """Every name that the system gives its chip or board."""
    versions: dict[str, str] = Field(default_factory=dict)
    skels: list[int] = Field(default_factory=list)
    """The Hexagon versions that its onnxruntime-qnn has a Skel for. The x86 wheel has none."""
    missing_libraries: list[str] = Field(default_factory=list)


def find_named_chips(names: Sequence[str]) -> list[Chip]:
    """Return the chips of the table that a device's names for its chip or board refer to."""
    found = []
    for name in names:
        laptops = [chip for pattern, chip in _LAPTOPS.items() if re.search(pattern, name.upper())]
        for word in (name, *laptops, *re.findall(r"[A-Za-z]{2,3}\d{4}[Pp]?", name)):
            with suppress(BuildError):
                found.append(find_chip(word))
    return found


def _is_older(version: str, needed: str) -> bool:
    """AI Hub's "2.51" stands for every 2.51.x, so only the numbers that it gives count."""
    numbers = parse_release(version)
    return numbers < parse_release(needed)[: len(numbers) or None]


def _check_chip(facts: Facts, target: Target) -> Check:
    if not (chips := find_named_chips(facts.chip)):
        said = f" It says: {', '.join(facts.chip)}." if facts.chip else ""
        return skip("chip", LEVEL, f"The device names no chip that is in the chip table.{said}")
    fault = (
        f"The device's chip is {chips[0].name}, but the bundle is for {target.name}. Correct"
        " `chip`, or list another device."
    )
    fits = any(target.soc_model in chip.soc_models for chip in chips)
    return judge("chip", LEVEL, [] if fits else [fault], f"It has the NPU of {target.name}.")


def _find_library_faults(facts: Facts, target: Target) -> Iterator[str]:
    for library in facts.missing_libraries:
        yield f"The device lacks {library}. Install {_PACKAGE_OF.get(library, 'it')} there."
    if facts.skels and target.hexagon not in facts.skels:
        yield (
            f"Its onnxruntime-qnn has no libQnnHtpV{target.hexagon}Skel.so, which {target.name}"
            " needs. Copy that and its stub into the package's folder, from a QAIRT SDK of the"
            " same release."
        )


def _check_runtime(
    facts: Facts, target: Target, packages: Sequence[str], oldest: Mapping[str, str]
) -> Check:
    oldest = {"python": OLDEST_PYTHON, **oldest}
    faults = [f"The device lacks {name}." for name in packages if name not in facts.versions]
    faults += [
        f"The device has {name} {version}, older than the {oldest[name]} that the bundle needs."
        for name, version in facts.versions.items()
        if name in oldest and _is_older(version, oldest[name])
    ]
    if faults and "python" in facts.versions:
        faults = [" ".join(faults), "Install envs/device-*.txt there, or set its `python`."]
    elif faults and facts.platform == HOSTED:
        faults.append("AI Hub offers no newer one. Build with its release as `qairt_version`.")
    elif faults:
        faults.append("Use a newer QAIRT there, or binaries from an older one.")
    faults += _find_library_faults(facts, target)
    listed = ", ".join(f"{name} {version}" for name, version in facts.versions.items())
    if not (faults or listed):
        return skip("runtime", LEVEL, "The device does not say which runtime it has.")
    return judge("runtime", LEVEL, faults, f"It has {listed}.")


def check_readiness(
    facts: Facts, target: Target, packages: Sequence[str], oldest: Mapping[str, str], emulator: bool
) -> Iterator[Check]:
    """Check that the device has an NPU, the bundle's chip, and a runtime that is new enough.

    `oldest` is the manifest's `runtime`, or empty before the bundle exists.
    """
    # Windows on Arm can run an x64 Python, so there only the provider can tell.
    if not emulator and not re.fullmatch(
        rf"{HOSTED}|win-.*|(linux|android).*(aarch64|arm64.*)", facts.platform
    ):
        fault = (
            f"This is a {facts.platform} machine, which has no Snapdragon NPU. Name a Snapdragon"
            " device, or mark this one `emulator: true`, which earns `emulated` at most."
        )
        yield judge("npu", LEVEL, [fault], "")
        return
    chip = _check_chip(facts, target)
    if not (emulator and chip.status == "not_run"):
        yield chip
    yield _check_runtime(facts, target, packages, oldest)


def require_space(needed: int, free: int, folder: str) -> None:
    """Refuse to send `needed` bytes unless they fit on the device with some to spare."""
    if needed and needed + _SPARE_BYTES > free:
        raise BuildError(
            f"The device has {free / 1e6:.0f} MB free in {folder}, and needs"
            f" {(needed + _SPARE_BYTES) / 1e6:.0f} MB. Free some, or set its `folder`."
        )
