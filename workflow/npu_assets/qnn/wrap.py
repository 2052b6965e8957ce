"""EPContext wrappers: ONNX models whose one node stands for a graph in a context binary."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from onnx import helper

from npu_assets.base import files, progress
from npu_assets.base.errors import BuildError
from npu_assets.base.onnx_graph import CONTRIB, Builder
from npu_assets.qnn.metadata import Graph, Tensor, read_metadata

_MAX_EMBEDDED_BYTES = (2 << 30) - (1 << 20)  # protobuf's limit, less room for the rest


def add_context_node(
    builder: Builder,
    graph: Graph,
    binary: str | bytes,
    build_id: str,
    fed: Mapping[str, str] | None = None,
) -> None:
    """Run `graph` on values named like its tensors. `binary` is a file's name or its content.

    `fed` names another value for some inputs. It need only have as many bytes as the tensor.
    """
    renamed = "".join(f"{value}={tensor};" for tensor, value in (fed or {}).items())
    node = helper.make_node(
        "EPContext",
        [(fed or {}).get(tensor.name, tensor.name) for tensor in graph.inputs],
        [tensor.name for tensor in graph.outputs],
        name=graph.name,  # the provider finds the graph by this
        domain=CONTRIB,
        embed_mode=int(isinstance(binary, bytes)),
        ep_cache_context=binary,
        ep_sdk_version=build_id,
        source="Qnn",
        io_name_overrides=renamed or None,
    )
    builder.graph.node.append(node)


def add_encoding(builder: Builder, tensor: Tensor) -> tuple[str, str]:
    """Add a quantised tensor's scale and zero point as constants, and return their names."""
    assert tensor.scale is not None
    return (
        builder.constant(tensor.scale, "float32", f"{tensor.name}_scale"),
        builder.constant(tensor.zero_point, tensor.dtype, f"{tensor.name}_zp"),
    )


def _has_float_form(tensor: Tensor) -> bool:
    """ONNX quantises to 16 bits at most."""
    return tensor.scale is not None and not tensor.dtype.endswith("32")


def make_plain_wrapper(
    graph: Graph, binary: str | bytes, build_id: str, quantized_io: bool
) -> Builder:
    """Return a model that runs one graph of a context binary, and nothing else.

    Unless `quantized_io`, each quantised tensor `x` is exposed as the float `x_dq`.
    """
    builder, tensors = Builder("qnn-onnx-model"), (*graph.inputs, *graph.outputs)
    added = {
        f"{t.name}_{end}" for t in tensors if _has_float_form(t) for end in ("dq", "scale", "zp")
    }
    if not quantized_io and (taken := added & {tensor.name for tensor in tensors}):
        raise BuildError(f"{graph.name} already has a tensor {min(taken)}. Pass --quantized_IO.")
    for tensor in graph.inputs:
        if quantized_io or not _has_float_form(tensor):
            builder.input(tensor.name, tensor.dtype, tensor.shape)
        else:
            real = builder.input(f"{tensor.name}_dq", "float32", tensor.shape)
            stored = builder.declare(tensor.name, tensor.dtype, tensor.shape)
            builder.op("QuantizeLinear", real, *add_encoding(builder, tensor), out=stored)
    add_context_node(builder, graph, binary, build_id)
    for tensor in graph.outputs:
        if quantized_io or not _has_float_form(tensor):
            builder.output(tensor.name, tensor.dtype, tensor.shape)
        else:
            stored = builder.declare(tensor.name, tensor.dtype, tensor.shape)
            real = builder.output(f"{tensor.name}_dq", "float32", tensor.shape)
            builder.op("DequantizeLinear", stored, *add_encoding(builder, tensor), out=real)
    return builder


def _refer_to_binary(binary: Path, folder: Path) -> str:
    """Return the path by which a wrapper in `folder` refers to the binary.

    The provider looks from the wrapper's folder, and refuses absolute paths and `..`.
    """
    usable = not binary.is_absolute() and ".." not in binary.parts
    return str(binary) if usable and folder.resolve() == Path.cwd() else binary.name


def write_plain_wrappers(
    binary: Path, json_file: Path, folder: Path | None, *, embed: bool, quantized_io: bool
) -> list[Path]:
    """Write a wrapper for each graph, with the names that gen_qnn_ctx_onnx_model.py gives them."""
    metadata = read_metadata(json_file)
    if embed and binary.stat().st_size > _MAX_EMBEDDED_BYTES:
        raise BuildError(f"{binary} is too large for an ONNX file. Pass --disable_embed_mode.")
    if metadata.from_converter:
        folder, names = folder or json_file.parent, [f"{json_file.stem}_qnn_ctx.onnx"]
    else:
        folder, ending = folder or Path(), "_qnn_ctx" if quantized_io else "_qnn_ctx_fp32_io"
        stems = (re.sub(f"[\0{os.sep}]", "_", graph.name) for graph in metadata.graphs)
        names = [f"{stem}{ending}.onnx" for stem in stems]
    if len(set(names)) < len(names):
        raise BuildError(f"Two graphs in {json_file} would get one file name. Rename a graph.")
    context = binary.read_bytes() if embed else _refer_to_binary(binary, folder)
    for graph, name in zip(metadata.graphs, names, strict=True):
        with files.staged(folder / name) as draft:
            make_plain_wrapper(graph, context, metadata.build_id, quantized_io).save(draft)
    if isinstance(context, str) and not (folder / context).exists():
        progress.say(f"note: the wrappers look for {folder / context}. Put the binary there.")
    return [folder / name for name in names]
