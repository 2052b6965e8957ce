"""A working folder in which tests run the workflow as a user does."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import yaml

from npu_assets.base.files import sha256
from support import warm

REPOSITORY = Path(__file__).resolve().parents[2]
UV = Path(sys.executable).with_name("uv")
TOY = {
    "source": "local",
    "checkpoint": "toy",
    "chip": "x-elite",
    "context_length": 64,
    "prompt_window": 8,
}


class Project:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)

    def __truediv__(self, path):
        return self.folder / path

    def configure(self, models, **top_level):
        """Write this folder's config/config.yaml, which adds to the shipped entries."""
        (self / "config").mkdir(exist_ok=True)
        text = yaml.safe_dump({"models": models, **top_level}, sort_keys=False)
        (self / "config/config.yaml").write_text(text)

    def command(self, *arguments, cores=2, brief=False, repository=REPOSITORY):
        """Unless it is `brief`, the output holds Snakemake's log, which names the rules."""
        start = [sys.executable, "-m", "snakemake", "-s", repository / "Snakefile"]
        return [*start, f"--cores={cores}", *([] if brief else ["-p"]), *arguments]

    def run(self, command, env=None, **options):
        """Run a command here. `.stdout` of the result holds both streams."""
        return subprocess.run(
            command,
            cwd=self.folder,
            env={**os.environ, **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **{"timeout": 900, **options},
        )

    def snakemake(self, *arguments, cores=2, brief=False, **options):
        return self._run_module(self.command(*arguments, cores=cores, brief=brief)[2:], **options)

    def _run_module(self, words, *, cold=False, **options):
        """With `cold`, or with options that no fork could take, a new Python runs the module."""
        is_for_a_new_process = options.keys() - {"env", "errors", "input", "timeout"}
        if cold or is_for_a_new_process or "PYTHONPATH" in options.get("env", ()):
            return self.run([sys.executable, "-m", *words], **options)
        return self.run([*warm.start_python(), *words], **options)

    def _expect(self, result, succeeds):
        assert (result.returncode == 0) == succeeds, result.stdout
        assert "Traceback" not in result.stdout, result.stdout
        return result.stdout

    def build(self, *arguments, **options):
        """Run Snakemake, expect success, and return its output."""
        return self._expect(self.snakemake(*arguments, **options), succeeds=True)

    def fail(self, *arguments, **options):
        """Run Snakemake, expect a failure with no traceback, and return its output."""
        return self._expect(self.snakemake(*arguments, **options), succeeds=False)

    def due(self, *arguments, **options):
        """The rules that a build would run."""
        return rules_in(self.build(*arguments, "-n", **options))

    def plan(self, *arguments, **options):
        """The outputs of each rule that a build would run."""
        return outputs_in(self.build(*arguments, "-n", **options))

    def cli(self, *arguments, succeeds=True, **options):
        words = ["npu_assets", *map(str, arguments)]
        cold = arguments[0] == "build"  # it replaces its process with Snakemake
        return self._expect(self._run_module(words, cold=cold, **options), succeeds)

    def report(self, name):
        return json.loads((self / f"reports/{name}/validation.json").read_text())

    def copy(self, folder):
        """The same project elsewhere, with all its cached work."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        subprocess.run(["cp", "-a", f"{self.folder}/.", folder], check=True)
        return Project(folder)


def rules_in(output):
    """The names of the rules whose jobs Snakemake's output lists as run or as due."""
    heads = (line.split() for line in output.splitlines() if line.endswith(":"))
    kinds = ("rule", "localrule", "checkpoint", "localcheckpoint")
    return {head[1][:-1] for head in heads if len(head) == 2 and head[0] in kinds}


def outputs_in(output):
    """The same, each with the outputs of its jobs."""
    found = {}
    for step, rest in re.findall(r"^ +output: build/(\w+)/(\S+)", output, re.MULTILINE):
        found.setdefault(step, []).append(f"build/{step}/{rest}")
    return found


def copy_of_the_workflow(folder):
    """The checkout's files as they are now."""
    folder.mkdir(exist_ok=True)
    names = ["LICENSE", "README.md", "Snakefile", "pyproject.toml", ".gitignore"]
    for name in (*names, "config", "envs", "profiles", "rules", "scripts", "workflow"):
        subprocess.run(["cp", "-a", REPOSITORY / name, folder], check=True)
    return folder


def hashes(folder):
    """The SHA-256 of every file in `folder`, hidden ones included, by name."""
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): sha256(path) for path in paths}


def install(folder, requirement):
    """A clean environment with `requirement` and its dependencies, at their locked versions."""
    subprocess.run([UV, "venv", "-q", "--python", sys.executable, folder], check=True)
    lock = (REPOSITORY / "envs/build.txt").read_text().splitlines()
    pins = folder / "pins.txt"
    pins.write_text("".join(line.rstrip("\\") + "\n" for line in lock if "--hash" not in line))
    command = [UV, "pip", "install", "-q", "--python", folder, "--constraints", pins, requirement]
    subprocess.run(command, check=True)
    return folder / "bin/npu-assets"
