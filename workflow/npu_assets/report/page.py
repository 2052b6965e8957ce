"""report.html: one page that needs no network and runs no script."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npu_assets.base import files
from npu_assets.bundle.headline import (
    MEANING,
    explain_verdict,
    find_task_checks,
    get_metrics,
    summarize_findings,
)
from npu_assets.bundle.manifest import Manifest, NetworkRecord, read_manifest
from npu_assets.bundle.ownership import replacing
from npu_assets.bundle.results import WHOLE_MODEL, Check, Report, decide_verdict, read_report
from npu_assets.report import figures
from npu_assets.report.html import write_html
from npu_assets.report.task_scores import find_poor_score
from npu_assets.runtimes.titles import TITLES, find_runtime

_LEVELS = {
    "structure": "Do the files fit together and suit the chip?",
    "twin": "Is the quantised model close to the float one?",
    "emulator": "Do Qualcomm's kernels give the right results?",
    "device": "Do the shipped bytes run on hardware?",
}
_OF_NO_RUNTIME = ("replay", WHOLE_MODEL)
_MEDIA_TYPES = {".jpg": "image/jpeg", ".mp3": "audio/mpeg"}


@dataclass(frozen=True)
class Group:
    """A group holds the checks of one level, or of one device."""

    title: str
    note: str
    checks: Sequence[Check]

    @property
    def status(self) -> str:
        """The status of the group as a whole.

        A level that ran but earned no verdict, as a brief one does, has passed only in part.
        """
        if any(check.status == "failed" for check in self.checks):
            return "failed"
        passed = [check for check in self.checks if check.status == "passed"]
        if any(check.evidence or check.level == "structure" for check in passed):
            return "passed"
        return "partial" if passed else "not_run"


def _group_checks(checks: Sequence[Check], devices: Mapping[str, str]) -> list[Group]:
    found: dict[tuple[str, str], list[Check]] = {}
    for check in checks:
        found.setdefault((check.level, figures.locate_check(check)), []).append(check)
    return [
        Group(f"Device: {place}", devices.get(place, ""), members)
        if level == "device"
        else Group(level.capitalize(), "", members)
        for (level, place), members in found.items()
    ]


def _group_by_level(
    checks: Sequence[Check], emulators: Sequence[str], kind: str
) -> Iterator[Group]:
    """Group the checks by level. A device that is an emulator counts as the emulator level."""

    def rung(check: Check) -> str:
        emulated = check.level == "device" and figures.locate_check(check) in emulators
        return "emulator" if emulated else check.level

    for level, shows in _LEVELS.items():
        members = [check for check in checks if rung(check) == level]
        if members or level != "twin" or kind == "llm":
            yield Group(level.capitalize(), shows, members)


def _judge_runtimes(manifest: Manifest, checks: Sequence[Check]) -> Iterator[tuple[str, str, str]]:
    """Yield each runtime's title, the verdict that it earns alone, and what that rests on."""
    for name in manifest.runtimes:
        own = [c for c in checks if find_runtime(c) == name and c.level not in ("twin", "policy")]
        own = [check for check in own if check.name.rpartition("/")[2] not in _OF_NO_RUNTIME]
        verdict = decide_verdict(own)
        telling = (c for c in own if c.status == "failed" or c.evidence == verdict)
        otherwise = (
            "It has not run this bundle." if verdict == "structure-only" else MEANING[verdict]
        )
        yield TITLES[name], verdict, next((c.detail for c in telling), otherwise)
    for name, reason in manifest.model.get("without", {}).items():
        yield TITLES[name], "goes without", reason


def _label_stage(name: str) -> str:
    """It can wrap after its first word only, so that "1 of 6" stays together."""
    return name.replace("_", " ", 1).replace("_", "\N{NO-BREAK SPACE}")


def _lay_out_single_model(manifest: Manifest) -> list[dict[str, Any]]:
    model = manifest.model.get("compiled") or manifest.model.get("portable") or {}
    offload = manifest.model.get("offload") or {}

    def ends(unit: str, side: str) -> dict[str, Any]:
        tensors = model.get(side, ())
        return {"unit": unit, "lanes": {t["name"]: [f"{t['dtype']} {t['shape']}"] for t in tensors}}

    binaries = [name for name in manifest.files if name.endswith(".bin")]
    lanes = {model.get("file", ""): binaries or ["compiled graphs"]}
    if left := offload.get("cpu_operators"):
        lanes["Left on the CPU"] = [", ".join(f"{count} {kind}" for kind, count in left.items())]
    return [ends("In", "inputs"), {"unit": "NPU", "lanes": lanes}, ends("Out", "outputs")]


def _lay_out_network(network: NetworkRecord) -> dict[str, Any]:
    binaries = [graph.binary for graphs in network.phases.values() for graph in graphs]
    return {"unit": "NPU", "lanes": {network.name.capitalize(): binaries}}


