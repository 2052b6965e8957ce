"""Reaching LiteRT's packages, which are installed apart and only when an entry needs them."""

import sys
import sysconfig
from importlib import metadata
from pathlib import Path


def site_of(environment: Path) -> Path:
    base = str(environment.absolute())
    return Path(sysconfig.get_path("purelib", "venv", {"base": base, "platbase": base}))


def attach(environment: Path) -> None:
    """Their lock leaves out what the workflow has, so they join its Python, and not the reverse."""
    if (site := str(site_of(environment))) not in sys.path:
        sys.path.append(site)


def versions(environment: Path) -> dict[str, str]:
    found = metadata.distributions(path=[str(site_of(environment))])
    named = {package.name.replace("_", "-"): package.version for package in found}
    return {name: named[name] for name in ("ai-edge-litert", "ai-edge-quantizer")}
