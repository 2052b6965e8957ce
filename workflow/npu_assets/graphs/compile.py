"""The compile_part step: one context binary from the graphs of each context."""

import math
from pathlib import Path

import onnx

from npu_assets.base import files
from npu_assets.config.chips import Chip
from npu_assets.graphs.binaries import binaries, count_parts
from npu_assets.qnn.compiler import compile_graphs

TRAFFIC = "traffic.json"


def _count_needed_bytes(model: Path) -> int:
    """Count its weights and inputs once each."""
    graph = onnx.load(model, load_external_data=False).graph
    inputs = (value.type.tensor_type for value in graph.input)
    return sum(
        math.prod(axis.dim_value for axis in kind.shape.dim)
        * onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).itemsize
        for kind in inputs
    ) + sum(
        math.prod(tensor.dims) // (2 if tensor.data_type == onnx.TensorProto.INT4 else 1)
        for tensor in graph.initializer
        if not tensor.name.endswith("_zero_point")
    )


def compile_part(
    *,
    graphs: list[Path],
    split: Path,
    part: str,
    contexts: list[int],
    prompt_window: int,
    chip: Chip,
    environment: Path | None = None,
    output: Path,
) -> None:
    """Compile the binary whose stem is `part`, from a folder of `graphs` for each of `contexts`.

    `output` gets the binary, and the bytes that each of its graphs should read and does read.
    """
    shape = count_parts(split), prompt_window, contexts
    names = (binaries(*shape, shared=True) | binaries(*shape, shared=False))[part]
    by_context = dict(zip(contexts, graphs, strict=True))
    models = [by_context[name.context] / name.place.file for name in names]
    named = list(map(str, names))
    output.mkdir()
    binary = output / f"{part}.bin"
    moved = compile_graphs(models, chip, binary, names=named, environment=environment, traffic=True)
    rows = [
        {"graph": str(name.place), "window": name.window, "context": name.context}
        | {"needed": _count_needed_bytes(model), **traffic}
        for name, model, traffic in zip(names, models, moved, strict=False)
    ]
    files.write_json(output / TRAFFIC, {"graphs": rows if len(moved) == len(names) else []})
