"""What an entry's build would give and take, from its model's config.json alone."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.config.checkpoint_tasks import MODULES, Description
from npu_assets.config.chips import Chip
from npu_assets.config.entry import Entry, is_hub_id
from npu_assets.config.hub import HubExportEntry, HubPrebuiltEntry
from npu_assets.config.local import VISION_SETTINGS, LocalEntry, base_of
from npu_assets.config.model_files import (
    ADAPTER_CONFIG,
    VISION_FILES,
    find_saved_model,
    require_weights,
)
from npu_assets.config.settings import Config, Variant, bare_name
from npu_assets.encoders.sentence_modules import TRANSFORMER_FILE
from npu_assets.encoders.tasks import TASKS as ENCODER_TASKS
from npu_assets.graphs.split import check_binary_count, plan_parts
from npu_assets.models.architecture import read_decoder
from npu_assets.report import costs, speech_estimates
from npu_assets.report.encoder_estimates import EncoderSizes, estimate_encoder, find_default_length
from npu_assets.report.shape import Shape
from npu_assets.report.speed import estimate_speed
from npu_assets.report.vision_estimates import add_tower, look_up_tower_speed
from npu_assets.speech.whisper import read_shape
from npu_assets.vision.towers import read_tower

_PUBLISHED_WINDOW, _PUBLISHED_CONTEXT = 128, 4096

Estimable = LocalEntry | HubExportEntry | HubPrebuiltEntry


@dataclass(frozen=True)
class Estimate:
    """An estimate predicts one bundle's size and speed, and the cost of building it."""

    name: str
    """The bundle's name."""
    bundle_mb: float
    """The bundle's size."""
    memory_mb: float
    """The device memory for weights, programs and state, as the check `memory` counts it."""
    io_buffers_mb: float
    """What QNN counts for all graphs' inputs and outputs when it loads them. It is not RAM in use.
    """
    build_minutes: float
    """The time on this host, whose speed a short sum measures, with validation and without
    downloads. An export's time is Qualcomm's figure."""
    host_memory_mb: float
    """The memory that the build needs."""
    disk_mb: float
    """The disk space for the checkpoint, the work under `build/` and the bundle."""
    speed: list[dict[str, Any]]
    """An estimate for Qualcomm's runtime, for each context that its published figures cover:
    `context`, `tokens_per_s` and `first_window_ms`, and a `…_range` for the last two.

    For Whisper it is Qualcomm's own figure, as one row of `encoder_ms` and `tokens_per_s`. A vision
    tower with a published time adds a row of `tower_ms` and `tower_tokens`.
    """


def _locate_config(entry: Estimable, workdir: Path) -> tuple[Path, str]:
    """Return the folder with the model's config.json, and what messages call that file."""
    from npu_assets.fetch.huggingface import download

    known = None if isinstance(entry, LocalEntry) else entry.known
    named, revision = entry.checkpoint or (known.checkpoint if known else ""), entry.revision
    if not named:
        raise BuildError("the model's shape is unknown. Set `checkpoint`.")
    named = find_saved_model(named, workdir)
    if (
        not (workdir / named / "config.json").exists()
        and (workdir / named / ADAPTER_CONFIG).exists()
    ):
        named, own = base_of(workdir / named, workdir)
        revision = revision or own
    if (workdir / named).exists() or not is_hub_id(named):
        return workdir / named, str(workdir / named / "config.json")
    return download(named, revision, "config.json").parent, named


def _describe(entry: LocalEntry, folder: Path, config_name: str, workdir: Path) -> Description:
    from npu_assets.fetch import huggingface

    if config_name != str(folder / "config.json"):
        has_tower = "vision_config" in files.read_json(folder / "config.json")
        for name in VISION_FILES if has_tower else (MODULES, TRANSFORMER_FILE):
            huggingface.download_if_present(config_name, folder.name, name)
    named = find_saved_model(entry.first_adapter or entry.checkpoint, workdir)
    adapter = workdir / named / ADAPTER_CONFIG
    if entry.first_adapter and not adapter.is_file() and is_hub_id(named):
        adapter = huggingface.download(named, entry.adapter_revisions[0], ADAPTER_CONFIG)
    tuning = files.read_json(adapter) if adapter.is_file() else {}
    config = files.read_json(folder / "config.json")
    return Description(config, (folder / MODULES).is_file(), tuning)


