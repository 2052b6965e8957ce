"""These checks judge an encoder by its answers, and run the graphs of its shorter lengths."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from npu_assets.base import files, progress
from npu_assets.boards import made_samples
from npu_assets.boards.emulate import find_obstacle
from npu_assets.boards.gates import Gates
from npu_assets.boards.onnx.emulator import measure_sqnr_db
from npu_assets.boards.sample_split import spread_evenly
from npu_assets.bundle.manifest import read_manifest
from npu_assets.bundle.results import Check, judge, skip, write_checks
from npu_assets.encoders.agreement import Answers, compare_answers, measure_least_cosine
from npu_assets.encoders.loading import load_encoder
from npu_runner.encoder.model import Encoder
from npu_runner.encoder.text import Tokens

_NAME = "answers"
_FP16_SAMPLES = 8
_ADVICE = "Calibrate on samples like these, or try `precision: auto` or `fp16`."


class Limits(NamedTuple):
    """These are the entry's limits for the check `answers`."""

    min_agreement: float
    min_cosine: float
    max_accuracy_drop: float | None = None


def _list_answers(encoder: Encoder, samples: Path, chosen: Sequence[int]) -> list[dict[str, Any]]:
    about, steps = files.read_json(samples / made_samples.ABOUT), progress.track(chosen, "judging")
    if "texts" in about:
        return [encoder.answer_text(about["texts"][index]) for index in steps]
    pixels = np.load(samples / made_samples.EVALUATION)["pixel_values"]
    return [encoder.answer_pixels(pixels[index, None], about["sizes"][index]) for index in steps]


def _measure_accuracy(answers: Answers, labels: Sequence[str | None]) -> float:
    pairs = zip(answers, labels, strict=True)
    hits = [answer["labels"][0]["label"] == label for answer, label in pairs if label is not None]
    return sum(hits) / len(hits)


def _measure(
    settings: dict[str, Any], wanted: Answers, found: Answers, labels: Sequence[str | None]
) -> dict[str, Any]:
    unit, decisions = compare_answers(settings, wanted, found)
    metrics: dict[str, Any] = {"unit": unit, "decisions": len(decisions)}
    if decisions:
        metrics["same"] = float(np.mean([decision.is_same for decision in decisions]))
        metrics["agreement"] = float(np.mean([decision.is_acceptable for decision in decisions]))
    if "embedding" in wanted[0]:
        metrics["cosine"] = measure_least_cosine(wanted, found)
    if labelled := sum(label is not None for label in labels):
        metrics["labelled"] = labelled
        metrics["accuracy"] = _measure_accuracy(found, labels)
        metrics["float_accuracy"] = _measure_accuracy(wanted, labels)
    return metrics


def _word_findings(metrics: dict[str, Any]) -> Iterator[str]:
    if "cosine" in metrics:
        yield f"The least cosine to float is {metrics['cosine']:.4f}."
    if "same" in metrics:
        ties = metrics["agreement"] - metrics["same"]
        near = f", and {ties:.1%} are near ties" if ties else ""
        count = f"{metrics['decisions']:,} {metrics['unit']}"
        yield f"Of {count}, {metrics['same']:.1%} are as in float{near}."
    if "accuracy" in metrics:
        yield (
            f"Accuracy on {metrics['labelled']} labelled samples is {metrics['accuracy']:.1%}, and"
            f" {metrics['float_accuracy']:.1%} in float."
        )


def _list_missed_limits(metrics: dict[str, Any], limits: Limits) -> Iterator[str]:
    if not metrics.get("cosine", 1) >= limits.min_cosine:
        yield f"min_cosine ({limits.min_cosine:g})"
    if metrics.get("agreement", 1) < limits.min_agreement:
        yield f"min_agreement ({limits.min_agreement:g})"
    if limits.max_accuracy_drop is None:
        return
    if "accuracy" not in metrics:
        yield "max_accuracy_drop, which needs labelled samples"
    elif round(metrics["float_accuracy"] - metrics["accuracy"], 9) > limits.max_accuracy_drop:
        yield f"max_accuracy_drop ({limits.max_accuracy_drop:g})"


