"""Reproducible, validated model bundles for Snapdragon NPUs."""

import os
from typing import TYPE_CHECKING, Any

from npu_assets.base.errors import BuildError

if TYPE_CHECKING:
    from npu_assets.api import Built, Estimate, build, estimate, verify
    from npu_assets.bundle.results import Check

__all__ = ["BuildError", "Built", "Check", "Estimate", "build", "estimate", "verify"]
__version__ = "0.3.0"

# ONNX Runtime reads this on import. Setting it here covers this process and all its children.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def __getattr__(name: str) -> Any:
    """Every job imports this module, and none needs the API."""
    if name not in __all__:
        raise AttributeError(f"module 'npu_assets' has no attribute '{name}'")
    from npu_assets import api

    return getattr(api, name)
