"""A plan holds one entry's settings for one chip, with defaults filled in and files hashed."""

from collections.abc import Callable
from typing import Any

from npu_assets.config.entry import Entry
from npu_assets.config.settings import Variant
from npu_assets.flow.pins import Pinboard
from npu_assets.flow.plans import boards, delivered, local
from npu_assets.flow.plans.common import Plan

_PLANNERS: dict[str, Callable[[Variant[Any], Pinboard], Plan[Entry]]] = {
    "local": local.plan_local,
    "hub_export": delivered.plan_export,
    "hub_prebuilt": delivered.plan_prebuilt,
    "binaries": delivered.plan_binaries,
    "onnx": boards.plan_onnx,
    "litert": boards.plan_litert,
}


def make_plan(variant: Variant[Entry], pins: Pinboard) -> Plan[Entry]:
    """Plan a variant, or refuse it if its files are missing or it cannot be built as it stands."""
    return _PLANNERS[variant.entry.source](variant, pins)
