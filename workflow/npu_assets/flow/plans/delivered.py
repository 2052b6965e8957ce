"""Three sources deliver context binaries and no weights: exports, downloads and the user's own."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

from npu_assets.base.errors import BuildError
from npu_assets.config.entry import is_hub_id
from npu_assets.config.hub import BinariesEntry, HubExportEntry, HubPrebuiltEntry
from npu_assets.config.model_files import NOTICES, SETTINGS, matching
from npu_assets.config.settings import Variant
from npu_assets.config.validation import Answer
from npu_assets.flow.pinned import Pinned
from npu_assets.flow.pins import Pinboard, require_path
from npu_assets.flow.plans.common import locate_lock
from npu_assets.flow.plans.llm import E, LlmPlan, describe_contexts, find_tools, pin_tasks
from npu_assets.flow.plans.origin import Origin, locate_checkpoint, make_entry_error
from npu_assets.hub.checksums import CHECKSUMS, read_checksums
from npu_assets.hub.delivery import ESSENTIAL, Item, open_delivery
from npu_assets.hub.preflight import explain_too_new
from npu_assets.hub.request import Asset, Request


@dataclass(frozen=True, eq=False, kw_only=True)
class DeliveredPlan(LlmPlan[E]):
    """This is the plan of a language model whose binaries are compiled elsewhere."""

    ships_unshared: ClassVar[bool] = True  # or else the emulator says that it cannot load them
    member: ClassVar[str] = ""
    """The file in the delivery that holds everything, if it is not the delivery itself."""

    delivery: Pinned | None = None
    """The user's folder or zip, identified by its binaries."""
    beside: Pinned | None = None
    """The same, identified by the config and tokenizer files beside the binaries."""

    @property
    def chosen_context(self) -> int | None:
        """Which context to take where the binaries hold several; by default the longest."""
        return self.context_length

    @property
    def emulator_answers(self) -> Sequence[Answer]:
        """The answers that the emulator must give, since there is no twin to ask."""
        return self.entry.validation.answers

    def _explain_no_twin(self) -> str:
        return "Context binaries do not give up their weights, so there is no twin to measure."


@dataclass(frozen=True, eq=False, kw_only=True)
class ExportPlan(DeliveredPlan[HubExportEntry]):
    """This is the plan of an export on AI Hub, or of adopting the jobs of one."""

    request: Request | None
    """What to export, unless the entry names jobs."""
    job_ids: Sequence[str]

    @property
    def export_mb(self) -> float:
        """The memory that the exporter takes."""
        known = self.entry.known
        return 1000 * (known.memory_gb if known and known.memory_gb else 1)

    @property
    def chosen_context(self) -> int | None:
        """Which context to take. Adopted jobs need not hold the default one."""
        if self.job_ids and "context_length" not in self.entry.model_fields_set:
            return None
        return self.context_length


@dataclass(frozen=True, eq=False, kw_only=True)
class PrebuiltPlan(DeliveredPlan[HubPrebuiltEntry]):
    """This is the plan of binaries that Qualcomm publishes."""

    member = Asset.ARCHIVE

    asset: Asset


@dataclass(frozen=True, eq=False, kw_only=True)
class BinariesPlan(DeliveredPlan[BinariesEntry]):
    """This is the plan of the user's own binaries."""

    beside_with_notices: Pinned | None

    @cached_property
    def with_notices(self) -> Self:
        """The plan for the model card, whose README and licences may lie beside the binaries."""
        if self.is_trial or not self.beside_with_notices:
            return super().with_notices
        return replace(self, beside=self.beside_with_notices)


