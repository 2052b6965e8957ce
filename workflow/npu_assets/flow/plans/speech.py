"""`source: local` builds a Whisper's encoder and decoder on this host."""

from dataclasses import dataclass
from typing import Any

from npu_assets.base.errors import BuildError
from npu_assets.base.resources import PACKAGE
from npu_assets.config.checkpoint_tasks import Description
from npu_assets.config.compilers import environment_for
from npu_assets.config.local import LocalEntry
from npu_assets.config.model_files import SPEECH_FILES
from npu_assets.config.runtime import Runtime
from npu_assets.config.settings import Variant
from npu_assets.flow.pinned import Pinned
from npu_assets.flow.pins import Pinboard
from npu_assets.flow.plans.adapters import locate_model
from npu_assets.flow.plans.attachments import pin_samples
from npu_assets.flow.plans.common import OPTIMIZATION_LEVEL
from npu_assets.flow.plans.llm import LlmPlan, pin_tasks
from npu_assets.flow.plans.origin import make_entry_error, refuse_other_settings
from npu_assets.flow.plans.tools import Tools

_SOUNDS = PACKAGE / "media/sounds"
_DEFAULT_MAX_KL = {"fp16": 0.005, "w8a16": 0.02}
_SETTINGS = (
    *("adapter", "adapter_revision", "calibration", "layers_per_part", "precision"),
    *("qairt_version", "validation.data", "validation.emulator_minutes", "validation.max_kl"),
    *("validation.max_emulator_kl", "validation.max_task_drop", "validation.max_wer_rise"),
    *("validation.min_replay_sqnr_db", "validation.tasks", "runs_in"),
)
_LANGUAGE_MODEL_RUNTIME = (
    *("device_filtering_options", "enable_htp_shared_memory_allocator", "log_level"),
    *("low_memory", "sampling"),
)


@dataclass(frozen=True, eq=False, kw_only=True)
class SpeechPlan(LlmPlan[LocalEntry]):
    """This is the plan of a Whisper, whose checkpoint is found as a language model's is."""

    precision: str
    calibration: Pinned | None
    """The recordings to calibrate on. At fp16 there are none."""
    data: Pinned | None
    """The recordings to evaluate on, besides any tasks."""

    @property
    def source(self) -> str:
        """Rules choose by this. Whisper has rules of its own, and shares few of `local`'s."""
        return "speech"

    @property
    def runtimes(self) -> tuple[str, ...]:
        """Genie runs no Whisper."""
        return ("genai",)

    @property
    def max_kl(self) -> float:
        """The limit of the check `quality`."""
        return self.entry.validation.max_kl or _DEFAULT_MAX_KL[self.precision]

    @property
    def device_settings(self) -> dict[str, Any]:
        """The limit that the check on a device applies."""
        return {"max_kl": self.entry.validation.max_emulator_kl}

    @property
    def provenance(self) -> dict[str, Any]:
        """Where the model came from, for the manifest."""
        return super().provenance | {"kind": self.entry.source}

    def _reduce_for_trial(self, runtime: Runtime) -> Runtime:
        return Runtime()

    def _explain_no_twin(self) -> str | None:
        return None


def plan_speech(variant: Variant[LocalEntry], pins: Pinboard, _: Description) -> SpeechPlan:
    """Plan an entry whose checkpoint is a Whisper."""
    entry = variant.entry
    try:
        precision = entry.choose_speech_precision(variant.chip)
    except BuildError as error:
        raise make_entry_error(variant, error) from None
    refuse_other_settings(variant, "a speech model", _SETTINGS)
    if unsuited := entry.runtime.model_fields_set.intersection(_LANGUAGE_MODEL_RUNTIME):
        raise make_entry_error(variant, f"`runtime.{min(unsuited)}` is not for Whisper. Remove it.")
    model, tasks = locate_model(variant, pins, SPEECH_FILES), pin_tasks(variant, pins)
    given = pin_samples(variant, pins, "calibration", entry.calibration)
    data = pin_samples(variant, pins, "validation.data", entry.validation.data)
    asked: dict[str, Any] = {
        "precision": precision,
        "vtcm_mb": variant.chip.vtcm_mb,
        "optimization_level": OPTIMIZATION_LEVEL,
    }
    calibration = None
    if precision != "fp16":
        calibration = given or pins.hash(_SOUNDS / "calibration")
        asked["calibration"] = given.sha256 if given else "built-in"
    if environment_for(entry.qairt_version):
        asked["qairt_version"] = entry.qairt_version
    return SpeechPlan(
        variant=variant,
        tools=Tools(pins, ("check_speech.py",)),
        tasks=tasks,
        origin=model.origin,
        adapter=model.adapter,
        adapter_origin=model.adapter_origin,
        asked=asked,
        environment=environment_for(entry.qairt_version),
        precision=precision,
        calibration=calibration,
        data=data or (None if tasks else pins.hash(_SOUNDS / "evaluation")),
    )
