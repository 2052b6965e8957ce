"""The compile step makes a context binary with the QNN provider's own compiler."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import onnx

from npu_assets.base.errors import BuildError
from npu_assets.boards.interface import BINARY, check_fp16, read_prepared
from npu_assets.boards.onnx.protos import walk_graphs
from npu_assets.config.chips import Chip
from npu_assets.qnn.compiler import compile_graphs

PARTIAL = "partial.onnx"
"""This is the provider's model if operators stay on the CPU. Its other nodes are EPContexts."""


def _read_graph(path: Path) -> onnx.GraphProto:
    return onnx.load(path, load_external_data=False).graph


def _compile_with_constants_as_inputs(
    path: Path, run: Callable[[list[Path]], object], folder: Path
) -> None:
    from npu_assets.boards.onnx import control_flow, storage  # slow to import

    model = storage.open_model(path)
    storage.attach_weights(model, path.parent)
    taken = control_flow.convert_constants_to_inputs(model)
    opened = folder.parent / "opened.onnx"
    storage.save_model(model, opened, external_data=True)
    (folder / BINARY).unlink(missing_ok=True)
    run([opened])
    if (folder / PARTIAL).exists():
        model = storage.open_model(folder / PARTIAL)
        storage.attach_weights(model, folder)
        control_flow.restore_constants(model.graph, taken)
        storage.save_model(model, folder / PARTIAL)


def _compile(path: Path, chip: Chip, environment: Path | None, folder: Path) -> None:
    """Write the binary and the provider's model to `folder`, unless all stays on the CPU."""
    run = partial(
        compile_graphs,
        chip=chip,
        output=folder / BINARY,
        provider_model=folder / PARTIAL,
        environment=environment,
    )
    try:
        run([path])
    except BuildError:
        _, *subgraphs = walk_graphs(_read_graph(path))
        if not subgraphs:
            raise
        _compile_with_constants_as_inputs(path, run, folder)


def _name_first_failure(path: Path, chip: Chip, environment: Path | None, scratch: Path) -> str:
    from npu_assets.boards.onnx.offload import find_first_failure  # slow to import

    folder = scratch / "tried"
    folder.mkdir()
    return find_first_failure(path, lambda file: _compile(file, chip, environment, folder), scratch)


def _describe_refusal(compiled: Path, source: Path, chip: Chip, precision: str) -> str:
    from npu_assets.boards.onnx.offload import describe_refusal  # slow to import

    return describe_refusal(compiled, source, chip, precision)


def compile_model(
    *,
    prepared: Path,
    chip: Chip,
    allow_cpu_fallback: bool,
    environment: Path | None = None,
    output: Path,
) -> None:
    """Compile the prepared model, and name the operators that fail or that the NPU refuses."""
    about = read_prepared(prepared)
    check_fp16("fp16" if "fp16" in about.raised else about.precision, chip)
    output.mkdir()
    path, left = prepared / about.model.file, output / PARTIAL
    try:
        _compile(path, chip, environment, output)
    except BuildError as error:
        if "lack of memory" in str(error):
            raise
        print(error)
        raise BuildError(
            f"The compiler for {chip.name} fails at"
            f" {_name_first_failure(path, chip, environment, output.parent)}, at precision"
            f" {about.precision}. Replace that operator, or try another precision or chip. The"
            " compiler's own messages are in the log."
        ) from None
    if not (output / BINARY).exists():
        refusal = _describe_refusal(path, path, chip, about.precision)
        raise BuildError(f"{refusal} That is all of them. Try another precision or chip.")
    if all(node.op_type == "EPContext" for node in _read_graph(left).node):
        left.unlink()
    elif not allow_cpu_fallback:
        refusal = _describe_refusal(left, path, chip, about.precision)
        raise BuildError(
            f"{refusal} Replace them, try another precision or chip, or set `allow_cpu_fallback:"
            " true` to run them on the CPU."
        )