def _judge_answers(
    exported: Path, encoder: Encoder, samples: Path, count: int | None, limits: Limits, level: str
) -> Check:
    about = files.read_json(samples / made_samples.ABOUT)
    chosen = spread_evenly(range(len(about["labels"])), count or len(about["labels"]))
    wanted, found = (_list_answers(each, samples, chosen) for each in (Encoder(exported), encoder))
    indices = (about["labels"][index] for index in chosen)
    labels = [None if index is None else encoder.settings["labels"][index] for index in indices]
    metrics = _measure(encoder.settings, wanted, found, labels)
    findings, on = " ".join(_word_findings(metrics)), f"{len(chosen)} {about['origin']}"
    missed = " and ".join(_list_missed_limits(metrics, limits))
    if not (findings or missed):
        cause = f"There are no {metrics['unit']} to compare in {on}."
        return skip(_NAME, level, f"{cause} Give samples that have some as validation.data.")
    detail = f"{findings} That is on {on}."
    if level == "twin" and about["built_in_calibration"]:
        detail += f" It was calibrated on {about['built_in_calibration']}, not on your own samples."
    content = f"{files.sha256(samples / made_samples.EVALUATION)} {chosen} {labels}"
    metrics |= {
        "findings": findings,
        "samples_sha256": hashlib.sha256(content.encode()).hexdigest(),
    }
    faults = [f"{detail} That misses {missed}. {_ADVICE}"] if missed else []
    evidence = "twin" if level == "twin" else None
    return judge(_NAME, level, faults, detail, metrics=metrics, evidence=evidence)


def check_twin(*, exported: Path, twin: Path, samples: Path, limits: Limits, output: Path) -> None:
    """Compare the quantised model's answers with the float model's, on the CPU."""
    write_checks(output, [_judge_answers(exported, Encoder(twin), samples, None, limits, "twin")])


def _check_lengths(exported: Path, encoder: Encoder, samples: Path, least_db: float) -> Check:
    """Run each shorter graph on the longest sample, cut or repeated to just fill it."""
    texts = max(files.read_json(samples / made_samples.ABOUT)["texts"], key=lambda t: len(str(t)))
    floats, ratios = Encoder(exported), {}
    for graph in encoder.settings["compiled"][:-1]:
        repeats = math.ceil(graph["length"] / len(encoder.tokenize(texts).encoding)) + 1
        encoding = encoder.tokenize([" ".join([text] * repeats) for text in texts]).encoding
        encoding.truncate(graph["length"])
        tokens = Tokens(encoding, 0)
        wanted = floats.run_tokens(tokens)
        ratios[graph["file"]] = round(measure_sqnr_db(wanted, encoder.run_tokens(tokens)), 1)
    faults = [
        f"{file} has {ratio} dB against the float model, under {least_db:g}. {_ADVICE}"
        for file, ratio in ratios.items()
        if not ratio >= least_db
    ]
    said = ", ".join(f"{file} has {ratio} dB" for file, ratio in ratios.items())
    success = f"On the emulator, {said} against the float model, on one text."
    return judge("lengths", "emulator", faults, success, metrics={"sqnr_db": ratios})


def check_emulated(
    *,
    exported: Path,
    bundle: Path,
    samples: Path,
    count: int | None = None,
    limits: Limits,
    gates: Gates,
    output: Path,
) -> None:
    """Run each shorter length. Judge the answers of an fp16 model, which no CPU can stand for."""
    manifest = read_manifest(bundle)
    if reason := find_obstacle(manifest):
        write_checks(output, [skip(_NAME, "emulator", reason)])
        return
    encoder, precision, checks = load_encoder(bundle), manifest.settings["precision"], []
    if len(encoder.settings["compiled"]) > 1:
        checks.append(_check_lengths(exported, encoder, samples, gates.get_min_sqnr_db(precision)))
    if precision == "fp16":
        count = count or _FP16_SAMPLES
        checks.append(_judge_answers(exported, encoder, samples, count, limits, "emulator"))
    write_checks(output, checks)
