"""The emulator level runs the device's check scripts on Qualcomm's x86 kernels."""

import math
import platform
from pathlib import Path

from npu_assets.base import progress
from npu_assets.bundle.manifest import Manifest, read_manifest
from npu_assets.bundle.results import Check, skip, write_checks
from npu_assets.config.validation import Answer, Evidence
from npu_assets.devices.check_scripts import run_on_emulator
from npu_assets.fetch.environments import prefer_packages_of
from npu_assets.qnn.emulator import one_cpu
from npu_runner.scripts import check_genie as genie_script
from npu_runner.scripts import check_llm as genai_script

LEVEL = "emulator"
MAX_SECONDS = 900

_BYTES_A_SECOND = 30e6  # of unshared binaries, for one pass through the prompt or token graphs
_TEMPLATE_TOKENS, _CHARACTERS_A_TOKEN = 40, 3
_NAMES = {"genai": LEVEL, "genie": "genie_agreement"}
_SCRIPTS = {"genai": genai_script, "genie": genie_script}
_ONLY_A_DEVICE = "Only a device can confirm the result."


def estimate_seconds(manifest: Manifest, answers: list[Answer]) -> float:
    """Estimate how long the emulator takes over the recorded prompt and the `answers`."""
    passes = 3 + sum(
        answer.max_tokens
        + math.ceil(
            (_TEMPLATE_TOKENS + len(answer.prompt) / _CHARACTERS_A_TOKEN)
            / manifest.model["prompt_window"]
        )
        for answer in answers
    )
    size = sum(record.bytes for name, record in manifest.files.items() if name.endswith(".bin"))
    size //= len(manifest.model.get("contexts", [0]))
    return float(passes * size / _BYTES_A_SECOND)


def _find_obstacle(manifest: Manifest, has_twin: bool, answers: list[Answer]) -> str | None:
    if platform.machine() != "x86_64":
        return "The emulator needs an x86-64 host."
    if has_twin:
        return None
    if manifest.model.get("weight_sharing"):
        return "The binaries share weights, which the emulator cannot load."
    if (seconds := estimate_seconds(manifest, answers)) > MAX_SECONDS:
        return f"Emulating a model of this size would take about {seconds / 60:.0f} minutes."
    return None


def _excuse_load_failure(checks: list[Check], runtime: str) -> list[Check]:
    """Another compiler's binaries may be sound, though this emulator cannot load them."""
    if any(check.name != "run" for check in checks):
        return checks
    reason = f"The emulator cannot load the binaries. {_ONLY_A_DEVICE} ({checks[-1].detail})"
    return [skip(_NAMES[runtime], LEVEL, reason)]


def check(
    *,
    bundle: Path,
    expected: Path | None,
    max_kl: float,
    shipped: bool,
    answers: list[Answer],
    runtime: str = "genai",
    environment: Path | None = None,
    output: Path,
) -> None:
    """Run a language model's bundle on the emulator with one runtime, and write the checks.

    `expected` holds the twin's results. Without it, sane logits and `answers` must do.
    `environment` holds the release that compiled the binaries, if that is not the installed one.
    """
    if runtime not in read_manifest(bundle).runtimes:
        write_checks(output, [])
        return
    if reason := _find_obstacle(read_manifest(bundle), expected is not None, answers):
        write_checks(output, [skip(_NAMES[runtime], LEVEL, f"{reason} {_ONLY_A_DEVICE}")])
        return
    progress.send(doing="emulating", left=estimate_seconds(read_manifest(bundle), answers))
    settings = {"max_kl": max_kl, "answers": [a.model_dump() for a in answers], "sample": False}
    evidence: Evidence = "emulated" if shipped else "emulated-recompile"
    script, env = _SCRIPTS[runtime], prefer_packages_of(environment)
    with one_cpu():
        checks = run_on_emulator(
            script, bundle, expected, settings, output.parent, evidence, env=env
        )
    for found in checks:
        if found.evidence:
            on = " on the emulator of their own release" if environment else ""
            subject = (
                "The shipped binaries" if shipped else "An unshared compile of the same graphs"
            )
            found.detail = f"{subject} ran{on}. {found.detail}"
    checks = checks if expected else _excuse_load_failure(checks, runtime)
    for found in checks:
        if found.name == "run" and runtime != "genai":
            found.name = f"{runtime}_run"
    write_checks(output, checks)


def check_genie(
    *,
    bundle: Path,
    expected: Path | None,
    max_kl: float,
    shipped: bool,
    environment: Path | None,
    output: Path,
) -> None:
    """Run the emulator level with Genie. Only GenAI is asked the entry's `answers`."""
    check(
        bundle=bundle,
        expected=expected,
        max_kl=max_kl,
        shipped=shipped,
        answers=[],
        runtime="genie",
        environment=environment,
        output=output,
    )
