"""The emulator level runs the device's check script on an ONNX or LiteRT bundle, on this host."""

import platform
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from onnxruntime_qnn.build_and_package_info import qnn_version

from npu_assets.base.versions import parse_release
from npu_assets.boards.all_samples import check_all_samples
from npu_assets.boards.evaluation import EvaluationSettings
from npu_assets.boards.gates import RANDOM
from npu_assets.boards.interface import Array, is_quantized_here, parse_contents
from npu_assets.boards.litert import record as litert_record
from npu_assets.boards.litert.interpreter import Runner
from npu_assets.boards.onnx import record as onnx_record
from npu_assets.boards.onnx.cpu import open_cpu_session, run_session
from npu_assets.boards.onnx.diagnosis import DiagnosisSettings, diagnose
from npu_assets.boards.onnx.source import Source
from npu_assets.boards.recording import read_recording
from npu_assets.boards.samples import Sample
from npu_assets.bundle.manifest import Manifest, read_manifest
from npu_assets.bundle.results import Check, skip, write_checks
from npu_assets.config.validation import Evidence
from npu_assets.devices.check_scripts import run_on_emulator
from npu_assets.fetch.environments import prefer_packages_of, site_of
from npu_runner.scripts import check_board

LEVEL = "emulator"


def find_obstacle(manifest: Manifest) -> str | None:
    """Return why this host cannot emulate the bundle, or None if it can."""
    if platform.machine() != "x86_64":
        return "The emulator needs an x86-64 host."
    needed = manifest.runtime.get("qairt", qnn_version)
    if parse_release(needed)[:2] > parse_release(qnn_version)[:2]:
        return f"The binary needs QAIRT {needed}, and the emulator is {qnn_version}."
    return None


def _check_on_the_cpu(
    bundle: Path,
    recorded: Path,
    evaluating: EvaluationSettings,
    path: Path,
    source: Source | None,
    environment: Path | None,
    scratch: Path,
) -> list[Check]:
    """Run every sample, if there are any and the build quantised the model at `path`."""
    manifest, recording = read_manifest(bundle), read_recording(recorded)
    precision, portable = manifest.settings["precision"], parse_contents(manifest).portable
    if recording.origin == RANDOM or not is_quantized_here(precision):
        return []
    run: Callable[[Sample], list[Array]]
    if source:
        reference, _ = onnx_record.open_reference(
            source, path.parent, recording.gates, precision, scratch
        )
        run = partial(run_session, open_cpu_session(bundle / portable.file))
    else:
        assert environment
        reference = litert_record.open_reference(environment, path, scratch)
        run = Runner(environment, bundle / portable.file)
    split = evaluating.split(reference.inputs, precision)
    assert split
    return [check_all_samples(reference, portable, run, split, recording, LEVEL)]


def check(
    *,
    bundle: Path,
    recorded: Path,
    environment: Path | None,
    settings: dict[str, Any],
    folder: Path,
    samples: Path | None = None,
    file: str,
    evaluating: EvaluationSettings,
    explaining: DiagnosisSettings | None = None,
    shipped: bool = True,
    output: Path,
) -> None:
    """Check the bundle on the CPU and the emulator, diagnose any failure, and write the results.

    `shipped` says whether these are the binaries that are published.
    """
    evaluating = evaluating.with_made_samples(samples)
    manifest, source = read_manifest(bundle), explaining.source if explaining else None
    on_cpu = _check_on_the_cpu(
        bundle, recorded, evaluating, folder / file, source, environment, output.parent
    )
    if reason := find_obstacle(manifest):
        unrun = skip(LEVEL, LEVEL, f"{reason} Only a device can confirm it.")
        write_checks(output, [unrun, *on_cpu])
        return
    if environment and manifest.kind == "litert":
        settings = {**settings, "litert_folder": str(site_of(environment))}
    # An ONNX bundle is emulated by the release that compiled it.
    env = prefer_packages_of(environment) if manifest.kind == "onnx" else {}
    settings = {**settings, "is_explained": bool(explaining)}
    evidence: Evidence = "emulated" if shipped else "emulated-recompile"
    checks = run_on_emulator(
        check_board, bundle, recorded, settings, output.parent, evidence, env=env
    )
    for each in checks:
        if explaining and "lost_by" in each.metrics:
            diagnose(each, explaining, folder, bundle, recorded, environment, output.parent)
    write_checks(output, [*checks, *on_cpu])
