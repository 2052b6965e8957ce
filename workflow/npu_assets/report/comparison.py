"""Built entries side by side, from their reports and manifests."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.bundle.headline import (
    choose_board_metrics,
    find_answer_metrics,
    find_task_checks,
    find_worst_sqnr,
    get_metrics,
)
from npu_assets.bundle.manifest import MANIFEST, read_manifest
from npu_assets.bundle.results import read_report
from npu_assets.report import figures
from npu_assets.report.comparability import MEASURES, Measure, explain, find_outsiders
from npu_assets.report.html import write_html

_MARGIN = 0.08  # of the plot's span, around its points
_PERPLEXITY_TOLERANCE = 1e-5  # float32 rounding, which differs between hosts


@dataclass
class Build:
    """A build's figures are what a comparison shows of it.

    One that is not known is `None`. A bundle that failed its checks has no size.
    """

    name: str
    verdict: str
    chip: str | None = None
    precision: str | None = None
    context: int | None = None
    bundle_mb: float | None = None
    memory_mb: float | None = None
    bits: float | None = None
    kl: float | None = None
    top1: float | None = None
    sqnr_db: float | None = None
    """For a board model: its worst output on the emulator."""
    task_score: float | None = None
    task_interval: list[float] | None = None
    task_count: int | None = None
    float_task_score: float | None = None
    tokens_per_s: float | None = None
    """The best that a device measured."""
    estimated_tokens_per_s: float | None = None
    """For Qualcomm's runtime, at the longest context."""
    tasks: list[dict[str, Any]] = field(default_factory=list)
    positions: int | None = None
    float_perplexity: float | None = None
    """These two are of the text behind `kl`."""
    text_sha256: str | None = None
    samples_sha256: str | None = None
    tasks_sha256: str | None = None
    """These three identify the data behind `kl`, `sqnr_db` and `task_score`."""
    emulator_sqnr_db: float | None = None
    emulator_samples_sha256: str | None = None
    """These two are of the emulator's few samples, where `sqnr_db` may be of all on the CPU."""
    agreement: float | None = None
    """For an encoder: the share of its decisions that are the float model's."""
    cosine: float | None = None
    accuracy: float | None = None
    float_accuracy: float | None = None
    answers_sha256: str | None = None
    """This identifies the samples behind the last four."""
    not_compared: dict[str, str] = field(default_factory=dict)
    """For each figure that is left out for having been measured on other data: why, and the fix."""


def read_build(name: str) -> Build:
    """Gather a built entry's figures from its report, and from the manifest that it checked."""
    path, bundle = Path("reports", name, "validation.json"), Path("assets", name)
    if not path.is_file():
        raise BuildError(f"{name} has no report here. Build it first: snakemake --cores 4 {bundle}")
    report = read_report(path)
    checks, build = report.checks, Build(name, report.verdict)
    if (bundle / MANIFEST).is_file() and files.sha256(bundle / MANIFEST) == report.manifest_sha256:
        manifest = read_manifest(bundle)
        build.chip, build.precision = manifest.chip.name, manifest.settings.get("precision")
        build.context = manifest.model.get("context_length")
        build.bundle_mb = round(sum(record.bytes for record in manifest.files.values()) / 1e6, 2)
    if total := get_metrics(checks, "structure", "memory").get("total_bytes"):
        build.memory_mb = round(total / 1e6, 2)
    build.bits = get_metrics(checks, "structure", "traffic").get("bits_per_weight")
    quality = get_metrics(checks, "twin", "quality")
    build.kl, build.top1 = quality.get("kl"), quality.get("top1")
    build.positions = quality.get("positions")
    build.float_perplexity = quality.get("float_perplexity")
    build.text_sha256 = quality.get("text_sha256")
    agreement = choose_board_metrics(checks)
    build.samples_sha256 = agreement.get("samples_sha256")
    build.sqnr_db = find_worst_sqnr(agreement)
    emulated = get_metrics(checks, "emulator", "agreement")
    build.emulator_sqnr_db = find_worst_sqnr(emulated)
    build.emulator_samples_sha256 = emulated.get("samples_sha256")
    answers = find_answer_metrics(checks)
    build.agreement, build.cosine = answers.get("same"), answers.get("cosine")
    build.accuracy, build.float_accuracy = answers.get("accuracy"), answers.get("float_accuracy")
    build.answers_sha256 = answers.get("samples_sha256")
    tasks = next((check.metrics for check in find_task_checks(checks)), {})
    build.task_score, build.float_task_score = tasks.get("quantized"), tasks.get("float")
    build.task_interval, build.task_count = tasks.get("quantized_interval"), tasks.get("count")
    build.tasks, build.tasks_sha256 = tasks.get("cases", []), tasks.get("tasks_sha256")
    rates = (row.get("tokens_per_s") for *_, rows in figures.chart_speeds(checks) for row in rows)
    build.tokens_per_s = max(filter(None, rates), default=None)
    estimated = {row.get("context"): row["tokens_per_s"] for row in report.estimated_speed}
    build.estimated_tokens_per_s = estimated.get(build.context)
    return build


