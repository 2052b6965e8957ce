"""The releases of Qualcomm's compiler that an x86-64 wheel holds."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, ValidationInfo

from npu_assets.base.versions import parse_release
from npu_assets.config.chips import Chip
from npu_assets.config.fields import AnyCase, Text, fault_at

INSTALLED = "2.51"
OLDER = ("2.47", "2.48", "2.49", "2.50")
"""Each has a lock, envs/qairt-<release>.txt."""
WINDOWS_ML = "2.48"
"""Windows ML's QNN provider, which Foundry Local uses too, has this release."""

Host = Annotated[Literal["windows-ml", "foundry-local"], AnyCase]


def _check_release(text: str) -> str:
    release = ".".join(text.lower().removeprefix("v").split(".")[:2])
    if release in (*OLDER, INSTALLED):
        return release
    raise ValueError(f"No wheel holds QAIRT '{text}'. Use one of {', '.join(OLDER)}, {INSTALLED}.")


def _choose_release(asked: str | None, info: ValidationInfo) -> str | None:
    if not (host := info.data.get("runs_in")):
        return asked
    if asked and parse_release(asked) > parse_release(WINDOWS_ML):
        raise ValueError(
            f"{host} has QAIRT {WINDOWS_ML}, and refuses binaries of {asked}. Remove qairt_version,"
            " or else runs_in."
        )
    return asked or WINDOWS_ML


CompilerRelease = Annotated[
    Annotated[Text, AfterValidator(_check_release)] | None,
    AfterValidator(_choose_release),
    Field(validate_default=True),
]
"""A setting of this type follows `runs_in`, which must come before it in its class."""


def require_windows(chips: Iterable[Chip], host: Host | None) -> None:
    """Refuse an entry that `runs_in` a part of Windows, on a chip that has no Windows."""
    for chip in chips:
        if host and not chip.may_run_windows:
            fault = f"{host} is for Windows, and {chip.name} runs {chip.os}."
            raise fault_at("runs_in", f"{fault} Remove runs_in, or give that chip its own entry.")


def environment_for(release: str | None) -> str | None:
    """Name the environment that holds an older compiler, or `None` for the installed one."""
    return f"qairt-{release}" if release in OLDER else None
