"""LiteRT's packages are installed apart, and only when an entry needs them."""

import sys
from pathlib import Path

from npu_assets.fetch.environments import site_of, versions_in


def attach(environment: Path) -> None:
    """Make LiteRT's packages importable in this process.

    Their lock leaves out what the workflow has, so they join its Python, and not the reverse.
    """
    if (site := str(site_of(environment))) not in sys.path:
        sys.path.append(site)


def read_versions(environment: Path) -> dict[str, str]:
    """Return the installed versions of LiteRT and its quantiser, for the manifest."""
    named = versions_in(environment)
    return {name: named[name] for name in ("ai-edge-litert", "ai-edge-quantizer")}