def _shows_same_data(measure: Measure, one: Build, other: Build) -> bool:
    """Tell whether two reports show, without a digest, that they were measured on the same data."""
    if measure.data == "tasks":
        ours, theirs = (
            Counter((row["prompt"], row["expected"]) for row in build.tasks)
            for build in (one, other)
        )
        return bool(ours) and ours == theirs
    if measure.data == "text" and one.float_perplexity and other.float_perplexity:
        return one.positions == other.positions and math.isclose(
            one.float_perplexity, other.float_perplexity, rel_tol=_PERPLEXITY_TOLERANCE
        )
    return False


def _identify_data(measure: Measure, builds: Sequence[Build]) -> dict[str, str | None]:
    """Return a key for the data of each build that was measured, or None where it is unknown.

    Reports of earlier releases have no digest, so they take the key of a report that they match.
    """
    measured = [build for build in builds if getattr(build, measure.figures[0]) is not None]
    keys: dict[str, str | None] = {build.name: getattr(build, measure.digest) for build in measured}
    for build in measured:
        if keys[build.name]:
            continue
        others = (other for other in measured if other is not build)
        matching = [keys[other.name] for other in others if _shows_same_data(measure, build, other)]
        if matching:
            keys[build.name] = next(filter(None, matching), build.name)
    return keys


def _choose_shared_samples(builds: Sequence[Build]) -> Sequence[Build]:
    """Take the emulator's SQNR for every build, if more of them then share their samples.

    Only a model that the build quantised is also run on the CPU, so an fp16 one shares no others.
    """
    measured = [build for build in builds if build.sqnr_db is not None]
    apart = find_outsiders({build.name: build.samples_sha256 for build in measured})
    on_emulator = find_outsiders({build.name: build.emulator_samples_sha256 for build in measured})
    has_all = all(build.emulator_sqnr_db is not None for build in measured)
    if not has_all or len(on_emulator) >= len(apart):
        return builds
    return [
        replace(build, sqnr_db=build.emulator_sqnr_db, samples_sha256=build.emulator_samples_sha256)
        for build in builds
    ]


def keep_comparable(builds: Sequence[Build]) -> list[Build]:
    """Return the builds without those figures that were not measured on the same data."""
    builds = _choose_shared_samples(builds)
    kept = {build.name: build for build in builds}
    for measure in MEASURES:
        digests = _identify_data(measure, builds)
        outsiders = find_outsiders(digests)
        for name in outsiders:
            reasons = dict.fromkeys(measure.figures, explain(measure, digests, outsiders))
            blanks: dict[str, Any] = dict.fromkeys(measure.figures)
            kept[name] = replace(
                kept[name], **blanks, not_compared=kept[name].not_compared | reasons
            )
    return list(kept.values())


def list_caveats(builds: Sequence[Build]) -> list[str]:
    """Return each reason why figures are left out, once."""
    return list(dict.fromkeys(why for build in builds for why in build.not_compared.values()))


