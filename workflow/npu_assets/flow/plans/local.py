"""`source: local` quantises and compiles a checkpoint on this host."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from npu_assets.base.errors import BuildError
from npu_assets.base.resources import PACKAGE
from npu_assets.config.compilers import environment_for
from npu_assets.config.local import LocalEntry
from npu_assets.config.runtime import LOW_MEMORY_NEEDS_UNSHARED
from npu_assets.config.settings import Variant
from npu_assets.flow.pinned import Pinned
from npu_assets.flow.pins import Pinboard
from npu_assets.flow.plans.adapters import locate_later_adapters, locate_model
from npu_assets.flow.plans.common import OPTIMIZATION_LEVEL
from npu_assets.flow.plans.llm import (
    LlmPlan,
    choose_contexts,
    describe_contexts,
    find_tools,
    pin_tasks,
)
from npu_assets.flow.plans.origin import make_entry_error
from npu_assets.quantize.widths import DEFAULT_BITS

_TEXTS = PACKAGE / "quantize/texts"
_MAX_CALIBRATION_LENGTH = 256


@dataclass(frozen=True)
class TwinLimits:
    """These limits say how far the twin may be from the float model."""

    max_kl: float
    max_generation_kl: float
    min_part_sqnr_db: float
    max_text_kind_kl: float


# docs/benchmarks.md gives the measurements behind these defaults.
_DEFAULT_LIMITS = {
    "w8a16": TwinLimits(0.02, 0.05, 15, 0.03),
    "w4a16": TwinLimits(0.08, 0.16, 10, 0.325),
}
_LIMITS_FOR_FEWER_BITS = TwinLimits(0.13, 0.25, 10, 0.325)
# Each kind of text may lose this many times a raised `max_kl`.
_TEXT_KIND_ROOM = {"w8a16": 1.5, "w4a16": 2.5}


def _choose_limits(entry: LocalEntry) -> TwinLimits:
    has_fewer_bits = entry.head_bits == 4 or (entry.bits or DEFAULT_BITS) < DEFAULT_BITS
    defaults = _LIMITS_FOR_FEWER_BITS if has_fewer_bits else _DEFAULT_LIMITS[entry.precision]
    given = entry.validation.model_dump(include=set(vars(defaults)), exclude_none=True)
    raised = _TEXT_KIND_ROOM[entry.precision] * given.get("max_kl", 0)
    given.setdefault("max_text_kind_kl", max(raised, defaults.max_text_kind_kl))
    return replace(defaults, **given)


@dataclass(frozen=True, eq=False, kw_only=True)
class LocalPlan(LlmPlan[LocalEntry]):
    """This is the plan of a language model that is quantised and compiled here."""

    emulator_answers = ()  # the twin gives them

    calibration: Pinned
    chats: Pinned
    evaluation: Pinned
    limits: TwinLimits
    graph_context: int
    """The context length of the graphs that are being written."""
    picture_calibration: Pinned | None = None
    """Only a vision-language model has these samples, of which some may be text alone."""

    @property
    def precision(self) -> str:
        """The entry's `precision`."""
        return self.entry.precision

    @property
    def prompt_window(self) -> int:
        """The number of tokens that the prompt graph takes at once."""
        return self.entry.prompt_window

    @property
    def context_length(self) -> int:
        """The longest context, which is the one that the model is quantised for."""
        return self.entry.context_length[-1]

    @property
    def contexts(self) -> list[int]:
        """All context lengths that are compiled."""
        return choose_contexts(self.entry)

    @cached_property
    def for_each_context(self) -> list[Self]:
        """The plan of the graphs for each context length."""
        return [*(replace(self, graph_context=length) for length in self.contexts[:-1]), self]

    @property
    def calibration_length(self) -> int:
        """The number of tokens in one calibration sequence."""
        return min(self.context_length, _MAX_CALIBRATION_LENGTH)

    @property
    def ships_unshared(self) -> bool:
        """Whether the published binaries are free of weight sharing, as the emulator needs."""
        return not self.entry.shares_weights(self.chip)

    @property
    def shared(self) -> bool:
        """Whether the prompt and token graphs share their weights."""
        return not (self.is_trial or self.ships_unshared)

    @property
    def brief(self) -> bool:
        """Whether the twin and emulator levels are cut down."""
        return self.entry.validation.depth == "brief"

    def _explain_no_twin(self) -> str | None:
        return None if self.entry.validation.twin else "validation.twin is false"


def _describe_settings(variant: Variant[LocalEntry], calibration: Pinned | None) -> dict[str, Any]:
    entry, chip = variant.entry, variant.chip
    asked = {
        "context_length": describe_contexts(entry),
        "prompt_window": entry.prompt_window,
        "precision": entry.precision,
        "weight_sharing": entry.shares_weights(chip),
        "calibration": calibration.sha256 if calibration else "built-in",
        "calibration_tokens": entry.calibration_tokens,
        "vtcm_mb": chip.vtcm_mb,
        "optimization_level": OPTIMIZATION_LEVEL,
        **entry.model_dump(include={"bits", "head_bits"}, exclude_defaults=True),
    }
    if environment_for(entry.qairt_version):
        asked["qairt_version"] = entry.qairt_version
    return asked


def plan_local(
    variant: Variant[LocalEntry],
    pins: Pinboard,
    further_files: tuple[str, ...] = (),
    allowed_settings: Collection[str] = (),
    set_apart: Collection[str] = (),
) -> LocalPlan:
    """Plan a language model with `source: local`, as if the settings in `set_apart` were absent."""

    def pin(setting: str, path: Path | None) -> Pinned | None:
        return (
            pins.pin(variant.entry_name, setting, path)
            if path and setting not in set_apart
            else None
        )

    entry = variant.entry
    try:
        entry.require_language_model_settings(allowed_settings)
    except BuildError as error:
        raise make_entry_error(variant, error) from None
    tools = find_tools(pins)
    tasks = None if "validation.tasks" in set_apart else pin_tasks(variant, pins)
    model = locate_model(variant, pins, further_files)
    if entry.runtime.low_memory and entry.shares_weights(variant.chip):
        raise make_entry_error(variant, LOW_MEMORY_NEEDS_UNSHARED)
    calibration = pin("calibration", entry.calibration)
    evaluation = pin("validation.text", entry.validation.text)
    return LocalPlan(
        variant=variant,
        tools=tools,
        tasks=tasks,
        origin=model.origin,
        adapter=model.adapter,
        adapter_origin=model.adapter_origin,
        later_adapters=locate_later_adapters(variant, pins),
        asked=_describe_settings(variant, calibration),
        environment=environment_for(entry.qairt_version),
        calibration=calibration or pins.hash(_TEXTS / "calibration.txt"),
        chats=pins.hash(_TEXTS / "calibration_chats.json"),
        evaluation=evaluation or pins.hash(PACKAGE / "validate" / "evaluation.txt"),
        limits=_choose_limits(entry),
        graph_context=entry.context_length[-1],
    )
