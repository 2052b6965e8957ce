"""A model's answers to the user's tasks are scored beside the float model's."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npu_runner.constraint import Constraint
from npu_runner.results import Check, judge
from npu_runner.scoring.replies import describe_expected, is_right_reply

Case = Mapping[str, Any]
"""A case is a tokenised task, with its `line`, `prompt`, `digest` and `tokens`.

It also has `max_tokens` with judging keys and any `constraint`, or else `choices`, `choice_tokens`
and `answer`. Where there is a float model, `float` is that model's answer.
"""
ScoreReply = Callable[[Sequence[int], Sequence[int]], NDArray[np.float32]]
"""Such a function returns the logits after a prompt, and after each token of a reply."""

_Z = 1.96
_LINES_SHOWN = 8


def pick_choice(case: Case, score_reply: ScoreReply) -> str:
    """Return the choice whose tokens, all together, are likeliest after the prompt.

    One that begins another, as 1 begins 10, gives up the chance of going on to that other.
    """
    choices = case["choice_tokens"]
    log_probabilities: dict[tuple[int, ...], NDArray[np.float64]] = {}
    sums = []
    for tokens in choices:
        start = tuple(tokens[:-1])
        if start not in log_probabilities:
            logits = score_reply(case["tokens"], start).astype(np.float64)
            log_probabilities[start] = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        sums.append(log_probabilities[start][np.arange(len(tokens)), tokens].sum())
    chances = np.exp(np.array(sums) - max(sums))
    for longer in sorted(range(len(choices)), key=lambda n: -len(choices[n])):
        for number, tokens in enumerate(choices):
            if tokens == choices[longer][:-1][: len(tokens)]:
                chances[number] -= chances[longer]
    return str(case["choices"][int(np.argmax(chances))])


def read_constraint(case: Case) -> Constraint | None:
    """Return what the case's reply is held to while it is decoded, if anything."""
    return Constraint(*case["constraint"]) if "constraint" in case else None


def is_right(case: Case, answer: str) -> bool:
    """Return whether an answer is the case's choice, or a reply that satisfies it."""
    if "choices" in case:
        return bool(answer == case["answer"])
    return is_right_reply(case, answer)


def compute_wilson_interval(right: int, count: int) -> list[float]:
    """Return Wilson's 95% confidence interval for `right` answers out of `count`."""
    spread = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4)
    ends = ((right + _Z**2 / 2 + side) / (count + _Z**2) for side in (-spread, spread))
    return [abs(round(end, 4)) for end in ends]  # rounding can leave -0.0


def _describe_case(case: Case, answer: str) -> dict[str, Any]:
    expected = case["answer"] if "choices" in case else describe_expected(case)
    row = {"line": case["line"], "prompt": case["prompt"], "expected": expected}
    answers = {"float": case["float"]} if "float" in case else {}
    for side, text in (answers | {"quantized": answer}).items():
        row |= {side: text, f"{side}_right": is_right(case, text)}
    return row


def _describe_changes(changed: Sequence[Mapping[str, Any]]) -> str:
    lost = [str(row["line"]) for row in changed if row["float_right"]]
    lines = ", ".join(lost[:_LINES_SHOWN])
    if len(lost) > _LINES_SHOWN:
        lines += ", …"
    where = f" (line {lines})" if lost else ""
    return f"Lost {len(lost)}{where} and gained {len(changed) - len(lost)}"


def judge_answers(cases: Sequence[Case], answers: Sequence[str], max_drop: float | None) -> Check:
    """Score an answer to each case. Only a loss against the float model can fail the check."""
    rows = [_describe_case(*pair) for pair in zip(cases, answers, strict=True)]
    count = len(cases)
    digests = " ".join(sorted(case["digest"] for case in cases))
    metrics: dict[str, Any] = {
        "count": count,
        "max_task_drop": max_drop,
        "tasks_sha256": hashlib.sha256(digests.encode()).hexdigest(),
    }
    right, told = {}, {}
    for side in (side for side in ("float", "quantized") if side in rows[0]):
        right[side] = sum(row[f"{side}_right"] for row in rows)
        low, high = compute_wilson_interval(right[side], count)
        metrics |= {f"{side}_interval": [low, high], side: right[side] / count}
        told[side] = f"{right[side]} of {count} (95% interval {low:.0%} to {high:.0%})"
    if "float" not in right:
        said = f"Right: {told['quantized']}. There is no float model to hold that against."
        return judge("tasks", [], said, metrics=metrics | {"cases": rows})
    changed = [row for row in rows if row["float_right"] != row["quantized_right"]]
    changes = _describe_changes(changed)
    said = f"Right: {told['quantized']}, against {told['float']} in float. {changes}"
    drop = (right["float"] - right["quantized"]) / count
    fault = (
        f"{said}: a drop of {drop:.3g}, over max_task_drop ({max_drop}). Use more bits if there"
        " are any, calibrate on chats like these, or raise the limit."
    )
    limit = "max_task_drop sets no limit" if max_drop is None else f"max_task_drop is {max_drop}"
    faults = [fault] if max_drop is not None and drop > max_drop else []
    metrics |= {"changed": changed, "cases": rows}
    return judge("tasks", faults, f"{said}; {limit}.", metrics=metrics)
