"""The assemble step bundles the portable model, the context binary and model_ctx.onnx."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx

from npu_assets.base.errors import BuildError
from npu_assets.boards import packing
from npu_assets.boards.interface import (
    BINARY,
    METADATA,
    Contents,
    Interface,
    Offload,
    describe_tensors,
    find_compiled_tensor,
    read_prepared,
)
from npu_assets.boards.onnx.compile import PARTIAL
from npu_assets.boards.onnx.metadata import copy_metadata
from npu_assets.bundle.manifest import read_tool_versions
from npu_assets.fetch.environments import versions_in
from npu_assets.qnn.metadata import Metadata, Tensor
from npu_assets.qnn.readback import list_runtime_needs
from npu_assets.qnn.wrap import make_plain_wrapper

CONTEXT_MODEL = "model_ctx.onnx"
_TOOLS = ("onnx", "onnxruntime", "onnxruntime-qnn")
_MAX_EMBEDDED_BYTES = 2000 << 20


def _sort_by_names(values: Any, names: Sequence[str]) -> None:
    values.sort(key=lambda value: names.index(value.name))


def wrap_whole(
    metadata: Metadata, context: str | bytes, model: Interface, float_io: bool, path: Path
) -> Interface:
    """Write the EPContext model for a model that is wholly on the NPU, and describe it."""
    graph = model.find_graph(metadata)
    wrapper = make_plain_wrapper(graph, context, metadata.build_id, quantized_io=not float_io)

    def expose(tensor: Tensor, side: Sequence[Tensor]) -> Tensor:
        if (found := find_compiled_tensor(tensor, side)) is None:
            if side is graph.outputs:
                raise BuildError(
                    f"The binary has no output '{tensor.name}', only {describe_tensors(side)}."
                    " Export the model without outputs that are constants or copies of other"
                    " tensors."
                )
            wrapper.input(tensor.name, tensor.dtype, tensor.shape)  # nothing reads it
            return tensor
        if float_io and found.scale is not None:
            return Tensor(name=f"{found.name}_dq", dtype="float32", shape=found.shape)
        return found

    inputs = tuple(expose(tensor, graph.inputs) for tensor in model.inputs)
    outputs = tuple(expose(tensor, graph.outputs) for tensor in model.outputs)
    for values, tensors in ((wrapper.graph.input, inputs), (wrapper.graph.output, outputs)):
        names = [tensor.name for tensor in tensors]
        if unknown := [value.name for value in values if value.name not in names]:
            raise BuildError(f"The binary has a tensor '{unknown[0]}' that the model has not.")
        _sort_by_names(values, names)
    wrapper.save(path)
    return Interface(file=path.name, inputs=inputs, outputs=outputs)


def _convert_io(
    folder: Path, interface: Interface, io_types: dict[str, str], whole_outputs: Sequence[int] = ()
) -> Interface:
    inexact = [index for index in whole_outputs if interface.outputs[index].dtype == "float32"]
    if not (io_types or inexact):
        return interface
    from npu_assets.boards.onnx.context_model import convert_io  # slow to import

    return convert_io(folder, interface, io_types, inexact)


def _list_partitions(path: Path) -> list[str]:
    nodes = onnx.load(path, load_external_data=False).graph.node
    return [node.name for node in nodes if node.op_type == "EPContext"]


def _restore_metadata(prepared: Path, path: Path) -> None:
    model = onnx.load(path, load_external_data=False)
    copy_metadata(onnx.ModelProto.FromString((prepared / METADATA).read_bytes()), model)
    path.write_bytes(model.SerializeToString())


def assemble(
    *,
    prepared: Path,
    compiled: Path,
    checkpoint: Path | None = None,
    label: packing.Label,
    io: str | None,
    embed: bool,
    provider_options: dict[str, str],
    sdk: Path | None = None,
    environment: Path | None = None,
    output: Path,
) -> None:
    """Write the bundle, with an EPContext model that has the source's inputs and outputs."""
    about, binary = read_prepared(prepared), compiled / BINARY
    if embed and binary.stat().st_size > _MAX_EMBEDDED_BYTES:
        raise BuildError("The binary is too large for an ONNX file. Remove `embed`.")
    packing.start_bundle(output, prepared, checkpoint)
    metadata = packing.add_binary(output, binary, label.chip, sdk)
    context = binary.read_bytes() if embed else BINARY
    path = output / CONTEXT_MODEL
    has_quantized_io = any(t.scale for t in (*about.model.inputs, *about.model.outputs))
    float_io = io == "float" if io else not has_quantized_io
    if (compiled / PARTIAL).exists():
        if float_io and has_quantized_io:
            raise BuildError("With CPU fallback, a model keeps its quantised tensors. Remove `io`.")
        from npu_assets.boards.onnx.context_model import wrap_partial  # slow to import

        offload = wrap_partial(compiled / PARTIAL, metadata, context, path)
        interface = about.model.model_copy(update={"file": path.name})
    else:
        interface, offload = wrap_whole(metadata, context, about.model, float_io, path), Offload()
    portable = _convert_io(output, about.model, about.cast_ends)
    interface = _convert_io(output, interface, about.cast_ends, about.whole_outputs)
    for file in (portable.file, interface.file):
        _restore_metadata(prepared, output / file)
    wheels = versions_in(environment) if environment else {}  # they compile it, and check it
    examples = ("example.py", "example.cpp")
    packing.finish_bundle(
        output,
        label,
        Contents(
            portable=portable,
            compiled=interface,
            offload=offload,
            **about.model_dump(include={"raised", "operators", "cast_ends"}),
        ),
        [packing.describe_graph(BINARY, metadata, name) for name in _list_partitions(path)],
        kind="onnx",
        settings={"precision": about.precision},
        build_id=metadata.build_id,
        tools=read_tool_versions(_TOOLS),
        runtime=list_runtime_needs(metadata.build_id) | wheels,
        templates=[Path(__file__).with_suffix(f".{name}.j2") for name in examples],
        values={"provider_options": provider_options},
    )
