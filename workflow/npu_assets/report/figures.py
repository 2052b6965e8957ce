"""The numbers of a report, arranged for drawing. Each chart is absent if nothing measured it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from npu_assets.bundle.headline import choose_board_metrics, format_task_score, get_metrics
from npu_assets.bundle.manifest import Manifest
from npu_assets.bundle.results import Check

_LARGEST_FILES, _NEIGHBOURS = 8, 6
SPEED_COLUMNS = {
    "tokens_per_s": "Generation, tokens/s",
    "prompt_tokens_per_s": "Prompt, tokens/s",
    "first_token_s": "First token, s",
    "latency_ms": "Latency, ms",
    "p90_ms": "90th percentile, ms",
    "load_s": "Load, s",
    "peak_memory_mb": "Peak memory, MB",
    "temperature_c": "Temperature, °C",
}


@dataclass(frozen=True)
class Bar:
    """A bar is one labelled row of a chart, with the text that is shown beside it."""

    label: str
    values: Sequence[float]
    """One for each of the chart's series, stacked."""
    text: str


@dataclass(frozen=True)
class Chart:
    """A chart is a titled set of bars, with a line at `limit` if there is a threshold."""

    title: str
    note: str
    bars: Sequence[Bar]
    series: Sequence[str] = ()
    limit: float | None = None

    def percent(self, value: float) -> float:
        """Return a value's length in percent of the longest bar, or of the limit if longer."""
        longest = max(self.limit or 0, *(sum(bar.values) for bar in self.bars))
        return round(100 * max(value, 0) / longest, 2) if longest > 0 else 0


def format_size(count: float) -> str:
    """Word a number of bytes in kB, MB or GB."""
    if count >= 1e9:
        return f"{format_number(count / 1e9)} GB"
    if count >= 1e6:
        return f"{format_number(count / 1e6)} MB"
    return f"{format_number(count / 1e3)} kB"


def format_number(value: float | None) -> str:
    """Word a number with three significant digits, and never an exponent."""
    if value is None or not math.isfinite(value):
        return "n/a"
    digits = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{min(max(digits, 0), 4)}f}"


def locate_check(check: Check) -> str:
    """Name the device that ran a check, or else its level."""
    return check.name.partition("/")[0] if check.level == "device" else check.level


def _describe_place(check: Check) -> str:
    return f"device {locate_check(check)}" if check.level == "device" else check.level


def chart_speeds(
    checks: Sequence[Check],
) -> Iterator[tuple[Chart, list[str], list[dict[str, Any]]]]:
    """Yield, for each timed device, a chart of its main figure, its columns and its rows."""
    for check in checks:
        rows = check.metrics.get("speed") if check.level == "device" else None
        columns = [key for key in SPEED_COLUMNS if any(r.get(key) is not None for r in rows or ())]
        if rows and columns:
            main = columns[0]
            bars = [
                Bar(row["label"], [row.get(main) or 0], format_number(row.get(main)))
                for row in rows
            ]
            note = f"{SPEED_COLUMNS[main]}. {'More' if 'per_s' in main else 'Less'} is faster."
            yield Chart(f"Speed on {locate_check(check)}", note, bars), columns, rows


