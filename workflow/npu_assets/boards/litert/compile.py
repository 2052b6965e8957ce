"""The compile step runs LiteRT's Qualcomm plugin on the libraries of onnxruntime-qnn."""

import os
from collections import Counter
from pathlib import Path

import onnxruntime_qnn

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.tools import run_tool
from npu_assets.boards.interface import Offload, check_fp16, read_prepared
from npu_assets.boards.litert import packages, tflite
from npu_assets.boards.litert.associated_files import copy_associated_files
from npu_assets.config.chips import Chip
from npu_assets.fetch.environments import site_of
from npu_assets.qnn.compiler import CLEAN_HEAP

COMPILED = "model_npu.tflite"
OFFLOAD = "offload.json"


def _count_offload(environment: Path, plain: tflite.Model, compiled: tflite.Model) -> Offload:
    packages.attach(environment)
    from ai_edge_litert.schema_py_generated import BuiltinOperator

    names = {code: name for name, code in vars(BuiltinOperator).items() if name.isupper()}
    left = Counter(names.get(k, str(k)) for k in compiled.operators if k != tflite.DISPATCH)
    return Offload(
        partitions=len(compiled.dispatches),
        npu_operators=len(plain.operators) - left.total(),
        cpu_operators=dict(sorted(left.items())),
    )


def _apply_plugin(environment: Path, model: Path, chip: Chip, target: Path) -> None:
    litert = site_of(environment) / "ai_edge_litert"
    libraries = [litert, Path(onnxruntime_qnn.get_library_path()).parent]
    done = run_tool(
        [
            litert / "tools" / "apply_plugin_main",
            "--cmd=apply",
            f"--model={model}",
            f"--o={target}",
            "--soc_manufacturer=Qualcomm",
            f"--soc_model={chip.litert_soc}",
            f"--libs={litert / 'vendors' / 'qualcomm' / 'compiler'}",
            f"--qualcomm_vtcm_size={chip.vtcm_mb}",
            "--qualcomm_optimization_level=O3",
            "--err=--",
        ],
        f"Delete {environment}, and run again.",
        env={**os.environ, **CLEAN_HEAP, "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries))},
    )
    if done.status or not (target.is_file() and target.stat().st_size):
        errors = [line.strip() for line in done.output.splitlines() if "ERROR" in line]
        said = f" Its last error: {errors[-1].rstrip('.')}." if errors else ""
        raise BuildError(
            f"LiteRT's compiler {done.ending} on the model for {chip.name}."
            f"{said} Try another precision or chip; all its messages are in the log."
        )


def compile_model(
    *, environment: Path, prepared: Path, chip: Chip, allow_cpu_fallback: bool, output: Path
) -> None:
    """Compile the prepared model, and refuse CPU fallback unless it is allowed."""
    about = read_prepared(prepared)
    check_fp16(about.precision, chip)
    output.mkdir()
    source, target = prepared / about.model.file, output / COMPILED
    _apply_plugin(environment, source, chip, target)
    copy_associated_files(source, target)
    offload = _count_offload(environment, tflite.read_tflite(source), tflite.read_tflite(target))
    refusal = (
        f"The NPU of {chip.name} refuses {offload.describe_cpu_operators()} at precision"
        f" {about.precision}."
    )
    if about.precision == "w8a16" and "DEPTHWISE_CONV_2D" in offload.cpu_operators:
        refusal += " It has no depthwise convolution for LiteRT's signed 16-bit numbers."
    if not offload.partitions:
        raise BuildError(f"{refusal} Try another precision or chip.")
    if offload.cpu_operators and not allow_cpu_fallback:
        raise BuildError(
            f"{refusal} Replace them, try another precision or chip, or set `allow_cpu_fallback:"
            " true` to run them on the CPU."
        )
    files.write_json(output / OFFLOAD, offload.model_dump())
