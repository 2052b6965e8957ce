"""The results of a bundle's checks add up to one verdict."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import BaseModel, Field

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.formats import read_versioned
from npu_assets.base.migrations import migrate_report
from npu_assets.bundle.manifest import MANIFEST
from npu_assets.bundle.ownership import replacing
from npu_assets.config.validation import Evidence

WHOLE_MODEL = "whole_model"
"""A check of this name says which graphs the emulator left out. It then earns no verdict."""

_STRENGTH: tuple[Evidence, ...] = get_args(Evidence)
_LEVELS = ("structure", "twin", "emulator", "device")
_MAX_FAULTS_SHOWN = 5
_REMEDY = "Delete it, and run the build again."


class Check(BaseModel):
    """A check has this outcome, in `validation.json` too."""

    name: str
    """The check's name."""
    level: str
    """`structure`, `twin`, `emulator` or `device`. It is `build` for a fault before the checks, and
    `policy` for a verdict below `validation.require`."""
    status: Literal["passed", "failed", "not_run", "warning"]
    """`passed`, `failed`, `not_run`, or `warning` for a fault that does not stop publishing."""
    detail: str
    """What was found, in words."""
    metrics: dict[str, Any] = Field(default_factory=dict)
    """The figures that were measured."""
    evidence: Evidence | None = None
    """The verdict that this check earns by passing."""


class Results(BaseModel):
    """Results are the checks that one step writes."""

    format_version: int = 2
    checks: list[Check]


class Report(BaseModel):
    """A report is the content of validation.json."""

    format_version: int = 2
    verdict: Evidence | Literal["failed"]
    manifest_sha256: str | None = None
    """Identifies the bundle that was checked."""
    estimated_speed: list[dict[str, Any]] = Field(default_factory=list)
    """For each context that published figures cover. It is left out where there is none."""
    checks: list[Check]


def judge(name: str, level: str, faults: Sequence[str], success: str, **fields: Any) -> Check:
    """Return a check that fails with `faults`, or else passes with the words `success`."""
    if not faults:
        return Check(name=name, level=level, status="passed", detail=success, **fields)
    more = len(faults) - _MAX_FAULTS_SHOWN
    detail = " ".join(faults[:_MAX_FAULTS_SHOWN]) + (f" And {more} more." if more > 0 else "")
    return Check(name=name, level=level, status="failed", detail=detail, **fields)


def skip(name: str, level: str, reason: str) -> Check:
    """Return a check that was left out for `reason`."""
    return Check(name=name, level=level, status="not_run", detail=reason)


def write_checks(path: Path, checks: Iterable[Check]) -> None:
    """Write the result of a check step."""
    files.write_json(path, Results(checks=list(checks)).model_dump(mode="json"))


def read_checks(path: Path) -> list[Check]:
    """Read the checks of any file that lists some, a report included."""
    return read_versioned(path, Results, _REMEDY, migrate_report).checks


def read_report(path: Path) -> Report:
    """Read a validation.json of any release."""
    return read_versioned(path, Report, _REMEDY, migrate_report)


def has_failure(path: Path) -> bool:
    """Tell whether a file of checks holds a failed one, or cannot be read."""
    try:
        return any(check.status == "failed" for check in read_checks(path))
    except BuildError:
        return True


def decide_verdict(checks: Sequence[Check]) -> Evidence | Literal["failed"]:
    """Return the strongest evidence that the checks earn, or `failed` if any of them failed."""
    if any(check.status == "failed" for check in checks):
        return "failed"
    if any(check.name == WHOLE_MODEL for check in checks):
        checks = [check for check in checks if check.level != "emulator"]
    earned = [check.evidence for check in checks if check.status == "passed" and check.evidence]
    return max(earned, key=_STRENGTH.index, default="structure-only")


def _write_report(path: Path, checks: list[Check], **fields: Any) -> None:
    report = Report(verdict=decide_verdict(checks), checks=checks, **fields)
    unknown = None if report.estimated_speed else {"estimated_speed"}
    files.write_json(path, report.model_dump(mode="json", exclude=unknown))


def summarize(
    *,
    bundle: Path,
    results: list[Path],
    skipped: dict[str, str],
    require: Evidence,
    speed: Path | None = None,
    output: Path,
) -> None:
    """Write validation.json. `skipped` says why each level with no result was left out."""
    checks = [check for path in results for check in read_checks(path)]
    checks += (skip(level, level, reason) for level, reason in skipped.items())
    checks.sort(key=lambda check: _LEVELS.index(check.level))
    earned = decide_verdict(checks)
    if earned != "failed" and _STRENGTH.index(earned) < _STRENGTH.index(require):
        fault = (
            f"validation.require asks for '{require}', but the strongest evidence is '{earned}'."
            " Lower it, or enable the level that earns it."
        )
        checks.append(judge("required_evidence", "policy", [fault], ""))
    estimated = files.read_json(speed)["speed"] if speed else []
    _write_report(
        output, checks, manifest_sha256=files.sha256(bundle / MANIFEST), estimated_speed=estimated
    )


def write_unbuilt(report: Path, cause: str) -> None:
    """Replace `report` after a build that failed before its checks, so that none is stale."""
    with replacing(report) as draft:
        _write_report(draft, [judge("build", "build", [cause], "")])