def plan_export(variant: Variant[HubExportEntry], pins: Pinboard) -> ExportPlan:
    """Plan an entry with `source: hub_export`."""
    entry = variant.entry
    tools, tasks = find_tools(pins), pin_tasks(variant, pins)
    facts: dict[str, Any] = {"hub_model": entry.hub_model}
    asked: dict[str, Any] = {"precision": entry.precision}
    job_ids, request, environment = sorted(set(entry.hub_jobs)), None, None
    if job_ids:
        facts["hub_jobs"] = job_ids
    else:
        exporter = entry.export_command
        if not exporter:
            assert entry.known
            environment = entry.known.environment
            # Its release decides an export. The rest of the lock may change without a new one.
            lock = locate_lock(environment).read_text()
            exporter = tuple(re.findall(r"^qai-hub-models==\S+", lock, re.MULTILINE))
            facts["exporter"] = exporter[0]
        contexts = describe_contexts(entry)
        request = Request(
            hub_model=entry.hub_model,
            device=variant.chip.hub_device or "",
            context_length=contexts if isinstance(contexts, int) else tuple(contexts),
            prompt_window=entry.prompt_window,
            qairt_version=entry.qairt_version,
            exporter=exporter,
        )
        asked |= request.model_dump(include={"context_length", "prompt_window", "qairt_version"})
        if fault := explain_too_new(entry.qairt_version or "", tools.sdk):
            raise make_entry_error(variant, fault)
    checkpoint = locate_checkpoint(variant, pins, entry.tokenizer_source, entry.revision)
    return ExportPlan(
        variant=variant,
        tools=tools,
        tasks=tasks,
        origin=replace(checkpoint, model=entry.hub_model, facts={**facts, **checkpoint.facts}),
        asked=asked,
        environment=environment,
        request=request,
        job_ids=job_ids,
    )


def plan_prebuilt(variant: Variant[HubPrebuiltEntry], pins: Pinboard) -> PrebuiltPlan:
    """Plan an entry with `source: hub_prebuilt`."""
    entry, known = variant.entry, variant.entry.known
    tools, tasks = find_tools(pins), pin_tasks(variant, pins)
    asset = Asset(
        hub_model=entry.hub_model,
        chipset=variant.chip.hub_chipsets[0],
        release=entry.hub_release,
        runtime=entry.hub_runtime,
    )
    if pins.config.locked and asset.name not in read_checksums():
        raise BuildError(
            f"{variant.name}: {CHECKSUMS} has no checksum for {asset.name}, and `locked` is set."
            " Build it once without `locked`."
        )
    origin = Origin(entry.hub_model)
    checkpoint = entry.checkpoint or (known.checkpoint if known and known.bare else None)
    if checkpoint:
        origin = locate_checkpoint(variant, pins, checkpoint, entry.revision)
    facts = {"hub_model": entry.hub_model, "hub_release": entry.hub_release, **origin.facts}
    return PrebuiltPlan(
        variant=variant,
        tools=tools,
        tasks=tasks,
        origin=replace(origin, model=entry.hub_model, facts=facts),
        asked={"precision": entry.precision},
        environment="export-cli",
        asset=asset,
    )


def _list_paths(items: Iterable[Item]) -> list[Path]:
    """The members of a zip have no paths; the zip is hashed whole."""
    return [item.place for item in items if isinstance(item.place, Path)]


def plan_binaries(variant: Variant[BinariesEntry], pins: Pinboard) -> BinariesPlan:
    """Plan an entry with `source: binaries`."""
    entry, path = variant.entry, variant.entry.path
    tools, tasks = find_tools(pins), pin_tasks(variant, pins)
    require_path(variant.entry_name, "path", path)
    with open_delivery(path) as delivered:
        binaries, model_files = delivered.find_binaries().values(), delivered.find_model_files()
    missing = [name for name in ESSENTIAL if name not in model_files]
    if missing and not entry.checkpoint:
        raise make_entry_error(
            variant,
            f"{path} has no {', '.join(missing)}. Set `checkpoint` to the Hugging Face id or"
            " folder of the model that the binaries were made from.",
        )
    delivery = pins.pin(variant.entry_name, "path", path, _list_paths(binaries), ["**/*.bin"])
    found = _list_paths(model_files.values())
    # A folder is the user's choice of files. An id only names the model, and may be gated.
    if entry.checkpoint and (missing or not is_hub_id(entry.checkpoint)):
        origin = locate_checkpoint(variant, pins, entry.checkpoint, entry.revision)
        with_notices = None
        beside = pins.hash(path, [file for file in found if file.suffix == ".json"])
    else:
        origin = Origin(path.resolve().stem)
        with_notices = pins.pin(variant.entry_name, "checkpoint", path, found)
        notices = {notice for file in found for notice in matching(file.parent, NOTICES)}
        beside = pins.hash(path, set(found) - notices, SETTINGS)
    facts = {"path": path.resolve().name, "binaries_sha256": delivery.sha256, **origin.facts}
    return BinariesPlan(
        variant=variant,
        tools=tools,
        tasks=tasks,
        origin=replace(origin, facts=facts),
        asked={},
        delivery=delivery,
        beside=beside,
        beside_with_notices=with_notices,
    )
