"""Python environments of their own, for tools whose pins clash with the workflow's."""

import os
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from uv import find_uv_bin

from npu_assets.base.errors import BuildError
from npu_assets.base.tools import run_tool

_LINES_SHOWN = 8
_REINSTALL = "Install npu-assets again."


def python_of(environment: Path) -> Path:
    """Return the absolute path of an environment's interpreter."""
    return environment.absolute() / "bin" / "python"


def site_of(environment: Path) -> Path:
    """Return an environment's site-packages folder."""
    base = str(environment.absolute())
    return Path(sysconfig.get_path("purelib", "venv", {"base": base, "platbase": base}))


def versions_in(environment: Path) -> dict[str, str]:
    """Return the version of each package in an environment, sorted by name."""
    found = metadata.distributions(path=[str(site_of(environment))])
    return dict(sorted((package.name.replace("_", "-"), package.version) for package in found))


def prefer_packages_of(environment: Path | None) -> dict[str, str]:
    """Return variables that make a child Python prefer the environment's packages to its own."""
    if not environment:
        return {}
    paths = (str(site_of(environment)), os.environ.get("PYTHONPATH"))
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def variables_for(environment: Path) -> dict[str, str]:
    """Return this process's variables, as they would be with `environment` activated."""
    kept = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONHOME")}
    path = f"{python_of(environment).parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    return {**kept, "PATH": path, "VIRTUAL_ENV": str(environment.absolute())}


def _index() -> dict[str, str]:
    """Return the variable that gives uv pip's index, if any. uv does not read pip's settings."""
    ask = [sys.executable, "-m", "pip", "config", "get", "global.index-url"]
    if not (url := os.environ.get("PIP_INDEX_URL")):
        configured = run_tool(ask, _REINSTALL, on_line=str)  # it may hold a password
        url = "" if configured.status else configured.output.rpartition("\n")[2]
    return {"UV_DEFAULT_INDEX": url} if url else {}


def create(*, lock: Path, output: Path) -> None:
    """Install exactly the packages of a hashed lock. The environment can be moved afterwards."""
    variables = _index() | variables_for(output)
    commands: list[list[str | Path]] = [
        ["venv", "--no-project", "--relocatable", "--python", sys.executable, output.absolute()],
        ["pip", "sync", "--require-hashes", "--python", python_of(output), lock.absolute()],
    ]
    for command in commands:
        done = run_tool([find_uv_bin(), "--quiet", *command], _REINSTALL, env=variables)
        if done.status:
            said = "\n".join(done.output.strip().splitlines()[:_LINES_SHOWN])
            raise BuildError(
                f"The packages of {lock.name} could not be installed. Check the network and the"
                f" free disk space, then run again. uv said:\n{said}"
            )
