"""This host loads a twin or a bundle into npu_runner's GenAI driver, or says why it cannot."""

import os
import platform
from collections.abc import Sequence
from pathlib import Path

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.qnn.metadata import read_metadata
from npu_runner.sessions.genai import Model, register_provider
from npu_runner.sessions.genai_config import CONFIG, Pipeline, parse_pipeline


def _read_pipeline(folder: Path) -> Pipeline:
    if not (folder / CONFIG).is_file():
        raise BuildError(f"{folder} has no {CONFIG}. Name a twin or a language model's bundle.")
    try:
        return parse_pipeline(files.read_json(folder / CONFIG))
    except (LookupError, TypeError, AttributeError) as error:
        raise BuildError(f"{folder / CONFIG} was not written by npu-assets.") from error


def _require_unshared_weights(folder: Path, binaries: Sequence[Path]) -> None:
    if any(read_metadata(binary.with_suffix(".json")).shares_weights for binary in binaries):
        raise BuildError(
            f"{folder} shares weights between graphs, which the x86 emulator cannot load. Use its"
            " twin (twins/<name>), or build it with `weight_sharing: false`."
        )


def load_model(folder: Path, threads: int | None = None) -> Model:
    """Load a twin or a bundle in GenAI. On x86, a bundle runs on the emulator.

    A twin takes `threads`, or by default every core that this process may use.
    """
    pipeline, binaries = _read_pipeline(folder), sorted(folder.glob("*.bin"))
    emulated = bool(binaries) and platform.machine() == "x86_64"
    if emulated:
        _require_unshared_weights(folder, binaries)
    if binaries:
        register_provider()
    try:
        if binaries:
            return Model(folder, pipeline, emulated=emulated)
        return Model(folder, pipeline, threads=threads or len(os.sched_getaffinity(0)))
    except RuntimeError as error:
        raise BuildError(f"ONNX Runtime GenAI cannot load {folder}: {error}") from error
