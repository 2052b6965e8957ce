"""The compile step for ONNX models, with the compiler that comes with the QNN provider."""

from collections import Counter
from pathlib import Path

import onnx

from npu_assets.base.errors import BuildError
from npu_assets.boards.interface import BINARY, Offload, check_fp16, read_prepared
from npu_assets.config.chips import Chip
from npu_assets.qnn.compiler import compile_graphs

PARTIAL = "partial.onnx"
"""Where operators stay on the CPU: the provider's model, with an EPContext node for each run of
those that do not."""

_GLUE = ("EPContext", "QuantizeLinear", "DequantizeLinear")
_NAMES_SHOWN = 8


def on_cpu(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Q and DQ nodes follow a refused operator to the CPU, and count only when they are alone."""
    left = [node for node in model.graph.node if node.op_type != "EPContext"]
    return [node for node in left if node.op_type not in _GLUE] or left


def offload_of(model: onnx.ModelProto) -> Offload:
    return Offload(
        partitions=sum(node.op_type == "EPContext" for node in model.graph.node),
        cpu_operators=dict(sorted(Counter(node.op_type for node in on_cpu(model)).items())),
    )


def _refusal(model: onnx.ModelProto, chip: Chip, precision: str) -> str:
    nodes = on_cpu(model)
    names = [f"{node.op_type} '{node.name or node.output[0]}'" for node in nodes]
    print("Refused:", *names, sep="\n  ")
    more = f", and {len(names) - _NAMES_SHOWN} more in the log" * (len(names) > _NAMES_SHOWN)
    return (
        f"The NPU of {chip.name} refuses {offload_of(model).left_on_cpu()} at precision"
        f" {precision}: {', '.join(names[:_NAMES_SHOWN])}{more}."
    )


def compile_model(
    *,
    prepared: Path,
    chip: Chip,
    allow_cpu_fallback: bool,
    environment: Path | None = None,
    output: Path,
) -> None:
    about = read_prepared(prepared)
    check_fp16(about.precision, chip)
    output.mkdir()
    source, partial = prepared / about.model.file, output / PARTIAL
    compile_graphs([source], chip, output / BINARY, provider_model=partial, environment=environment)
    if not (output / BINARY).exists():
        refusal = _refusal(onnx.load(source, load_external_data=False), chip, about.precision)
        raise BuildError(f"{refusal} That is all of them. Try another precision or chip.")
    model = onnx.load(partial, load_external_data=False)
    if not on_cpu(model):
        partial.unlink()
    elif not allow_cpu_fallback:
        raise BuildError(
            f"{_refusal(model, chip, about.precision)} Replace them, try another precision or"
            " chip, or set `allow_cpu_fallback: true` to run them on the CPU."
        )
