"""The structure checks compare the files of an ONNX or LiteRT bundle with its manifest."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx
from onnx import helper

from npu_assets.base.errors import BuildError
from npu_assets.boards.interface import BINARY, Contents, Interface, parse_contents
from npu_assets.boards.onnx.protos import ADDED, DEQUANTIZE, QUANTIZE, SNAPPING, list_external_files
from npu_assets.bundle.manifest import MANIFEST, Manifest
from npu_assets.bundle.results import Check, judge
from npu_assets.qnn.binary_checks import (
    LEVEL,
    check_binaries,
    check_memory,
    find_wrapper_faults,
    read_back,
)
from npu_assets.qnn.readback import Binaries


def _read(bundle: Path, manifest: Manifest, sdk: Path | None) -> tuple[Contents, Binaries]:
    contents = parse_contents(manifest)
    names = [name for name in manifest.files if name.endswith(".bin")]
    for name in (contents.portable.file, contents.compiled.file, *(names or [BINARY])):
        if name not in manifest.files:
            raise BuildError(f"{MANIFEST} does not list {name}, which the bundle needs.")
    return contents, read_back(bundle, names, sdk)


def _check_offload(manifest: Manifest, contents: Contents, partitions: int, on_cpu: bool) -> Check:
    """Hold the manifest to `partitions` and `on_cpu`, which come from the compiled model."""
    offload, name, faults = contents.offload, contents.compiled.file, []
    if (partitions, on_cpu) != (offload.partitions, bool(offload.cpu_operators)):
        faults.append(f"{name} is not divided between NPU and CPU as {MANIFEST} says.")
    elif on_cpu and not manifest.settings.get("allow_cpu_fallback"):
        faults.append(
            f"{name} leaves {offload.describe_cpu_operators()} on the CPU, which is not allowed."
        )
    success = f"All {offload.npu_operators or 'its'} operators run on the NPU."
    if on_cpu:
        success = (
            f"As allowed, the CPU runs {offload.describe_cpu_operators()}. The NPU runs the rest,"
            f" in {partitions} partition{'s' if partitions > 1 else ''}."
        )
    return judge("offload", LEVEL, faults, success, metrics=offload.model_dump())


def _find_tensor_faults(graph: onnx.GraphProto, listed: Interface) -> Iterator[str]:
    def summarize(values: Sequence[onnx.ValueInfoProto]) -> list[object]:
        return [
            (
                value.name,
                helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type).name,
                tuple(axis.dim_value for axis in value.type.tensor_type.shape.dim),
            )
            for value in values
        ]

    for values, tensors in ((graph.input, listed.inputs), (graph.output, listed.outputs)):
        if summarize(values) != [(t.name, t.dtype, t.shape) for t in tensors]:
            yield f"The tensors of {listed.file} are not those that {MANIFEST} lists."
            return


def _find_model_faults(
    bundle: Path, manifest: Manifest, listed: Interface, binaries: Binaries
) -> list[str]:
    path = bundle / listed.file
    if faults := list(find_wrapper_faults(path, binaries)):
        return faults
    model = onnx.load(path, load_external_data=False)
    if missing := [name for name in list_external_files(model) if name not in manifest.files]:
        return [f"{listed.file} keeps weights in {missing[0]}, which is not in the bundle."]
    graph = model.graph
    for node in (node for node in graph.node if node.op_type == "EPContext"):
        values = {item.name: helper.get_attribute_value(item) for item in node.attribute}
        embeds = values.get("embed_mode", 1) and values.get("main_context", 1)
        if embeds and values.get("ep_cache_context") != (bundle / BINARY).read_bytes():
            faults.append(f"The binary inside {listed.file} is not {BINARY}.")
    return [*faults, *_find_tensor_faults(graph, listed)]


def _converts_io(node: onnx.NodeProto) -> bool:
    """Return whether we added the node only to cast or round an input or output."""
    return node.name.startswith(ADDED) and node.op_type in ("Cast", *SNAPPING)


def check_onnx_bundle(
    bundle: Path, manifest: Manifest, max_memory_mb: int | None, sdk: Path | None
) -> Iterator[Check]:
    """Check an ONNX bundle's binaries, models, NPU offload and memory, without running it."""
    contents, binaries = _read(bundle, manifest, sdk)
    yield from check_binaries(bundle, manifest, binaries)
    faults = [
        fault
        for listed in (contents.portable, contents.compiled)
        for fault in _find_model_faults(bundle, manifest, listed, binaries)
    ]
    other_lengths = (name for name in manifest.files if name.startswith("model_ctx_"))
    faults += (f for name in other_lengths for f in find_wrapper_faults(bundle / name, binaries))
    yield judge("models", LEVEL, faults, "Both models load, and have the listed tensors.")
    if not faults:
        nodes = onnx.load(bundle / contents.compiled.file, load_external_data=False).graph.node
        kinds = [node.op_type for node in nodes if not _converts_io(node)]
        glue = () if contents.offload.cpu_operators else (QUANTIZE, DEQUANTIZE)
        on_cpu = bool(set(kinds) - {"EPContext", *glue})
        yield _check_offload(manifest, contents, kinds.count("EPContext"), on_cpu)
    yield check_memory(bundle, manifest, binaries, 0, max_memory_mb)


def check_litert_bundle(
    bundle: Path, manifest: Manifest, max_memory_mb: int | None, sdk: Path | None
) -> Iterator[Check]:
    """Check a LiteRT bundle's binaries, models, NPU offload and memory, without running it."""
    from npu_assets.boards.litert import tflite  # slow to import

    contents, binaries = _read(bundle, manifest, sdk)
    yield from check_binaries(bundle, manifest, binaries)
    plain = tflite.read_tflite(bundle / contents.portable.file)
    compiled = tflite.read_tflite(bundle / contents.compiled.file)
    faults = [
        f"The tensors of {listed.file} are not those that {MANIFEST} lists."
        for model, listed in ((plain, contents.portable), (compiled, contents.compiled))
        if model.interface != listed
    ]
    for dispatch in compiled.dispatches:
        name = compiled.binary_names[dispatch.binary]
        if name not in binaries or (bundle / name).read_bytes() != dispatch.binary:
            faults.append(f"{name} is not the binary inside {contents.compiled.file}.")
        elif dispatch.graph not in (graph.name for graph in binaries[name].graphs):
            faults.append(f"{name} does not hold the graph {dispatch.graph}.")
    success = "Both models have the listed tensors, and the compiled one holds these binaries."
    yield judge("models", LEVEL, faults, success)
    partitions = len(compiled.dispatches)
    yield _check_offload(manifest, contents, partitions, len(compiled.operators) > partitions)
    yield check_memory(bundle, manifest, binaries, 0, max_memory_mb)
