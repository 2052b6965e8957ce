"""A kit carries a job and its wheels to a machine that is out of reach, and a result back."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.formats import read_versioned
from npu_assets.base.tools import run_tool
from npu_assets.config.devices import KitDevice
from npu_assets.devices.check_scripts import SCRIPTS, Run
from npu_assets.devices.job import Job, add_tasks
from npu_assets.devices.readiness import Facts
from npu_assets.devices.transport import Transport

_TAGS = {
    "win_arm64": ["win_arm64"],
    "linux_aarch64": [
        "manylinux2014_aarch64",
        *(f"manylinux_2_{glibc}_aarch64" for glibc in range(17, 36)),
    ],
}
_LAUNCHER = "run_kit.py"
_README = """\
An offline check of the bundle {name} on {platform}.

1. Copy this folder to the device, which needs Python {pythons}. Nothing is installed there.
2. Run:  python run_kit.py
3. Take result.json back, to the path that `result` of the `transport: kit` device names.

The wheels keep their own licences, Qualcomm's among them. Read those before you pass a kit on.
"""


class KitResult(BaseModel):
    """A kit writes this to result.json on the device."""

    format_version: int = 1
    job_sha256: str
    emulator: bool
    facts: Facts
    runs: list[Run]


class KitTransport(Transport):
    """This transport reaches no device, but reads the result that a kit brought back."""

    def __init__(self, device: KitDevice) -> None:
        self._path, self.address = device.result, f"kit {device.result}"
        again = "Build kits/<name>-<platform>, run it on the device, and put its result.json there."
        if not self._path.is_file():
            raise BuildError(f"There is no result at {self._path}. {again}")
        self._result = read_versioned(self._path, KitResult, again)
        if self._result.emulator and not device.emulator:
            raise BuildError(f"{self._path} is from an emulator, not a device. {again}")

    def probe(self, packages: Sequence[str]) -> Facts:
        """Return the facts that the kit recorded."""
        return self._result.facts

    def run(self, job: Job) -> Iterator[Run]:
        """Yield the kit's recorded runs, provided that they are of this very job."""
        if self._result.job_sha256 != job.sha256 or len(self._result.runs) != len(job.commands):
            raise BuildError(
                f"{self._path} is the result for another bundle, or for other checks. Build the"
                " kit again, run it, and bring its result back."
            )
        yield from self._result.runs


def download_wheels(*, lock: Path, platform: str, python: str, output: Path) -> None:
    """Download the wheels of `lock` for a device's platform and Python.

    pip holds each wheel to its hash in `lock`, and uses the index that it is set up with.
    """
    words = [
        *(sys.executable, "-m", "pip", "download", "--disable-pip-version-check", "--quiet"),
        *("--no-deps", "--require-hashes", "--only-binary=:all:", f"--python-version={python}"),
        *(f"--platform={tag}" for tag in _TAGS[platform]),
        *(f"--requirement={lock}", f"--dest={output}"),
    ]
    done = run_tool(words, "Install npu-assets again.")
    if done.status:
        raise BuildError(
            f"pip could not download the wheels of {lock.name} for Python {python}. Check the"
            f" network, and that this environment has pip.{done.last_words}"
        )


def write_kit(
    *,
    bundle: Path,
    recorded: Path | None,
    replay: Path | None,
    scripts: list[Path],
    settings: dict[str, Any],
    packages: list[str],
    performance_modes: list[str],
    platform: str,
    pythons: list[str],
    wheels: list[Path],
    output: Path,
    tasks: Path | None = None,
) -> None:
    """Write a folder that checks the bundle offline: the job, run_kit.py and the wheels.

    `wheels` has a folder for each of `pythons`.
    """
    job = Job(
        bundle, recorded, replay, scripts, add_tasks(settings, tasks), packages, performance_modes
    )
    by_python = {
        python: {f"wheels/{path.name}": path for path in files.members(folder)}
        for python, folder in zip(pythons, wheels, strict=True)
    }
    packed = {name: path for found in by_python.values() for name, path in found.items()}
    for name, path in {**job.files, **packed, _LAUNCHER: SCRIPTS / _LAUNCHER}.items():
        (output / name).parent.mkdir(parents=True, exist_ok=True)
        is_cached = "/" in name and not name.startswith("npu_runner/")
        transfer = files.link if is_cached else files.copy  # never link the installed code
        transfer(path, output / name)
    described = {
        "format_version": 1,
        "platform": platform,
        "performance_modes": performance_modes,
        "wheels": {python: list(found) for python, found in by_python.items()},
        "wheel_hashes": {name: files.sha256(path) for name, path in packed.items()},
        "job": job.describe(),
    }
    files.write_json(output / "kit.json", described)
    text = _README.format(name=job.manifest.name, platform=platform, pythons=" or ".join(pythons))
    (output / "README.txt").write_text(text, encoding="utf-8")
