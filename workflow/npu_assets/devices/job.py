"""A job says what is to be checked on a device, whatever the way there."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from npu_assets.base import files
from npu_assets.bundle.manifest import Manifest, read_manifest
from npu_assets.devices.check_scripts import RUNNER, list_runner_files, make_script_command
from npu_runner.kit import digest_job

REPLAY_SCRIPT = "check_replay.py"
LLM_SCRIPTS = {"genai": "check_llm.py", "genie": "check_genie.py"}


def add_tasks(settings: dict[str, Any], tasks: Path | None) -> dict[str, Any]:
    """Return the check scripts' settings with the tokenised tasks added, if there are any."""
    return settings | {"tasks": files.read_json(tasks)["cases"]} if tasks else settings


@dataclass(frozen=True)
class Job:
    """A job holds the bundle, recordings, scripts and settings for one validation on a device."""

    bundle: Path
    recorded: Path | None
    replay: Path | None
    scripts: list[Path]
    """The bundle's own check script, then the others. They go beside the package npu_runner."""
    settings: dict[str, Any]
    packages: list[str]
    performance_modes: list[str]

    @cached_property
    def manifest(self) -> Manifest:
        """The manifest of the bundle to check."""
        return read_manifest(self.bundle)

    @cached_property
    def files(self) -> dict[str, Path]:
        """Every file that a device with Python needs, by its path there."""
        found = {path.name: path for path in self.scripts}
        found |= {str(path.relative_to(RUNNER.parent)): path for path in list_runner_files()}
        folders = {"bundle": self.bundle, "recorded": self.recorded, "replay": self.replay}
        for name, folder in folders.items():
            if folder:
                found |= {f"{name}/{p.relative_to(folder)}": p for p in files.members(folder)}
        return found

    @cached_property
    def hashes(self) -> dict[str, str]:
        """Each file's SHA-256. The bundle's are the manifest's, so a changed one cannot arrive."""
        known = {f"bundle/{name}": record.sha256 for name, record in self.manifest.files.items()}
        return {name: known.get(name) or files.sha256(path) for name, path in self.files.items()}

    @property
    def commands(self) -> list[list[str]]:
        """The scripts to run, with their arguments: one for each runtime, then the replay."""
        names = [script.name for script in self.scripts[:1]]
        if runtimes := self.manifest.runtimes:
            travelling = {script.name for script in self.scripts}
            by_runtime = LLM_SCRIPTS | {"genai": names[0]}
            names = [by_runtime[name] for name in runtimes if by_runtime.get(name) in travelling]
        own = [
            make_script_command(name, "bundle", "recorded" if self.recorded else None)
            for name in names
        ]
        return (
            [*own, make_script_command(REPLAY_SCRIPT, "bundle", "replay")] if self.replay else own
        )

    def describe(self) -> dict[str, Any]:
        """Return all that decides whether the job passes."""
        return {
            "files": self.hashes,
            "commands": self.commands,
            "settings": self.settings,
            "packages": self.packages,
        }

    @property
    def sha256(self) -> str:
        """The hash that ties a kit's result to this job."""
        return digest_job(self.describe())