def list_headlines(manifest: Manifest, checks: Sequence[Check]) -> Iterator[tuple[str, str]]:
    """Yield the figures at the top of the report, each with its caption."""
    for chart, columns, rows in chart_speeds(checks):
        if columns[0] == "tokens_per_s":
            best = max(rows, key=lambda row: row["tokens_per_s"])
            place = chart.title.removeprefix("Speed ")
            yield format_number(best["tokens_per_s"]), f"tokens/s {place}, {best['label']}"
    if tasks := get_metrics(checks, "twin", "tasks"):
        yield (
            format_task_score(tasks, "quantized"),
            f"tasks right; {format_task_score(tasks, 'float')} in float",
        )
    yield format_size(sum(record.bytes for record in manifest.files.values())), "bundle size"
    if total := get_metrics(checks, "structure", "memory").get("total_bytes"):
        yield format_size(total), "memory needed, estimated"
    traffic = get_metrics(checks, "structure", "traffic")
    if bits := traffic.get("bits_per_weight"):
        yield f"{bits:.2f}", "bits a weight in the layers"
    if read := traffic.get("token_read_bytes"):
        yield format_size(read), "read for each token"
    measured = choose_board_metrics(checks) if manifest.kind != "llm" else {}
    if ratios := measured.get("sqnr_db"):
        yield f"{min(db or 0 for db in ratios.values()):.1f} dB", "signal to noise, worst output"
    if measured.get("top1") is not None:
        yield f"{measured['top1']:.1%}", "top-1 agreement"
    if equal := measured.get("equal"):
        ties = " or near ties" if measured.get("counts_near_ties", True) else ""
        yield f"{min(equal.values()):.1%}", f"labels equal{ties}, worst output"
    if "origin" in measured:
        yield str(measured["sample_count"]), measured["origin"]
        emulated = get_metrics(checks, "emulator", "agreement")
        if emulated is not measured and (ratios := emulated.get("sqnr_db")):
            least = min(db or 0 for db in ratios.values())
            yield f"{least:.1f} dB", f"on the emulator, for {emulated['sample_count']} of them"
    quality = get_metrics(checks, "twin", "quality")
    if "same_transcripts" in quality:
        yield format_number(quality["kl"]), "mean KL from the float model"
        yield f"{quality['same_transcripts']} of {quality['recordings']}", "transcripts as in float"
    if pictures := get_metrics(checks, "twin", "pictures"):
        yield format_number(pictures["mean_kl"]), "mean KL from float, about pictures"
    if errors := get_metrics(checks, "twin", "word_errors"):
        yield f"{errors['wer']:.1%}", f"word error rate; {errors['float_wer']:.1%} in float"
    if {"kl", "top1", "perplexity", "float_perplexity"} <= quality.keys():
        yield format_number(quality["kl"]), "mean KL from the float model"
        yield f"{quality['top1']:.1%}", "same best token as in float"
        yield (
            format_number(quality["perplexity"]),
            f"perplexity; {format_number(quality['float_perplexity'])} in float",
        )


def chart_footprint(manifest: Manifest, checks: Sequence[Check]) -> Iterator[Chart]:
    """Yield the charts of disk space, device memory, I/O buffers and DDR traffic."""
    ranked = sorted(manifest.files.items(), key=lambda item: -item[1].bytes)
    shown = max(_LARGEST_FILES, sum(name.endswith(".bin") for name in manifest.files) + 1)
    sizes = {name: record.bytes for name, record in sorted(ranked[:shown], key=itemgetter(0))}
    if rest := ranked[shown:]:
        sizes[f"{len(rest)} more"] = sum(record.bytes for _, record in rest)
    yield Chart("Size by file", "On disk.", [Bar(k, [v], format_size(v)) for k, v in sizes.items()])
    memory = get_metrics(checks, "structure", "memory")
    if parts := memory.get("parts"):
        keys = ("bytes", "spill_fill_bytes", "ddr_tensor_bytes")
        amounts = {part["binary"]: [part.get(key) or 0 for key in keys] for part in parts}
        if cache := memory.get("cache_bytes"):
            amounts["key-value cache"] = [0, 0, cache]
        bars = [Bar(name, values, format_size(sum(values))) for name, values in amounts.items()]
        series = ("weights and code", "spill-fill", "tensors")
        yield Chart("Memory by part", "As the binaries declare it.", bars, series)
    if memory.get("io_bytes"):
        bars = [
            Bar(p["binary"], [p["io_bytes"]], format_size(p["io_bytes"])) for p in memory["parts"]
        ]
        note = "Not RAM in use: QNN places a binary as if all its graphs' buffers were live."
        yield Chart("I/O buffers by part", note, bars)
    if graphs := get_metrics(checks, "structure", "traffic").get("graphs"):
        longest = max(graph["context"] for graph in graphs)
        bars = [
            Bar(
                g["graph"],
                [g["read"] - g["fill"], g["fill"], g["write"]],
                format_size(g["read"] + g["write"]),
            )
            for g in sorted(graphs, key=itemgetter("window"))
            if g["context"] == longest
        ]
        note = f"In one run at context {longest}, as the compiler counts it."
        yield Chart("Main-memory traffic by graph", note, bars, ("read", "read back", "written"))


