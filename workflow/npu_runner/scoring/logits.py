"""A bundle's logits are judged against those that its twin recorded."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from npu_runner.results import Check, judge

Logits = NDArray[np.float32]

RECORDED_IMAGES = "images.npz"
DEFAULT_MAX_KL = 0.02
ONE_ROW_ALLOWANCE = 5
"""A limit is for a mean over many rows of logits, so one row may have this many times as much."""

_NEAR_TIE = np.log(2)


@dataclass(frozen=True)
class TwinRecording:
    """This is a short conversation with the twin. Both arrays have a row after each token."""

    prompt: list[int]
    generated: list[int]
    logits: Logits
    float_logits: Logits
    images: dict[str, NDArray[Any]] | None = None
    """For a prompt with a picture: its `places`, the tower's `rows`, and `rope_positions`."""
    first_judged: int = 0
    """`agreement` skips the rows before this one: those up to a reply, or to a picture's end."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the folder that the `record` step wrote."""
        tokens = json.loads((folder / "expected.json").read_bytes())
        logits, float_logits = np.load(folder / "logits.npy"), np.load(folder / "float_logits.npy")
        images = None
        if (folder / RECORDED_IMAGES).exists():
            with np.load(folder / RECORDED_IMAGES) as arrays:
                images = dict(arrays)
        first = tokens.get("first_judged", 0)
        return cls(tokens["prompt"], tokens["generated"], logits, float_logits, images, first)


def _log_softmax(logits: Logits) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def measure_kl(reference: Logits, other: Logits) -> NDArray[np.float64]:
    """Return the KL divergence of `other` from `reference` in nats, for each row of logits."""
    p, q = _log_softmax(reference), _log_softmax(other)
    return np.asarray((np.exp(p) * (p - q)).sum(axis=-1))


def find_logit_faults(rows: Logits) -> list[str]:
    """Describe what makes these logits unusable, such as NaN or constant values."""
    if not np.isfinite(rows).all():
        return ["The logits are not all finite."]
    if not np.ptp(rows, axis=1).all():
        return ["The output is empty: every token has the same logit."]
    if not np.ptp(rows, axis=0).any():
        return ["The logits are the same whatever the input."]
    return []


def judge_agreement(wanted: Logits, got: Logits, prompt_length: int, max_kl: float) -> Check:
    """Hold the prompt graphs' rows, and the token graphs' rows after them, to the twin's."""
    if faults := find_logit_faults(got):
        return judge("agreement", faults, "")
    kl, twin = measure_kl(wanted, got), _log_softmax(wanted)
    chosen = got.argmax(axis=1)
    regret = twin.max(axis=1) - twin[np.arange(len(twin)), chosen]
    metrics = {
        "prompt_kl": float(kl[:prompt_length].mean()),
        "token_kl": float(kl[prompt_length:].mean()),
        "max_kl": max_kl,
        "top1": float((regret == 0).mean()),
    }
    found = (
        "Mean KL from the twin is {prompt_kl:.4f} on the prompt graphs and {token_kl:.4f} on the"
        " token graphs (limit {max_kl}); the best token is the same at {top1:.0%} of positions."
    ).format(**metrics)
    if max(metrics["prompt_kl"], metrics["token_kl"]) > max_kl:
        faults.append(found)
    if regret[prompt_length - 1 :].max() > _NEAR_TIE:
        faults.append("It generates a token that the twin finds less than half as likely.")
    return judge("agreement", faults, found, metrics=metrics, evidence=True)


def add_float_kl(check: Check, recording: TwinRecording, got: Logits) -> None:
    """Add how far `got`, the conversation's last rows, and the twin's are from the float model."""
    if not np.isfinite(got).all():
        return
    in_float = recording.float_logits[-len(got) :]
    own = float(measure_kl(in_float, got).mean())
    twins = float(measure_kl(in_float, recording.logits[-len(got) :]).mean())
    check["metrics"] |= {"float_kl": own, "twin_float_kl": twins}
    check["detail"] += f" From float it is {own:.4f}, where the twin's is {twins:.4f}."
