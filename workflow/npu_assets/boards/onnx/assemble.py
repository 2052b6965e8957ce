"""The assemble step bundles the portable model, the context binary and model_ctx.onnx."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from npu_assets.base.errors import BuildError
from npu_assets.base.onnx_graph import IR_VERSION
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
from npu_assets.boards.onnx.compile import PARTIAL, count_offload
from npu_assets.boards.onnx.float_types import restore_io_types
from npu_assets.boards.onnx.graphs import all_nodes
from npu_assets.boards.onnx.metadata import copy_metadata
from npu_assets.boards.onnx.whole_outputs import snap_to_whole
from npu_assets.bundle.manifest import tool_versions
from npu_assets.fetch.environments import versions_in
from npu_assets.qnn.metadata import Metadata, Tensor
from npu_assets.qnn.readback import list_runtime_needs
from npu_assets.qnn.wrap import make_plain_wrapper

CONTEXT_MODEL = "model_ctx.onnx"
_TOOLS = ("onnx", "onnxruntime", "onnxruntime-qnn")
_MAX_EMBEDDED_BYTES = 2000 << 20


def _sort(values: Any, names: Sequence[str]) -> None:
    values.sort(key=lambda value: names.index(value.name))


def _wrap_whole(
    metadata: Metadata, context: str | bytes, model: Interface, float_io: bool, path: Path
) -> Interface:
    graph = metadata.graphs[0]
    wrapper = make_plain_wrapper(graph, context, metadata.build_id, quantized_io=not float_io)

    def exposed(tensor: Tensor, side: Sequence[Tensor]) -> Tensor:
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

    inputs = tuple(exposed(tensor, graph.inputs) for tensor in model.inputs)
    outputs = tuple(exposed(tensor, graph.outputs) for tensor in model.outputs)
    for values, tensors in ((wrapper.graph.input, inputs), (wrapper.graph.output, outputs)):
        names = [tensor.name for tensor in tensors]
        if unknown := [value.name for value in values if value.name not in names]:
            raise BuildError(f"The binary has a tensor '{unknown[0]}' that the model has not.")
        _sort(values, names)
    wrapper.save(path)
    return Interface(file=path.name, inputs=inputs, outputs=outputs)


def _wrap_partial(model: onnx.ModelProto, metadata: Metadata, context: str | bytes) -> None:
    """Point the provider's own model at the bundle's binary, in a version that all can read."""
    graphs = {graph.name: graph for graph in metadata.graphs}
    for node in model.graph.node:
        if node.op_type == "EPContext":
            values = {item.name: helper.get_attribute_value(item) for item in node.attribute}
            values["embed_mode"] = int(isinstance(context, bytes))
            is_first = values["main_context"]  # the others find their graphs in its context
            values["ep_cache_context"] = context if is_first or isinstance(context, str) else b""
            node.ClearField("attribute")
            node.attribute.extend(helper.make_attribute(*item) for item in sorted(values.items()))
            node.input[:] = [tensor.name for tensor in graphs[node.name].inputs]
            node.output[:] = [tensor.name for tensor in graphs[node.name].outputs]
    domains = {"", *(node.domain for node in all_nodes(model.graph))}
    opsets = sorted((o.domain, o.version) for o in model.opset_import if o.domain in domains)
    model.ClearField("opset_import")
    model.opset_import.extend(helper.make_opsetid(*opset) for opset in opsets)
    model.graph.initializer.sort(key=lambda tensor: tensor.name)
    model.graph.value_info.sort(key=lambda value: value.name)
    model.ir_version = IR_VERSION


def _with_ends(folder: Path, interface: Interface, ends: Mapping[str, str]) -> Interface:
    path = folder / interface.file
    model = onnx.load(path, load_external_data=False)
    restored = restore_io_types(model, interface, ends)
    path.write_bytes(model.SerializeToString())
    return restored


def _make_whole(path: Path, places: Sequence[int]) -> None:
    model = onnx.load(path, load_external_data=False)
    outputs = (model.graph.output[place] for place in places)
    if floats := [v for v in outputs if v.type.tensor_type.elem_type == onnx.TensorProto.FLOAT]:
        snap_to_whole(model.graph, floats)
        path.write_bytes(model.SerializeToString())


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
        model = onnx.load(compiled / PARTIAL)
        _wrap_partial(model, metadata, context)
        path.write_bytes(model.SerializeToString())
        interface, offload = (
            about.model.model_copy(update={"file": path.name}),
            count_offload(model),
        )
    else:
        interface, offload = _wrap_whole(metadata, context, about.model, float_io, path), Offload()
    for file in (about.model.file, CONTEXT_MODEL):
        _restore_metadata(prepared, output / file)
    _make_whole(path, about.whole_outputs)
    portable, ends = about.model, about.cast_ends
    if ends:
        portable, interface = (_with_ends(output, each, ends) for each in (portable, interface))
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
        kind="onnx",
        settings={"precision": about.precision},
        build_id=metadata.build_id,
        tools=tool_versions(_TOOLS),
        runtime=list_runtime_needs(metadata.build_id) | wheels,
        templates=[Path(__file__).with_suffix(f".{name}.j2") for name in examples],
        values={"provider_options": provider_options},
    )
