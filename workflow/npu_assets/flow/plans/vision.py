"""A vision-language entry is a local language model with a tower, calibrated on pictures too."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from npu_assets.config.checkpoint_tasks import Description
from npu_assets.config.local import VISION_SETTINGS, LocalEntry
from npu_assets.config.model_files import SETTINGS, VISION_FILES
from npu_assets.config.settings import Variant
from npu_assets.flow.pinned import Pinned
from npu_assets.flow.pins import Pinboard
from npu_assets.flow.plans.attachments import pin_samples
from npu_assets.flow.plans.local import LocalPlan, plan_local
from npu_assets.flow.plans.origin import make_entry_error


@dataclass(frozen=True, eq=False, kw_only=True)
class VisionPlan(LocalPlan):
    """Samples with pictures are set apart here. The steps for text get only those without."""

    checkpoint_files = (*SETTINGS, *VISION_FILES)
    has_tower = True

    picture_evaluation: Pinned | None
    picture_tasks: Pinned | None

    @cached_property
    def for_calibration_photographs(self) -> Self | None:
        """The plan that installs the built-in photographs, if calibration needs them."""
        return None if self.picture_calibration else replace(self, environment="photographs")

    @cached_property
    def for_evaluation_photographs(self) -> Self | None:
        """The plan that installs the built-in photographs, if the checks need them."""
        return None if self.picture_evaluation else replace(self, environment="photographs")


def _holds_pictures(path: Path | None) -> bool:
    from npu_assets.text.attachments import holds_pictures  # slow to import, and seldom needed

    return path is not None and holds_pictures(path)


def plan_vision(variant: Variant[LocalEntry], pins: Pinboard, _: Description) -> VisionPlan:
    """Plan an entry whose checkpoint is a vision-language model."""
    entry, validation = variant.entry, variant.entry.validation
    given = {
        "calibration": entry.calibration,
        "validation.text": validation.text,
        "validation.tasks": validation.tasks,
    }
    pictures = {
        setting: pin_samples(variant, pins, setting, path)
        for setting, path in given.items()
        if _holds_pictures(path)
    }
    if validation.data and "validation.text" in pictures:
        raise make_entry_error(
            variant, "validation.text and validation.data both hold pictures. Keep one."
        )
    if not validation.twin and "validation.tasks" in pictures:
        raise make_entry_error(
            variant, "only the twin answers tasks with pictures. Remove `twin: false`."
        )
    text = plan_local(variant, pins, VISION_FILES, VISION_SETTINGS, set_apart=pictures)
    calibration = pictures.get("calibration")
    asked = {
        **text.asked,
        "image_tiles": entry.image_tiles,
        "picture_calibration": calibration.sha256 if calibration else "built-in",
    }
    data = pin_samples(variant, pins, "validation.data", validation.data)
    inherited = {field.name: getattr(text, field.name) for field in fields(text)}
    inherited |= {"asked": asked, "picture_calibration": calibration}
    return VisionPlan(
        **inherited,
        picture_evaluation=data or pictures.get("validation.text"),
        picture_tasks=pictures.get("validation.tasks"),
    )
