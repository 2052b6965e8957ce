"""The host starts npu_runner's check scripts, and reads what they report."""

import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from pydantic import BaseModel, Field

from npu_assets.base.isolation import describe_exit
from npu_assets.bundle.results import Check, judge, skip
from npu_assets.config.validation import Evidence
from npu_assets.devices.advice import add_advice
from npu_runner import agent
from npu_runner.checks.harness import NOT_TIMED

AGENT = Path(agent.__file__)
RUNNER = AGENT.parent
SCRIPTS = RUNNER / "scripts"

_LAST_LINES, _LONGEST_QUOTE = 3, 600


class Finding(BaseModel):
    """A finding is a check as a script words it, which cannot know which verdict it earns."""

    name: str
    status: Literal["passed", "failed", "not_run"]
    detail: str
    metrics: dict[str, Any] = Field(default_factory=dict)
    evidence: bool = False


class Run(BaseModel):
    """A run says how one script ended. A `status` of `None` means that its time ran out."""

    status: int | None = 0
    timeout: float | None = None
    finished: bool = True
    checks: list[Finding]
    log: str = ""


def list_runner_files() -> list[Path]:
    """Return the files of npu_runner, all of which go to a device with Python."""
    return sorted(RUNNER.rglob("*.py"))


def quote_last_output(log: str) -> str:
    """Return the end of a program's output, to follow a sentence about its failure."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    said = " | ".join(lines[-_LAST_LINES:])[-_LONGEST_QUOTE:]
    return f" Its last output: {said}" if said else ""


def _explain_unfinished(run: Run) -> str | None:
    if run.finished:
        return None if run.checks else "The check script reported nothing."
    if run.status is None:
        return (
            f"The check did not finish within {run.timeout:g} s and was stopped. Restart the"
            " device if it hangs, or raise its `timeout` if it is only slow."
        )
    return f"The check {describe_exit(run.status)} before it finished.{quote_last_output(run.log)}"


def convert_findings(run: Run, level: str, evidence: Evidence) -> list[Check]:
    """Turn a script's findings into checks of `level`, with a failed one if it did not finish.

    Unless `evidence` is "device", timings are dropped: an emulator's are no device's.
    """
    print(run.log, file=sys.stderr)
    checks = [
        skip(found.name, level, NOT_TIMED)
        if "speed" in found.metrics and evidence != "device" and found.status == "passed"
        else Check(
            **found.model_dump(exclude={"evidence"}),
            level=level,
            evidence=evidence if found.evidence else None,
        )
        for found in run.checks
    ]
    if fault := _explain_unfinished(run):
        checks.append(judge("run", level, [fault], ""))
    for check in checks:
        if evidence != "device":
            check.metrics.pop("speed", None)
        if check.status == "failed":
            check.detail = add_advice(check.detail, run.log)
    return checks


def make_script_command(script: str, bundle: str, recorded: Path | str | None) -> list[str]:
    """Return a check script's command line for a bundle, and its recording if there is one."""
    return [script, bundle, *(["--recorded", str(recorded)] if recorded else [])]


def make_script_flags(emulator: bool, performance_modes: Iterable[str]) -> list[str]:
    """Return the check scripts' flags for the modes to time, and for an emulator."""
    modes = [f"--performance-mode={mode}" for mode in performance_modes]
    return [*modes, "--emulator"] if emulator else modes


def run_on_emulator(
    script: ModuleType,
    bundle: Path,
    recorded: Path | None,
    settings: dict[str, Any],
    scratch: Path,
    evidence: Evidence = "emulated",
    timeout: float | None = None,
    env: Mapping[str, str] | None = None,
) -> list[Check]:
    """Run a device's check script on this host's emulator, with the files where they are.

    The script is given as a module, so that its code counts in the calling step's fingerprint.
    """
    path = str(script.__file__)
    words = make_script_command(path, str(bundle.resolve()), recorded and recorded.resolve())
    words.append("--emulator")
    run = agent.run_script(scratch, words, settings, timeout, dict(env or {}))
    checks = convert_findings(Run.model_validate(run), "emulator", evidence)
    return [check for check in checks if check.name != "speed"]
