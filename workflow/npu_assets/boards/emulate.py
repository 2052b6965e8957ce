"""The emulator level for ONNX and LiteRT bundles: the device's script, run on this host."""

import platform
from pathlib import Path
from typing import Any

from onnxruntime_qnn.build_and_package_info import qnn_version

from npu_assets.boards.onnx.blame import Explaining, explain
from npu_assets.bundle.manifest import Manifest, read_manifest
from npu_assets.bundle.results import not_run, write_checks
from npu_assets.devices.running import run_here
from npu_assets.fetch.environments import ahead, site_of

LEVEL = "emulator"


def _release(version: str) -> list[int]:
    return [int(number) for number in version.split(".")[:2]]


def obstacle(manifest: Manifest) -> str | None:
    if platform.machine() != "x86_64":
        return "The emulator needs an x86-64 host."
    if _release(needed := manifest.runtime.get("qairt", qnn_version)) > _release(qnn_version):
        return f"The binary needs QAIRT {needed}, and the emulator is {qnn_version}."
    return None


def check(
    *,
    bundle: Path,
    recorded: Path,
    environment: Path | None,
    settings: dict[str, Any],
    scripts: list[Path],
    folder: Path,
    explaining: Explaining | None = None,
    output: Path,
) -> None:
    manifest = read_manifest(bundle)
    if reason := obstacle(manifest):
        write_checks(output, [not_run(LEVEL, LEVEL, f"{reason} Only a device can confirm it.")])
        return
    if environment and manifest.kind == "litert":
        settings = {**settings, "litert_folder": str(site_of(environment))}
    env = ahead(environment) if manifest.kind == "onnx" else {}  # the compiler's own release
    settings = {**settings, "is_explained": bool(explaining)}
    checks = list(run_here(scripts[0], bundle, recorded, settings, output.parent, env=env))
    for each in checks:
        if explaining and "lost_by" in each.metrics:
            explain(each, explaining, folder, bundle, recorded, environment, output.parent)
    write_checks(output, checks)
