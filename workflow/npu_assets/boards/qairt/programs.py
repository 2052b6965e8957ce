"""This module starts the QAIRT SDK's converters and its compiler."""

import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from npu_assets.base.errors import BuildError
from npu_assets.base.tools import run_tool
from npu_assets.qnn.sdk import HOST


def _make_variables(sdk: Path, python: Path | None) -> dict[str, str]:
    """Do as the SDK's envsetup.sh does. Its scripts take the first Python on the PATH."""
    own = Path(sys.prefix, "bin") if sys.prefix != sys.base_prefix else None
    inherited = [part for part in os.get_exec_path() if Path(part) != own]
    paths: dict[str, list[object]] = {
        "PATH": [python and python.absolute().parent, sdk / "bin" / HOST, *inherited],
        "LD_LIBRARY_PATH": [sdk / "lib" / HOST, os.environ.get("LD_LIBRARY_PATH")],
        "PYTHONPATH": [sdk / "lib" / "python"],
    }
    joined = {name: os.pathsep.join(map(str, filter(None, p))) for name, p in paths.items()}
    return {**os.environ, **joined, "QNN_SDK_ROOT": str(sdk), "QAIRT_SDK_ROOT": str(sdk)}


def run(
    sdk: Path, python: Path | None, command: Sequence[str | Path], folder: Path, result: Path
) -> None:
    """Run one of the SDK's programs in `folder`. They can fail and still exit with 0."""
    sdk, program = sdk.absolute(), command[0]
    if python and not python.is_file():
        raise BuildError(f"qairt_python names {python}, which does not exist. Correct it.")
    words = [str(word) for word in (sdk / "bin" / HOST / program, *command[1:])]
    print(shlex.join(words), flush=True)
    unpack = "Unpack the SDK again, so that its programs are executable."
    done = run_tool(words, unpack, cwd=folder, env=_make_variables(sdk, python))
    if done.status or not (result.is_file() and result.stat().st_size):
        remedy = "See its messages in the log, or remove `compiler` to use the built-in one."
        if "ModuleNotFoundError" in done.last_words or "ImportError" in done.last_words:
            remedy = "Set `qairt_python` to a Python that has the SDK's dependencies."
        fault = done.ending if done.status else "wrote no result"
        raise BuildError(f"The SDK's {program} {fault}. {remedy}{done.last_words}")
