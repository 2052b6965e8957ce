"""A local encoder is planned as an ONNX model that a rule exports, with samples that one makes."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from npu_assets.config.boards import BoardValidation, OnnxEntry
from npu_assets.config.checkpoint_tasks import Description
from npu_assets.config.compilers import environment_for
from npu_assets.config.local import ENCODER_SETTINGS, LocalEntry
from npu_assets.config.model_files import SETTINGS, sample_files
from npu_assets.config.settings import Variant
from npu_assets.config.validation import Validation
from npu_assets.encoders.pytorch.job import LENGTH_AXIS, MODEL
from npu_assets.encoders.tasks import EMULATED_SAMPLES, ENCODER_FILES, TASKS
from npu_assets.encoders.torch_environment import VARIABLE, read_torch_versions
from npu_assets.flow.pinned import Pinned
from npu_assets.flow.pins import Pinboard
from npu_assets.flow.plans.adapters import locate_model
from npu_assets.flow.plans.boards import CHECK_SCRIPTS, OnnxPlan, SampleFiles, describe_compiling
from npu_assets.flow.plans.origin import Origin, make_entry_error, refuse_other_settings
from npu_assets.flow.plans.tools import Tools

_SETTINGS = (
    *ENCODER_SETTINGS,
    *("adapter", "adapter_revision", "precision", "calibration", "qairt_version", "runs_in"),
)
_TEXT_SETTINGS = ("context_length", "weight_sharing")
_ONNX_LIMITS = {*Validation.model_fields, "min_sqnr_db", "min_slice_sqnr_db"}
_MIN_COSINE = {"w8a8": 0.95, "w8a16": 0.99, "auto": 0.99, "fp16": 0.99}


@dataclass(frozen=True, eq=False, kw_only=True)
class EncoderPlan(OnnxPlan):
    """This is the plan of a local encoder. Its `entry` is the ONNX entry that stands for it."""

    checkpoint_files = SETTINGS
    is_encoder = True

    local: LocalEntry
    """The entry as the config gives it."""
    task: str
    adapter: Pinned | None
    adapter_origin: Origin | None
    calibration: Pinned | None
    evaluation: Pinned | None
    torch_python: Path | None
    shorter_length: int | None = None
    """Set on the plans of all lengths but the longest."""

    @property
    def folder(self) -> None:
        """The model's folder is the export's, and never the user's."""
        return None

    @property
    def checkpoint(self) -> Pinned | None:
        """The user's folder, without its README and licences."""
        return self.origin.folder

    @property
    def notices(self) -> Pinned | None:
        """The user's folder, with its README and licences."""
        return self.origin.folder_with_notices

    @cached_property
    def for_adapter(self) -> Self | None:
        """The plan that fetches the adapter, if that is on Hugging Face."""
        return replace(self, origin=self.adapter_origin) if self.adapter_origin else None

    def resolve_commits(self) -> list[str | None]:
        """Return the commits of the adapter and of the checkpoint."""
        return [self.for_adapter.commit if self.for_adapter else None, self.commit]

    @cached_property
    def for_torch(self) -> Self | None:
        """The plan that installs PyTorch, unless the user names a Python that has it."""
        return None if self.torch_python else replace(self, environment="torch")

    @property
    def torch_versions(self) -> dict[str, str] | None:
        """The packages of the user's Python, which stand in the export's key for the lock."""
        if not self.torch_python:
            return None
        with_peft = "adapter" in self.origin.facts
        return read_torch_versions(self.torch_python, with_peft=with_peft)

    @cached_property
    def for_photographs(self) -> Self | None:
        """The plan that installs the built-in photographs, if they are needed."""
        is_needed = TASKS[self.task].takes_pictures and not self.calibration
        return replace(self, environment="photographs") if is_needed else None

    @property
    def lengths(self) -> tuple[int, ...]:
        """The lengths that the entry asks for. With none, the export chooses one."""
        return self.local.context_length if "context_length" in self.local.model_fields_set else ()

    @cached_property
    def for_shorter_lengths(self) -> list[Self]:
        """The plan of each length but the longest."""
        return [replace(self, shorter_length=length) for length in self.lengths[:-1]]

    @cached_property
    def for_longest(self) -> Self | None:
        """On the plan of a shorter length: the plan whose calibration it takes over."""
        return replace(self, shorter_length=None) if self.shorter_length else None

    @property
    def is_searched(self) -> bool:
        """Whether the operators that need 16 bits have yet to be found, on the longest length."""
        return super().is_searched and not self.shorter_length

    @property
    def ships_unshared(self) -> bool:
        """Whether the published binaries are free of weight sharing, as the emulator needs."""
        return len(self.lengths) < 2 or not self.local.shares_weights(self.chip)

    @property
    def shared(self) -> bool:
        """Whether one binary holds the graphs of all lengths."""
        return not (self.is_trial or self.ships_unshared)

    @property
    def onnx_source(self) -> dict[str, Any]:
        """What it takes to open the exported model at this plan's length."""
        if len(self.lengths) < 2:
            return super().onnx_source
        length = self.shorter_length or self.lengths[-1]
        return super().onnx_source | {"shapes": {LENGTH_AXIS: length}}

    @property
    def limits(self) -> dict[str, float | None]:
        """The limits of the check `answers`."""
        validation = self.local.validation
        return {
            "min_agreement": validation.min_agreement,
            "min_cosine": validation.min_cosine or _MIN_COSINE[self.precision],
            "max_accuracy_drop": validation.max_accuracy_drop,
        }

    @property
    def label(self) -> dict[str, Any]:
        """What the manifest says about the entry."""
        source = {"kind": "local", **self.origin.facts}
        if self.remote:
            source |= {"checkpoint": self.remote.repository, "revision": self.commit}
        if self.for_adapter:
            source["adapter_revision"] = self.for_adapter.commit
        label = super().label
        label["settings"].pop("random_inputs")
        if not self.samples.ranges:
            own = self.calibration
            label["settings"]["calibration"] = own.sha256 if own else "built-in"
        return label | {"source": source}


