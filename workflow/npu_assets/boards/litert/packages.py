"""Reaching LiteRT's packages, which are installed apart and only when an entry needs them."""

import sys
from pathlib import Path

from npu_assets.fetch.environments import site_of, versions_in


def attach(environment: Path) -> None:
    """Their lock leaves out what the workflow has, so they join its Python, and not the reverse."""
    if (site := str(site_of(environment))) not in sys.path:
        sys.path.append(site)


def versions(environment: Path) -> dict[str, str]:
    named = versions_in(environment)
    return {name: named[name] for name in ("ai-edge-litert", "ai-edge-quantizer")}
