"""The twin level runs a Whisper's twin in GenAI on the CPU, against the float model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from npu_assets.base import files
from npu_assets.base.progress import track
from npu_assets.bundle.results import Check, judge, skip, write_checks
from npu_assets.llm.divergence import kl_divergence
from npu_assets.media.sound import Samples, read_sound
from npu_assets.models.tensors import Floats
from npu_assets.speech.evaluation import CASES, SCORED_RECORDINGS, Case, digest_sound, list_cases
from npu_assets.speech.recordings import choose_for_calibration
from npu_assets.speech.transcriber import load_whisper
from npu_assets.speech.word_errors import measure_word_error_rate
from npu_runner.scoring.tasks import judge_answers
from npu_runner.sessions.whisper import Whisper
from npu_runner.transcription import (
    cut_windows,
    decode_recording,
    force_transcript,
    list_text_tokens,
)

LEVEL = "twin"
_SHOWN_RECORDINGS = 50


def _transcribe(
    model: Whisper, samples: Samples, case: Case, is_scored: bool
) -> tuple[str, Floats]:
    """Return the twin's own transcript, and its logits along the float model's if those count."""
    windows = list(decode_recording(model, samples, keep_logits=is_scored))
    text = model.decode(list_text_tokens(windows, model.prompting))
    first, prompt, tokens = windows[0], case["prompt"], case["tokens"]
    if not is_scored or (first.prompt == prompt and first.tokens[: len(tokens)] == tokens):
        return text, np.array(first.logits[: len(tokens) + 1])
    return text, force_transcript(model.start(cut_windows(samples)[0]), prompt, tokens)


def _check_held_out(cases: Sequence[Case], calibration: Path) -> Check:
    heard = {digest_sound(read_sound(each.path)) for each in choose_for_calibration(calibration)}
    faults = [
        f"{case['name']} was used for calibration. Evaluate on other recordings."
        for case in cases
        if case["sha256"] in heard
    ]
    return judge("held_out_sound", LEVEL, faults, "Calibration heard none of these recordings.")


def _check_quality(
    cases: Sequence[Case], texts: Sequence[str], kl: Floats, same_best: Floats, max_kl: float
) -> Check:
    samples = [
        {"prompt": case["name"], "float": case["text"], "twin": text, "media": case["media"]}
        for case, text in zip(cases, texts, strict=True)
    ]
    metrics: dict[str, Any] = {
        "text_sha256": files.digest(sorted(case["sha256"] for case in cases)),
        "positions": len(kl),
        "kl": float(kl.mean()),
        "max_kl": max_kl,
        "top1": float(same_best.mean()),
        "recordings": len(cases),
        "same_transcripts": sum(sample["float"] == sample["twin"] for sample in samples),
        "samples": samples[:_SHOWN_RECORDINGS],
    }
    found = (
        "Mean KL {kl:.5f} (limit {max_kl}) over {positions} forced tokens; {same_transcripts} of"
        " {recordings} transcripts are the float model's, to the letter."
    ).format(**metrics)
    advice = "Calibrate on recordings more like these, or use the other precision."
    faults = [] if metrics["kl"] <= max_kl else [found, advice]
    return judge("quality", LEVEL, faults, found, metrics=metrics, evidence="twin")


def _check_word_errors(
    cases: Sequence[Case], texts: Sequence[str], max_rise: float | None
) -> Check:
    known = [number for number, case in enumerate(cases) if case["transcript"] is not None]
    if not known:
        reason = "No recording has a transcript. Put each in a .txt file of the same name."
        if max_rise is None:
            return skip("word_errors", LEVEL, reason)
        return judge("word_errors", LEVEL, [f"{reason} Or remove max_wer_rise."], "")
    truths = [cases[number]["transcript"] for number in known]
    own = measure_word_error_rate(truths, [texts[number] for number in known])
    ideal = measure_word_error_rate(truths, [cases[number]["text"] for number in known])
    found = (
        f"The word error rate is {own:.1%}, and {ideal:.1%} in float, on {len(known)} recordings."
    )
    faults = []
    if max_rise is not None and own - ideal > max_rise:
        faults.append(f"{found} That rise is over max_wer_rise ({max_rise}).")
    metrics = {"wer": own, "float_wer": ideal, "recordings": len(known), "max_wer_rise": max_rise}
    return judge("word_errors", LEVEL, faults, found, metrics=metrics)


def _check_tasks(cases: Sequence[Case], texts: Sequence[str], max_drop: float | None) -> Check:
    asked = [number for number, case in enumerate(cases) if case["task"]]
    tasks = [cases[number]["task"] | {"float": cases[number]["text"]} for number in asked]
    found = judge_answers(tasks, [texts[number] for number in asked], max_drop)
    return Check.model_validate({**found, "level": LEVEL, "evidence": None})


def check(
    *,
    twin: Path,
    in_float: Path,
    data: Path | None,
    tasks: Path | None,
    calibration: Path | None,
    max_kl: float,
    max_wer_rise: float | None,
    max_task_drop: float | None,
    output: Path,
) -> None:
    """Write the twin level's checks, for the recordings that `in_float` has transcripts of."""
    model, cases = load_whisper(twin), files.read_json(in_float / CASES)["cases"]
    texts, kl, same_best = [], [], []
    for number, (recording, _) in enumerate(track(list_cases(data, tasks), "Scoring the twin")):
        is_scored = number < SCORED_RECORDINGS
        text, got = _transcribe(model, read_sound(recording.path), cases[number], is_scored)
        texts.append(text)
        if is_scored:
            wanted = np.load(in_float / f"{number}.npy")
            kl.append(kl_divergence(wanted, got))
            same_best.append(wanted.argmax(axis=1) == got.argmax(axis=1))
    checks = [_check_held_out(cases, calibration)] if calibration else []
    checks.append(
        _check_quality(cases, texts, np.concatenate(kl), np.concatenate(same_best), max_kl)
    )
    checks.append(_check_word_errors(cases, texts, max_wer_rise))
    if tasks:
        checks.append(_check_tasks(cases, texts, max_task_drop))
    write_checks(output, checks)