def _lay_out_pipeline(bundle: Path, manifest: Manifest) -> list[dict[str, Any]]:
    """Return the diagram's columns in running order. Each has named lanes of stages."""
    config = bundle / "genai_config.json"
    if manifest.kind == "speech":
        return [
            {"unit": "CPU", "lanes": {"": ["log-mel"]}},
            *map(_lay_out_network, manifest.networks),
        ]
    if manifest.kind != "llm":
        return _lay_out_single_model(manifest)
    if not config.is_file():
        return [{"unit": "NPU", "lanes": {"": [n for n in manifest.files if n.endswith(".bin")]}}]
    columns: list[dict[str, Any]] = []
    for name, stage in files.read_json(config)["model"]["decoder"]["pipeline"][0].items():
        unit, lane = "CPU", ""
        if not stage["inputs"]:
            continue  # another context's graph
        if stage["filename"].endswith("_ctx.onnx"):
            window = f"Prompt, {manifest.model['prompt_window']} tokens at a time"
            unit, lane = "NPU", window if stage["run_on_prompt"] else "Each generated token"
        if not columns or columns[-1]["unit"] != unit:
            columns.append({"unit": unit, "lanes": {}})
        columns[-1]["lanes"].setdefault(lane, []).append(_label_stage(name))
    return columns


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        elif isinstance(value, list):
            yield f"{prefix}{key}", ", ".join(map(str, value))
        elif value is not None:
            yield f"{prefix}{key}", str(value).lower() if isinstance(value, bool) else str(value)


def _list_provenance(manifest: Manifest) -> dict[str, list[tuple[str, str]]]:
    sections = {
        "Source": manifest.source,
        "Chip": manifest.chip.model_dump(),
        "Settings": manifest.settings,
        "Built with": {"QAIRT": manifest.qairt_build, **manifest.tools},
        "Needs at least": manifest.runtime,
    }
    return {title: list(_flatten(values)) for title, values in sections.items()}


def _embed_media(checks: Sequence[Check], folder: Path) -> dict[str, list[str]]:
    """Return each sample's pictures or recording as data URLs, by its prompt."""

    def embed(path: Path) -> str:
        content = base64.b64encode(path.read_bytes()).decode()
        return f"data:{_MEDIA_TYPES[path.suffix]};base64,{content}"

    samples = (sample for check in checks for sample in check.metrics.get("samples", ()))
    return {s["prompt"]: [embed(folder / n) for n in s["media"]] for s in samples if "media" in s}


def _write(output: Path, name: str, report: Report, **content: Any) -> None:
    said = {"meaning": explain_verdict(report), "findings": summarize_findings(report)}
    content["poor_score"] = find_poor_score(report.checks)
    template = Path(__file__).with_name("page.html.j2")
    write_html(output, template, name=name, report=report, **said, **content)


def write_page(
    *,
    summary: Path,
    bundle: Path,
    layers: Path | None,
    media: Path | None = None,
    transports: dict[str, str],
    emulators: list[str],
    output: Path,
) -> None:
    """Write report.html for a bundle, from its validation summary and its manifest.

    `transports` and `emulators` describe the entry's devices. `media` holds the pictures and
    recordings that the samples name.
    """
    report, manifest = read_report(summary), read_manifest(bundle)
    checks = report.checks
    devices = {
        name: f"{transport}, an emulator" if name in emulators else transport
        for name, transport in transports.items()
    }
    measured = files.read_json(layers / "layers.json")["layers"] if layers else []
    _write(
        output,
        manifest.name,
        report,
        manifest=manifest,
        groups=_group_checks(checks, devices),
        ladder=list(_group_by_level(checks, emulators, manifest.kind)),
        runtimes=list(_judge_runtimes(manifest, checks)),
        headlines=list(figures.list_headlines(manifest, checks)),
        pipeline=_lay_out_pipeline(bundle, manifest),
        speeds=list(figures.chart_speeds(checks)),
        speed_columns=figures.SPEED_COLUMNS,
        tasks=find_task_checks(checks),
        quality=get_metrics(checks, "twin", "quality"),
        text_kinds=get_metrics(checks, "twin", "text_kinds").get("kinds", {}),
        footprint=list(figures.chart_footprint(manifest, checks)),
        layer_error=figures.chart_layer_sqnr(measured),
        agreement=[*figures.chart_operator_sqnr(checks), *figures.chart_agreement(checks)],
        answers=figures.collect_answers(checks),
        media=_embed_media(checks, media) if media else {},
        provenance=_list_provenance(manifest),
    )


def write_unbuilt_page(summary: Path) -> None:
    """Replace the page beside `summary`, which tells of a build that never reached its checks."""
    with replacing(summary.with_name("report.html")) as draft:
        _write(draft, summary.parent.name, read_report(summary), manifest=None, media={})
