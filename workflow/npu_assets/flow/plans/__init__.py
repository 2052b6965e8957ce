"""A plan holds one entry's settings for one chip, with defaults filled in and files hashed."""

from collections.abc import Callable
from typing import Any

from npu_assets.config.checkpoint_tasks import Description, detect_task
from npu_assets.config.entry import Entry
from npu_assets.config.local import LocalEntry
from npu_assets.config.settings import Variant
from npu_assets.encoders.tasks import TASKS as ENCODER_TASKS
from npu_assets.flow.pins import Pinboard
from npu_assets.flow.plans import boards, delivered, encoders, local, speech, vision
from npu_assets.flow.plans.common import Plan
from npu_assets.flow.plans.descriptions import describe_checkpoint
from npu_assets.flow.plans.origin import make_entry_error

# The planners of `source: local`. A task with none goes to the language models', which refuses it.
_TASK_PLANNERS: dict[str, Callable[[Variant[LocalEntry], Pinboard, Description], Plan[Entry]]] = {
    **dict.fromkeys(ENCODER_TASKS, encoders.plan_encoder),
    "speech-recognition": speech.plan_speech,
    "vision-language": vision.plan_vision,
}


def _plan_by_task(variant: Variant[LocalEntry], pins: Pinboard) -> Plan[Entry]:
    description = describe_checkpoint(variant, pins)
    task = variant.entry.choose_task(description)
    if task == "text-generation" and detect_task(description) == "vision-language":
        raise make_entry_error(variant, "this model is built with its vision tower. Remove `task`.")
    if planner := _TASK_PLANNERS.get(task):
        if variant.entry.adapters[1:]:
            raise make_entry_error(variant, "only a language model takes a list as `adapter`.")
        return planner(variant, pins, description)
    return local.plan_local(variant, pins)


_PLANNERS: dict[str, Callable[[Variant[Any], Pinboard], Plan[Entry]]] = {
    "local": _plan_by_task,
    "hub_export": delivered.plan_export,
    "hub_prebuilt": delivered.plan_prebuilt,
    "binaries": delivered.plan_binaries,
    "onnx": boards.plan_onnx,
    "litert": boards.plan_litert,
}


def make_plan(variant: Variant[Entry], pins: Pinboard) -> Plan[Entry]:
    """Plan a variant, or refuse it if its files are missing or it cannot be built as it stands."""
    return _PLANNERS[variant.entry.source](variant, pins)