_ROWS = {
    "Verdict": ("verdict", "{}"),
    "Chip": ("chip", "{}"),
    "Precision": ("precision", "{}"),
    "Context": ("context", "{}"),
    "Size, MB": ("bundle_mb", "{:,.1f}"),
    "Memory, MB": ("memory_mb", "{:,.1f}"),
    "Bits a weight": ("bits", "{:.2f}"),
    "KL from float": ("kl", "{:.4f}"),
    "Top-1 agreement": ("top1", "{:.1%}"),
    "Signal to noise, dB": ("sqnr_db", "{:.1f}"),
    "Answers as in float": ("agreement", "{:.1%}"),
    "Least cosine to float": ("cosine", "{:.4f}"),
    "Accuracy": ("accuracy", "{:.1%}"),
    "Accuracy in float": ("float_accuracy", "{:.1%}"),
    "Tasks": ("task_count", "{}"),
    "Task score": ("task_score", "{:.0%}"),
    "Its 95% interval": ("task_interval", "{0[0]:.0%} to {0[1]:.0%}"),
    "Task score in float": ("float_task_score", "{:.0%}"),
    "Tokens/s, measured": ("tokens_per_s", "{:.1f}"),
    "Tokens/s, estimate for Qualcomm's runtime": ("estimated_tokens_per_s", "{:.1f}"),
}


def _format_cell(build: Build, key: str, form: str) -> str:
    if key in build.not_compared:
        return "not comparable"
    value = getattr(build, key)
    return "-" if value is None else form.format(value)


def make_table_rows(builds: Sequence[Build]) -> Iterator[list[str]]:
    """Yield a row for each figure that any build has, and one for speed in any case."""
    for title, (key, form) in _ROWS.items():
        cells = [_format_cell(build, key, form) for build in builds]
        if any(cell != "-" for cell in cells) or key == "tokens_per_s":
            yield [title, *cells]


def find_differing_answers(
    builds: Sequence[Build],
) -> list[tuple[dict[str, Any], list[tuple[str, str, bool]]]]:
    """Return each task that the builds answer differently, with each build's answer.

    Tasks that some got right and others wrong come first.
    """
    asked: dict[object, list[tuple[str, dict[str, Any]]]] = {}
    for build in builds:
        repeats: Counter[object] = Counter()
        for row in build.tasks:
            question = row["prompt"], row["expected"]
            repeats[question] += 1
            asked.setdefault((question, repeats[question]), []).append((build.name, row))
    found = [
        (rows[0][1], [(name, row["quantized"], row["quantized_right"]) for name, row in rows])
        for rows in asked.values()
        if len({row["quantized"] for _, row in rows}) > 1
    ]
    return sorted(found, key=lambda task: len({is_right for *_, is_right in task[1]}) == 1)


def _lay_out_plot(
    builds: Sequence[Build], key: str, title: str, form: str
) -> dict[str, Any] | None:
    """Lay out a scatter plot of `key` against size, in percent of axes that start at zero."""
    points = [
        (number, size, value)
        for number, build in enumerate(builds, 1)
        if (size := build.bundle_mb) and (value := getattr(build, key)) is not None
    ]
    if not points:
        return None
    x_max = max(1e-9, *(x for _, x, _ in points)) * (1 + _MARGIN)
    y_max = max(1e-9, *(y for _, _, y in points)) * (1 + _MARGIN)
    if key == "task_score":
        y_max = 1
    return {
        "title": title,
        "points": [(n, round(100 * x / x_max, 1), round(100 * y / y_max, 1)) for n, x, y in points],
        "across": [
            figures.format_size(x_max * 1e6 * share) if share else "0" for share in (0, 0.5, 1)
        ],
        "up": [form.format(y_max * share) for share in (1, 0.5, 0)],
    }


def write_comparison(builds: Sequence[Build], output: Path) -> None:
    """Write the comparison page: the table, the plots and the answers that differ."""
    plots = (
        _lay_out_plot(builds, "kl", "KL from float against size. Lower is better.", "{:.3f}"),
        _lay_out_plot(builds, "task_score", "Task score against size. Higher is better.", "{:.0%}"),
        _lay_out_plot(
            builds, "sqnr_db", "Signal to noise against size. Higher is better.", "{:.0f} dB"
        ),
    )
    content = {"rows": list(make_table_rows(builds)), "plots": [plot for plot in plots if plot]}
    template = Path(__file__).with_name("comparison.html.j2")
    write_html(
        output,
        template,
        builds=builds,
        differing=find_differing_answers(builds),
        caveats=list_caveats(builds),
        **content,
    )