def chart_layer_sqnr(layers: Sequence[Mapping[str, Any]]) -> Chart | None:
    """Return the chart of each layer's SQNR against the float model, if it was measured."""
    measured = [layer for layer in layers if layer.get("sqnr_db") is not None]
    if not measured:
        return None
    bars = [Bar(str(m["layer"]), [m["sqnr_db"]], f"{m['sqnr_db']:.1f} dB") for m in measured]
    worst = min(bars, key=lambda bar: bar.values[0])
    note = (
        "Signal to quantisation noise against the float model. Taller is better; the weakest is"
        f" layer {worst.label}, at {worst.text}."
    )
    return Chart("Error by layer, as signal to noise", note, bars)


def chart_agreement(checks: Sequence[Check]) -> Iterator[Chart]:
    """Yield a chart for each check that has KL by scenario, or SQNR by output."""
    for check in checks:
        ratios, kl = check.metrics.get("sqnr_db"), check.metrics.get("kl")
        if isinstance(kl, dict) and kl:
            bars = [Bar(name, [value or 0], format_number(value)) for name, value in kl.items()]
            note = "Mean KL from the float model. Shorter is better."
            title = "Replies by picture" if check.name == "pictures" else "Generation by scenario"
            yield Chart(title, note, bars, limit=check.metrics.get("max_kl"))
        if isinstance(ratios, dict) and ratios:
            bars = [Bar(name, [db or 0], f"{db or 0:.1f} dB") for name, db in ratios.items()]
            subject = check.name.rpartition("/")[2].replace("_", " ").capitalize()
            title = f"{subject}: {_describe_place(check)}"
            note = "Signal to noise against the reference. Longer is better."
            yield Chart(title, note, bars, limit=check.metrics.get("min_sqnr_db"))


def chart_operator_sqnr(checks: Sequence[Check]) -> Iterator[Chart]:
    """Yield charts of SQNR around the first operator at fault, or else around the worst."""
    for check in (check for check in checks if check.metrics.get("operator_sqnr_db")):
        ratios, culprit = check.metrics["operator_sqnr_db"], check.metrics.get("at_fault", {})
        names = list(ratios)
        name = culprit["name"] if culprit.get("name") in ratios else min(names, key=ratios.get)
        at = names.index(name)
        near = names[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS + 1]
        note = "The quantised model against float, on one sample."
        if check.metrics["lost_by"] != "quantising":
            note = "The emulator against the CPU, each operator on the same inputs."
        bars = [Bar(each, [ratios[each]], f"{ratios[each]:.1f} dB") for each in near]
        yield Chart(
            f"Signal to noise around {name}", note, bars, limit=check.metrics["min_sqnr_db"]
        )


def collect_answers(checks: Sequence[Check]) -> dict[str, list[tuple[str, str]]]:
    """Return who replied to each prompt, and with what. The float model comes first."""
    replies: dict[str, list[tuple[str, str]]] = {}
    for check in checks:
        authors = {
            "float": "float model",
            "twin": "quantised twin",
            "reply": _describe_place(check),
        }
        for sample in check.metrics.get("samples", ()):
            said = [(author, sample[key]) for key, author in authors.items() if key in sample]
            replies.setdefault(sample["prompt"], []).extend(said)
    return replies
