"""A check's result is plain JSON data, so that it can travel from a device to the host."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

_MAX_FAULTS_SHOWN = 5


class Check(TypedDict):
    """This is the result of one check. The host decides which verdict it earns."""

    name: str
    status: Literal["passed", "failed", "not_run"]
    detail: str
    metrics: dict[str, Any]
    evidence: bool
    """Whether passing shows that the NPU gave right results."""


def judge(
    name: str,
    faults: Sequence[str],
    success: str,
    *,
    metrics: Mapping[str, Any] | None = None,
    evidence: bool = False,
) -> Check:
    """Return a check that fails with `faults`, or passes with `success` if there are none."""
    failure = " ".join(faults[:_MAX_FAULTS_SHOWN])
    if len(faults) > _MAX_FAULTS_SHOWN:
        failure += f" And {len(faults) - _MAX_FAULTS_SHOWN} more."
    return {
        "name": name,
        "status": "failed" if faults else "passed",
        "detail": failure or success,
        "metrics": dict(metrics or {}),
        "evidence": evidence,
    }


def skip(name: str, reason: str) -> Check:
    """Return a check that was not run, with the reason."""
    return {"name": name, "status": "not_run", "detail": reason, "metrics": {}, "evidence": False}