def _refuse_unsuited_settings(variant: Variant[LocalEntry], task: str) -> None:
    entry, chip, kind = variant.entry, variant.chip, TASKS[task]
    taken = {*_SETTINGS, *(() if kind.takes_pictures else _TEXT_SETTINGS)}
    if task != "object-detection":
        taken.remove("image_size")
    if task not in ("embedding", "image-features"):
        taken.remove("validation.min_cosine")
    if task not in ("text-classification", "image-classification"):
        taken.remove("validation.max_accuracy_drop")
    refuse_other_settings(variant, kind.title, taken)
    try:
        entry.runtime.refuse_genai_settings()
    except ValueError as error:
        raise make_entry_error(variant, f"runtime: {error}") from None
    if entry.precision == "w4a16":
        raise make_entry_error(variant, "w4a16 is for language models. Use w8a16, w8a8 or fp16.")
    if entry.precision == "fp16" and not chip.fp16:
        raise make_entry_error(variant, f"the NPU of {chip.name} has no fp16. Use w8a16 or w8a8.")
    if entry.allow_cpu_fallback and len(entry.context_length) > 1:
        raise make_entry_error(variant, "allow_cpu_fallback takes one context_length. Give one.")


def _make_onnx_entry(entry: LocalEntry, task: str) -> OnnxEntry:
    validation = BoardValidation(
        **entry.validation.model_dump(include=_ONNX_LIMITS),
        samples=entry.validation.samples or EMULATED_SAMPLES,
        min_top1=0,  # the check `answers` judges the labels
        padding_mask="attention_mask" if task in ("embedding", "token-classification") else None,
    )
    return OnnxEntry.model_construct(
        source="onnx",
        path=Path(MODEL),
        validation=validation,
        **{key: getattr(entry, key) for key in ("chip", "devices", "runtime", "precision")},
        allow_cpu_fallback=entry.allow_cpu_fallback,
    )


def _find_torch_python(pins: Pinboard) -> Path | None:
    """An environment's folder stands for its Python."""
    named = pins.config.torch_python or os.environ.get(VARIABLE)
    if not named:
        return None
    path = Path(named).absolute()
    return path / "bin" / "python" if path.is_dir() else path


def plan_encoder(variant: Variant[LocalEntry], pins: Pinboard, model: Description) -> EncoderPlan:
    """Plan an entry with `source: local` whose checkpoint is an encoder."""

    def pin(setting: str, path: Path | None) -> Pinned | None:
        if not path:
            return None
        members = sample_files(path) if path.is_dir() else None
        return pins.pin(variant.entry_name, setting, path, members, ["**/*"])

    entry = variant.entry
    task = entry.choose_task(model)
    _refuse_unsuited_settings(variant, task)
    located = locate_model(variant, pins, ENCODER_FILES)
    as_onnx = Variant(variant.name, variant.entry_name, _make_onnx_entry(entry, task), variant.chip)
    environment = environment_for(entry.qairt_version)
    compiler = {"qairt_version": entry.qairt_version} if environment else {}
    return EncoderPlan(
        variant=as_onnx,
        tools=Tools(pins, CHECK_SCRIPTS),
        origin=located.origin,
        samples=SampleFiles(None, pin("ranges", entry.ranges), None),
        asked={"task": task, **describe_compiling(as_onnx), **compiler},
        environment=environment,
        toolchain=None,
        earlier_compiles=(),
        local=entry,
        task=task,
        adapter=located.adapter,
        adapter_origin=located.adapter_origin,
        calibration=pin("calibration", entry.calibration),
        evaluation=pin("validation.data", entry.validation.data),
        torch_python=_find_torch_python(pins),
    )
