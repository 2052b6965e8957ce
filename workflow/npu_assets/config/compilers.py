"""The releases of Qualcomm's compiler that an x86-64 wheel holds."""

from typing import Annotated

from pydantic import AfterValidator

from npu_assets.config.fields import Text

INSTALLED = "2.51"
OLDER = ("2.47", "2.48", "2.49", "2.50")
"""Each has a lock, envs/qairt-<release>.txt."""


def _check_release(text: str) -> str:
    release = ".".join(text.lower().removeprefix("v").split(".")[:2])
    if release in (*OLDER, INSTALLED):
        return release
    raise ValueError(f"No wheel holds QAIRT '{text}'. Use one of {', '.join(OLDER)}, {INSTALLED}.")


CompilerRelease = Annotated[Text, AfterValidator(_check_release)]


def environment_for(release: str | None) -> str | None:
    """Name the environment that holds an older compiler, or `None` for the installed one."""
    return f"qairt-{release}" if release in OLDER else None