def _measure_weights(folder: Path, config_name: str) -> int:
    from npu_assets.fetch import huggingface

    if config_name == str(folder / "config.json"):
        return sum(path.stat().st_size for path in require_weights(folder))
    return huggingface.measure_weights(config_name, folder.name)


def _make_estimate(
    name: str,
    sizes: costs.BundleSizes | EncoderSizes | costs.Sizes,
    build: costs.Cost,
    speed: list[dict[str, Any]],
) -> Estimate:
    return Estimate(
        name=name,
        bundle_mb=round(sizes.bundle_bytes / 1e6, 1),
        memory_mb=round(sizes.memory_bytes / 1e6, 1),
        io_buffers_mb=round(sizes.io_bytes / 1e6, 1),
        build_minutes=round(build.seconds / 60, 1),
        host_memory_mb=round(build.memory_bytes / 1e6),
        disk_mb=round(build.disk_bytes / 1e6),
        speed=speed,
    )


def _estimate_speech(
    name: str, entry: LocalEntry, chip: Chip, folder: Path, cores: int
) -> Estimate:
    shape, precision = read_shape(folder), entry.choose_speech_precision(chip)
    build = speech_estimates.estimate_build(shape, precision, entry, cores)
    speed = speech_estimates.look_up_speed(shape, chip, precision)
    return _make_estimate(name, speech_estimates.estimate_sizes(shape, precision), build, speed)


def _estimate(variant: Variant[Entry], workdir: Path, cores: int) -> Estimate:
    entry, chip = variant.entry, variant.chip
    if not isinstance(entry, Estimable):
        raise BuildError(
            f"`source: {entry.source}` has no estimate. It is for language models whose source is"
            " local, hub_export or hub_prebuilt."
        )
    folder, config_name = _locate_config(entry, workdir)
    if isinstance(entry, LocalEntry):
        model = _describe(entry, folder, config_name, workdir)
        if (task := entry.choose_task(model)) in ENCODER_TASKS:
            size = _measure_weights(folder, config_name)
            length = find_default_length(folder, model.config, task)
            found = estimate_encoder(entry, chip, model.config, task, size, length)
            return _make_estimate(variant.name, *found, speed=[])
        if task == "speech-recognition":
            return _estimate_speech(variant.name, entry, chip, folder, cores)
        entry.require_language_model_settings(VISION_SETTINGS if task == "vision-language" else ())
    try:
        decoder = read_decoder(folder)
    except BuildError as error:
        raise BuildError(str(error).replace(str(folder / "config.json"), config_name)) from error
    asked = entry.context_length or _PUBLISHED_CONTEXT
    contexts = asked if isinstance(asked, tuple) else (asked,)
    contexts = contexts if "genie" in (entry.runtimes or ["genie"]) else contexts[-1:]
    window = getattr(entry, "prompt_window", _PUBLISHED_WINDOW)
    if isinstance(entry, LocalEntry):
        groups = plan_parts(
            decoder, entry.precision, contexts[-1], window, entry.layers_per_part, entry.bits
        )
        check_binary_count(decoder, groups, len(contexts), shared=entry.shares_weights(chip))
        shape = Shape.of(decoder, vars(entry), is_local=True)
        sizes = costs.BundleSizes(shape, contexts, window, entry.shares_weights(chip))
        build = costs.estimate_local_build(sizes, entry, cores)
    else:
        shape = Shape.of(decoder, vars(entry), is_local=False)
        sizes = costs.BundleSizes(shape, contexts, window, shared=True)
        build = costs.estimate_hub_build(sizes, entry)
    speed = estimate_speed(sizes.shape, chip.name, contexts)
    if isinstance(entry, LocalEntry) and decoder.takes_embeddings:
        tower = read_tower(folder, entry.image_tiles).shape
        speed += look_up_tower_speed(tower, chip)
        return _make_estimate(variant.name, *add_tower(sizes, build, tower, entry), speed)
    return _make_estimate(variant.name, sizes, build, speed)


def estimate_entries(
    config: Config, names: Sequence[str], workdir: Path = Path(), cores: int | None = None
) -> list[Estimate]:
    """Estimate each named entry, once for each of its chips."""
    found = []
    for variant in {v.name: v for name in names for v in config.select(bare_name(name))}.values():
        try:
            found.append(_estimate(variant, workdir, cores or len(os.sched_getaffinity(0))))
        except BuildError as error:
            raise BuildError(f"{variant.entry_name}: {error}") from None
    return found
