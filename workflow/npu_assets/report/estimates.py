"""What an entry's build would give and take, from its model's config.json alone."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npu_assets.base.errors import BuildError
from npu_assets.config.entry import Entry, is_hub_id
from npu_assets.config.hub import HubExportEntry, HubPrebuiltEntry
from npu_assets.config.local import LocalEntry, base_of
from npu_assets.config.model_files import ADAPTER_CONFIG
from npu_assets.config.settings import Config, Variant, bare_name
from npu_assets.graphs.split import check_binary_count, plan_parts
from npu_assets.models.architecture import Decoder, read_decoder
from npu_assets.report import costs
from npu_assets.report.shape import Shape
from npu_assets.report.speed import estimate_speed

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
    `context`, `tokens_per_s` and `first_window_ms`, and a `…_range` for the last two."""


def _load_decoder(entry: Estimable, workdir: Path) -> Decoder:
    from npu_assets.fetch.huggingface import download

    known = None if isinstance(entry, LocalEntry) else entry.known
    named, revision = entry.checkpoint or (known.checkpoint if known else ""), entry.revision
    if not named:
        raise BuildError("the model's shape is unknown. Set `checkpoint`.")
    if (
        not (workdir / named / "config.json").exists()
        and (workdir / named / ADAPTER_CONFIG).exists()
    ):
        named, own = base_of(workdir / named, workdir)
        revision = revision or own
    if (workdir / named).exists() or not is_hub_id(named):
        return read_decoder(workdir / named)
    config = download(named, revision, "config.json")
    try:
        return read_decoder(config.parent)
    except BuildError as error:
        raise BuildError(str(error).replace(str(config), named)) from error


def _estimate(variant: Variant[Entry], workdir: Path, cores: int) -> Estimate:
    entry, chip = variant.entry, variant.chip
    if not isinstance(entry, Estimable):
        raise BuildError(
            f"`source: {entry.source}` has no estimate. It is for language models whose source is"
            " local, hub_export or hub_prebuilt."
        )
    decoder, asked = _load_decoder(entry, workdir), entry.context_length or _PUBLISHED_CONTEXT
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
    return Estimate(
        name=variant.name,
        bundle_mb=round(sizes.bundle_bytes / 1e6, 1),
        memory_mb=round(sizes.memory_bytes / 1e6, 1),
        io_buffers_mb=round(sizes.io_bytes / 1e6, 1),
        build_minutes=round(build.seconds / 60, 1),
        host_memory_mb=round(build.memory_bytes / 1e6),
        disk_mb=round(build.disk_bytes / 1e6),
        speed=estimate_speed(sizes.shape, chip.name, contexts),
    )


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
