"""The Python API estimates, builds and verifies. `npu_assets` offers these names itself."""

import os
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from npu_assets.base import files
from npu_assets.base.errors import BuildError, explain
from npu_assets.base.tools import run_tool
from npu_assets.bundle.results import Check, read_report
from npu_assets.config.load import load_config
from npu_assets.flow.launch import make_snakemake_command
from npu_assets.report.estimates import Estimate as Estimate
from npu_assets.report.estimates import estimate_entries

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Built:
    """A build returns this for each bundle that it published."""

    name: str
    """The bundle's name."""
    path: Path
    """The bundle's folder, as an absolute path."""
    verdict: str
    """The strongest evidence that passed."""
    checks: list[Check]
    """Every check, as in `validation.json`."""


def _echo(line: str) -> str:
    print(line, file=sys.stderr)
    return line


def _split_config(config: Mapping[str, Any] | PathLike | None) -> tuple[list[Path], dict[str, Any]]:
    if isinstance(config, Mapping):
        return [], to_jsonable_python(config, fallback=str)
    return [] if config is None else [Path(config)], {}


def _check_cores(cores: object) -> None:
    if cores is not None and not (isinstance(cores, int) and cores > 0):
        raise BuildError(f"cores is {cores!r}. Give 1 or more, or None for all.")


def build(
    *names: str,
    config: Mapping[str, Any] | PathLike | None = None,
    workdir: PathLike = ".",
    cores: int | None = None,
) -> list[Built]:
    """Build, validate and publish the entries `names`. An entry gives a result for each chip.

    `config`, a mapping or a YAML file, adds to the config of `workdir`. Relative paths in it start
    at `workdir`. `cores` is all by default. Progress goes to stderr. Any fault, a failed check
    included, is a `BuildError` that names the cause and the fix.
    """
    if not names or not all(isinstance(name, str) for name in names):
        raise BuildError('Name at least one entry to build, as in build("a", "b").')
    _check_cores(cores)
    folder = Path(workdir).absolute()
    try:
        given, overrides = _split_config(config)
        settings = load_config(given, overrides, folder)
        wanted = {v.name: None for name in names for v in settings.select(name)}
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            if overrides:
                given.append(Path(scratch, "config.json"))
                files.write_json(given[-1], overrides)
            words = [*(f"assets/{name}" for name in wanted), f"--cores={cores or 'all'}"]
            command, variables = make_snakemake_command(words, given)
            env, remedy = os.environ | variables, "Install npu-assets again."
            done = run_tool(command, remedy, env=env, cwd=folder, on_line=_echo)
    except OSError as error:
        raise BuildError(explain(error)) from error
    if done.status:
        cause = f"\n{done.output}".partition("\nerror: ")[2]
        raise BuildError(cause or f"The workflow {done.ending}.{done.last_words}")
    reports = {name: read_report(folder / f"reports/{name}/validation.json") for name in wanted}
    return [Built(n, folder / "assets" / n, r.verdict, r.checks) for n, r in reports.items()]


def estimate(
    *names: str,
    config: Mapping[str, Any] | PathLike | None = None,
    workdir: PathLike = ".",
    cores: int | None = None,
) -> list[Estimate]:
    """Estimate what `build` would give and take. It reads no weights and writes nothing."""
    if not names or not all(isinstance(name, str) for name in names):
        raise BuildError('Name at least one entry, as in estimate("a", "b").')
    _check_cores(cores)
    folder = Path(workdir).absolute()
    try:
        return estimate_entries(load_config(*_split_config(config), folder), names, folder, cores)
    except OSError as error:
        raise BuildError(explain(error)) from error


def verify(
    path: PathLike, *, qnn_sdk_root: PathLike | None = None, public_key: PathLike | None = None
) -> list[Check]:
    """Check a bundle's folder or archive, and return the checks; a `BuildError` names a fault.

    With `public_key`, the archive must have that key's signature beside it.
    """
    from npu_assets.validate.structure_level import verify_bundle  # it loads the runtimes

    sdk = Path(qnn_sdk_root) if qnn_sdk_root else None
    try:
        return verify_bundle(Path(path), sdk, public_key=Path(public_key) if public_key else None)
    except OSError as error:
        raise BuildError(explain(error)) from error
