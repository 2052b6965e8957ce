"""The settings of `source: local`."""

from functools import cached_property
from pathlib import Path
from typing import Self

from npu_assets.base.errors import BuildError
from npu_assets.base.resources import PACKAGE
from npu_assets.config.compilers import environment_for
from npu_assets.config.entry import is_hub_id
from npu_assets.config.local import base_of
from npu_assets.config.model_files import ADAPTER, ADAPTER_CONFIG, SETTINGS, matching, weight_files
from npu_assets.config.runtime import LOW_MEMORY_NEEDS_UNSHARED
from npu_assets.flow.recipes.adapters import is_already_merged
from npu_assets.flow.recipes.llm import LlmRecipe

# The defaults of `validation`; docs/local-source.md gives the measurements behind them.
_GATES = {
    "w8a16": {"max_kl": 0.02, "max_generation_kl": 0.05, "min_part_sqnr_db": 15},
    "w4a16": {"max_kl": 0.13, "max_generation_kl": 0.25, "min_part_sqnr_db": 10},
}
# Each kind of text may lose this many times `max_kl`. Even unclipped, other scripts lose more.
_TEXT_KIND_ROOM = {"w8a16": 1.5, "w4a16": 2.5}
_OPTIMIZATION_LEVEL = 3
_TEXTS = PACKAGE / "quantize/texts"


class LocalRecipe(LlmRecipe):
    emulator_answers = ()  # the twin gives them
    longest: int | None = None
    """For the graphs of a shorter context: the one that was quantised for."""

    def read_entry(self) -> None:
        super().read_entry()
        entry, checks, hashed = self.entry, self.entry.validation, self.pins.hashed
        self._use_model(entry.checkpoint, entry.adapter)
        self.shared = entry.shares_weights(self.chip)
        self.ships_unshared = not self.shared
        if entry.runtime.low_memory and self.shared:
            raise self.refusal(LOW_MEMORY_NEEDS_UNSHARED)
        self.graph_context = self.context_length
        self.block_scales = entry.has_block_scales(self.chip)
        self.environment = environment_for(entry.qairt_version)
        own = entry.calibration and self.pin("calibration", entry.calibration)
        self.calibration = own or hashed(_TEXTS / "calibration.txt")
        self.chats = hashed(_TEXTS / "calibration_chats.json")
        self.calibration_length = min(self.context_length, 256)
        own_text = checks.text and self.pin("validation.text", checks.text)
        self.evaluation = own_text or hashed(PACKAGE / "validate" / "evaluation.txt")
        self.brief = checks.depth == "brief"
        gates = _GATES[entry.precision]
        vars(self).update(gates | checks.model_dump(include=set(gates), exclude_none=True))
        usual_kl = max(self.max_kl, gates["max_kl"])
        self.max_text_kind_kl = (
            checks.max_text_kind_kl or _TEXT_KIND_ROOM[entry.precision] * usual_kl
        )
        self.max_overshoot = checks.max_overshoot
        if not checks.twin:
            self.skipped["twin"] = "validation.twin is false"
        self.asked = {
            "context_length": self.asked_contexts,
            "prompt_window": entry.prompt_window,
            "precision": entry.precision,
            "weight_sharing": self.shared,
            "calibration": own.sha256 if own else "built-in",
            "calibration_tokens": entry.calibration_tokens,
            "block_scales": self.block_scales,
            "vtcm_mb": self.chip.vtcm_mb,
            "optimization_level": _OPTIMIZATION_LEVEL,
        }
        self.asked |= entry.model_dump(include={"bits", "head_bits"}, exclude_defaults=True)
        if self.environment:
            self.asked["qairt_version"] = entry.qairt_version

    def _base_of(self, adapter: Path) -> str:
        try:
            named, revision = base_of(adapter)
        except BuildError as error:
            raise self.refusal(str(error)) from None
        self.revision = self.entry.revision or revision
        return named

    def _use_model(self, checkpoint: str, adapter: str | None) -> None:
        has_adapter = (folder := Path(checkpoint)).is_dir() and (folder / ADAPTER_CONFIG).is_file()
        if has_adapter and adapter and Path(adapter).resolve() == folder.resolve():
            adapter = None
        if has_adapter and adapter:
            raise self.refusal(f"{folder} has an adapter of its own. Remove that, or `adapter`.")
        if has_adapter and not weight_files(folder)[0].exists():
            checkpoint, adapter = self._base_of(folder), checkpoint
        elif folder.is_dir() and ((lora := Path(adapter or checkpoint)) / ADAPTER_CONFIG).is_file():
            try:
                is_merged = is_already_merged(folder, lora)
            except BuildError as error:
                raise self.refusal(str(error)) from None
            if is_merged:
                checkpoint, adapter = self._base_of(lora), str(lora)
        self.use_checkpoint(checkpoint, weights=True)
        if adapter and is_hub_id(adapter):
            remote = {"repository": adapter, "revision": self.adapter_revision, "weights": None}
            self.hub_lora = self.but(**remote, is_adapter=True, model=adapter.partition("/")[2])
            self.origin["adapter"] = adapter
        elif adapter or has_adapter:
            if not ((folder := Path(adapter or checkpoint)) / ADAPTER_CONFIG).is_file():
                raise self.refusal(f"{folder} has no {ADAPTER_CONFIG}. Correct `adapter`.")
            read = (*ADAPTER, *SETTINGS) if adapter else ADAPTER
            pinned = self.pin("adapter", folder, matching(folder, read), read)
            self.lora = pinned if adapter else None
            self.origin |= {"adapter": folder.absolute().name, "adapter_sha256": pinned.sha256}

    @cached_property
    def for_each_context(self) -> list[Self]:
        shorter = (
            self.but(graph_context=n, longest=self.context_length) for n in self.contexts[:-1]
        )
        return [*shorter, self]
