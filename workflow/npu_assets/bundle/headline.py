"""What a report comes to, in a sentence or two of numbers."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from npu_assets.bundle.results import Check, Report

MEANING = {
    "structure-only": "Nothing has run: only a device can confirm the result.",
    "twin": "The quantised graphs passed on the CPU; no NPU kernel has run.",
    "emulated-recompile": (
        "Its graphs, compiled without weight sharing, passed on the emulator, not on a device."
    ),
    "emulated": "The shipped bytes passed on the emulator, not on a device.",
    "device": "The shipped bytes passed on a device.",
    "failed": "Nothing was published.",
}
_AFTER_FIRST_LAYERS = {
    "structure-only": "Only the first layers have run, on the emulator.",
    "twin": "The quantised graphs passed on the CPU, and the first layers on the emulator.",
}


def get_metrics(checks: Sequence[Check], level: str, name: str) -> Mapping[str, Any]:
    """Return the metrics of the named check, which are empty if there is no such check."""
    return next((c.metrics for c in checks if (c.level, c.name) == (level, name)), {})


def explain_verdict(report: Report) -> str:
    """Say in a sentence what the report's verdict shows, and what it does not."""
    has_begun = any(c.name.endswith("first_layers") and c.status == "passed" for c in report.checks)
    return str((MEANING | (_AFTER_FIRST_LAYERS if has_begun else {}))[report.verdict])


def find_task_checks(checks: Sequence[Check]) -> list[Check]:
    """Return the checks that scored the user's tasks: the twin's, then each device's."""
    return [c for c in checks if c.name.rpartition("/")[2] == "tasks" and c.metrics]


def format_task_score(tasks: Mapping[str, Any], side: str) -> str:
    """Word the task score of `side`, "quantized" or "float", as in "17 of 20"."""
    return f"{round(tasks[side] * tasks['count'])} of {tasks['count']}"


def choose_board_metrics(checks: Sequence[Check]) -> Mapping[str, Any]:
    """Return the metrics of the emulator, or of the CPU where it ran more fresh samples."""
    emulated = get_metrics(checks, "emulator", "agreement")
    on_cpu = get_metrics(checks, "emulator", "all_samples")
    return on_cpu if on_cpu.get("sample_count", 0) > emulated.get("sample_count", 0) else emulated


def find_answer_metrics(checks: Sequence[Check]) -> Mapping[str, Any]:
    """Return an encoder's figures for its task: the twin's, or at fp16 the emulator's."""
    return next((c.metrics for c in checks if c.name == "answers" and "unit" in c.metrics), {})


def find_worst_sqnr(metrics: Mapping[str, Any]) -> float | None:
    """Return the SQNR of a check's worst output, in dB."""
    return min((db for db in metrics.get("sqnr_db", {}).values() if db is not None), default=None)


def _list_board_findings(checks: Sequence[Check], emulated: Mapping[str, Any]) -> Iterator[str]:
    figures = choose_board_metrics(checks) or emulated
    if (ratio := find_worst_sqnr(figures)) is not None:
        same = f", top-1 agreement {figures['top1']:.1%}" if figures.get("min_top1") else ""
        yield f"The worst output's signal-to-noise ratio is {ratio:.1f} dB{same}."
    if equal := figures.get("equal"):
        ties = " or near ties" if figures.get("counts_near_ties", True) else ""
        yield f"Of the worst output's labels, {min(equal.values()):.1%} are equal{ties}."
    if any(check.metrics.get("by_spread") is False for check in checks):
        yield "The inputs were random, since the entry gives no samples."
    elif "origin" in figures:
        where = "" if figures is emulated else " the quantised model on the CPU,"
        yield f"That is{where} on {figures['sample_count']} {figures['origin']}."
        if where and (ratio := find_worst_sqnr(emulated)) is not None:
            yield f"The emulator has {ratio:.1f} dB on {emulated['sample_count']} of them."


def _list_findings(checks: Sequence[Check]) -> Iterator[str]:
    quality = get_metrics(checks, "twin", "quality")
    if quality.get("kl") is not None:
        yield f"Against float: KL {quality['kl']:.4f}, top-1 agreement {quality['top1']:.1%}."
    if errors := get_metrics(checks, "twin", "word_errors"):
        yield f"Word error rate: {errors['wer']:.1%}, and {errors['float_wer']:.1%} in float."
    for check in find_task_checks(checks):
        tasks, device = check.metrics, check.name.rpartition("/")[0]
        ideal = f", and {format_task_score(tasks, 'float')} in float" if "float" in tasks else ""
        where = f" on {device}" if device else ""
        yield f"Tasks{where}: {format_task_score(tasks, 'quantized')} right{ideal}."
    whole = get_metrics(checks, "emulator", "agreement")
    whole = whole or get_metrics(checks, "emulator", "genie_agreement")
    if whole.get("float_kl"):
        yield (
            f"On one prompt the emulator is KL {whole['float_kl']:.4f} from float, and the twin"
            f" {whole['twin_float_kl']:.4f}."
        )
    first = get_metrics(checks, "emulator", "first_layers")
    if first.get("float_sqnr_db"):
        yield (
            f"In the first layers the emulator is {first['float_sqnr_db']:.1f} dB from float, and"
            f" the twin {first['twin_float_sqnr_db']:.1f} dB."
        )
    yield from _list_board_findings(checks, whole)
    if findings := find_answer_metrics(checks).get("findings"):
        yield findings


def summarize_findings(report: Report) -> str:
    """Sum up the report's measured accuracy in a few sentences."""
    return " ".join(_list_findings(report.checks))
