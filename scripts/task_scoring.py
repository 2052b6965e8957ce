"""Scoring a user's tasks. The host and the device share this, so both judge alike."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from device_support import Check, judged
from numpy.typing import NDArray

Case = Mapping[str, Any]
"""`line`, `prompt`, `digest` and `tokens`; `max_tokens` with `contains` or `equals`, or `choices`,
`choice_tokens` and `answer`; and `float`, the float model's answer, where there is one."""
Rows = Callable[[Sequence[int], Sequence[int]], NDArray[np.float32]]
"""The logits after a prompt, and after each of some more tokens."""

_Z = 1.96
_LINES_SHOWN = 8


def likeliest(case: Case, rows: Rows) -> str:
    """The choice whose tokens, all together, are likeliest after the prompt.

    One that begins another, as 1 begins 10, gives up the chance of going on to that other.
    """
    scored: dict[tuple[int, ...], NDArray[np.float64]] = {}
    sums = []
    for tokens in case["choice_tokens"]:
        if (start := tuple(tokens[:-1])) not in scored:
            logits = rows(case["tokens"], start).astype(np.float64)
            scored[start] = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        sums.append(scored[start][np.arange(len(tokens)), tokens].sum())
    chances, spelled = np.exp(np.array(sums) - max(sums)), case["choice_tokens"]
    for longer in sorted(range(len(sums)), key=lambda n: -len(spelled[n])):
        for number, tokens in enumerate(spelled):
            if tokens == spelled[longer][:-1][: len(tokens)]:
                chances[number] -= chances[longer]
    return str(case["choices"][int(np.argmax(chances))])


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def is_right(case: Case, answer: str) -> bool:
    """Return whether an answer is the case's choice, or equals or contains its text."""
    if "choices" in case:
        return bool(answer == case["answer"])
    if "equals" in case:
        return _plain(answer) == _plain(case["equals"])
    return _plain(case["contains"]) in _plain(answer)


def interval(right: int, count: int) -> list[float]:
    """Wilson's 95 % interval for a share."""
    spread = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4)
    return [
        round((right + _Z**2 / 2 + side) / (count + _Z**2), 4) + 0 for side in (-spread, spread)
    ]


def _row(case: Case, answer: str) -> dict[str, Any]:
    expected = next(case[key] for key in ("contains", "equals", "answer") if key in case)
    row = {"line": case["line"], "prompt": case["prompt"], "expected": expected}
    answers = {"float": case["float"]} if "float" in case else {}
    for side, text in (answers | {"quantized": answer}).items():
        row |= {side: text, f"{side}_right": is_right(case, text)}
    return row


def scored(cases: Sequence[Case], answers: Sequence[str], max_drop: float | None) -> Check:
    """Only a loss against the float model can fail."""
    rows, count = [_row(*pair) for pair in zip(cases, answers, strict=True)], len(cases)
    metrics: dict[str, Any] = {"count": count, "max_task_drop": max_drop}
    if all("digest" in case for case in cases):
        digests = " ".join(sorted(case["digest"] for case in cases))
        metrics["tasks_sha256"] = hashlib.sha256(digests.encode()).hexdigest()
    right, told = {}, {}
    for side in (side for side in ("float", "quantized") if side in rows[0]):
        right[side] = sum(row[f"{side}_right"] for row in rows)
        low, high = metrics[f"{side}_interval"] = interval(right[side], count)
        metrics[side] = right[side] / count
        told[side] = f"{right[side]} of {count} (95% interval {low:.0%} to {high:.0%})"
    if "float" not in right:
        said = f"Right: {told['quantized']}. There is no float model to hold that against."
        return judged("tasks", [], said, metrics=metrics | {"cases": rows})
    changed = [row for row in rows if row["float_right"] != row["quantized_right"]]
    lost = [str(row["line"]) for row in changed if row["float_right"]]
    lines = ", ".join(lost[:_LINES_SHOWN]) + (", …" if lost[_LINES_SHOWN:] else "")
    said = (
        f"Right: {told['quantized']}, against {told['float']} in float. Lost {len(lost)}"
        f"{f' (line {lines})' if lost else ''} and gained {len(changed) - len(lost)}"
    )
    drop = (right["float"] - right["quantized"]) / count
    fault = (
        f"{said}: a drop of {drop:.3g}, over max_task_drop ({max_drop}). Use more bits if there"
        " are any, calibrate on chats like these, or raise the limit."
    )
    limit = "max_task_drop sets no limit" if max_drop is None else f"max_task_drop is {max_drop}"
    faults = [fault] if max_drop is not None and drop > max_drop else []
    metrics |= {"changed": changed, "cases": rows}
    return judged("tasks", faults, f"{said}; {limit}.", metrics=metrics)
