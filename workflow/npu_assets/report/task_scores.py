"""Finding a task score that is poor enough to lead the report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from npu_assets.bundle.headline import find_task_checks, format_task_score
from npu_assets.bundle.results import Check

_LEAST_GOOD_PERCENT = 80
_POOR_DROP_POINTS = 10


@dataclass(frozen=True)
class PoorScore:
    """This words a poor task score, with who earned it and the answers that were wrong."""

    author: str
    summary: str
    wrong: Sequence[Mapping[str, Any]]
    """First those that the float model got right."""


def _is_poor(check: Check) -> bool:
    percent = round(100 * check.metrics["quantized"], 6)
    float_percent = round(100 * check.metrics.get("float", 0), 6)
    has_dropped = float_percent - percent >= _POOR_DROP_POINTS
    return check.status == "failed" or percent < _LEAST_GOOD_PERCENT or has_dropped


def find_poor_score(checks: Sequence[Check]) -> PoorScore | None:
    """Return the worst poor score, of the twin's and the devices', if there is one."""
    poor = [check for check in find_task_checks(checks) if _is_poor(check)]
    if not poor:
        return None
    worst = min(poor, key=lambda check: check.metrics["quantized"])
    tasks, device = worst.metrics, worst.name.rpartition("/")[0]
    summary = f"{format_task_score(tasks, 'quantized')} right ({tasks['quantized']:.0%})"
    if device:
        summary += f" on {device}"
    if "float" in tasks:
        summary += f"; the float model gets {format_task_score(tasks, 'float')}"
    wrong = [row for row in tasks["cases"] if not row["quantized_right"]]
    wrong.sort(key=lambda row: not row.get("float_right"))
    return PoorScore(device or "quantised twin", summary, wrong)
