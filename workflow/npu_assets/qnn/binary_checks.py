"""Structure checks on the context binaries and wrappers of a bundle of any kind."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
import onnxruntime
from google.protobuf.message import DecodeError

from npu_assets.base.ort_messages import plain
from npu_assets.bundle.manifest import Manifest
from npu_assets.bundle.results import Check, judged, not_run
from npu_assets.qnn.inspect import describe
from npu_assets.qnn.metadata import Metadata, parse_metadata, read_metadata
from npu_assets.qnn.readback import Binaries, chip_faults, option_faults

LEVEL = "structure"


def read_back(bundle: Path, names: Iterable[str], sdk: Path | None = None) -> dict[str, Metadata]:
    """The metadata of the named binaries, from their own bytes."""
    return {name: parse_metadata(describe(bundle / name, sdk), name) for name in names}


def _essentials(binary: Metadata) -> object:
    return binary.build_id, [(graph.name, graph.inputs, graph.outputs) for graph in binary.graphs]


def binary_checks(bundle: Path, manifest: Manifest, binaries: Binaries) -> Iterator[Check]:
    faults = [
        f"{name} is not the binary that its JSON describes."
        for name, binary in binaries.items()
        if _essentials(read_metadata((bundle / name).with_suffix(".json"))) != _essentials(binary)
    ] + [
        f"{name} was compiled by {binary.build_id}, not by {manifest.qairt_build}."
        for name, binary in binaries.items()
        if binary.build_id != manifest.qairt_build
    ]
    yield judged("binaries", LEVEL, faults, f"All were compiled by QAIRT {manifest.qairt_build}.")

    faults = chip_faults(binaries, manifest.chip)
    if faults or all(binary.soc_model for binary in binaries.values()):
        yield judged("chip", LEVEL, faults, f"All were compiled for {manifest.chip.name}.")
    else:
        yield not_run("chip", LEVEL, "The binaries do not say which chip they were compiled for.")

    asked = [key for key in ("vtcm_mb", "optimization_level") if manifest.settings.get(key)]
    if asked:
        success = " and ".join(f"{key} {manifest.settings[key]}" for key in asked)
        faults = option_faults(binaries, manifest.settings)
        yield judged("compile_options", LEVEL, faults, f"Every graph has {success}.")


def memory_check(
    bundle: Path, manifest: Manifest, binaries: Binaries, cache_bytes: int, budget_mb: int | None
) -> Check:
    parts = [
        {
            "binary": name,
            "bytes": (bundle / name).stat().st_size,
            "spill_fill_bytes": sum(graph.spill_fill_bytes or 0 for graph in binary.graphs),
            "ddr_tensor_bytes": sum(graph.ddr_tensor_bytes or 0 for graph in binary.graphs),
        }
        for name, binary in binaries.items()
    ]
    total = cache_bytes + sum(v for part in parts for v in part.values() if isinstance(v, int))
    needs = f"Weights, cache and working buffers take {total / 1e6:.0f} MB"
    faults = [
        f"{name} needs {graph.vtcm_mb} MB of VTCM; the chip has {manifest.chip.vtcm_mb}."
        for name, binary in binaries.items()
        for graph in binary.graphs
        if manifest.chip.vtcm_mb and (graph.vtcm_mb or 0) > manifest.chip.vtcm_mb
    ]
    if budget_mb and total > budget_mb * 1e6:
        faults.append(f"{needs}, over validation.max_memory_mb ({budget_mb}).")
    limit = f" of {budget_mb}" if budget_mb else "; validation.max_memory_mb sets no limit"
    metrics = {"total_bytes": total, "cache_bytes": cache_bytes, "parts": parts}
    return judged("memory", LEVEL, faults, f"{needs}{limit}.", metrics=metrics)


def _load_fault(path: Path, has_context: bool) -> str | None:
    """Without the QNN provider, a sound wrapper loads up to the choice of a provider."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"], enable_fallback=False)
    except Exception as error:  # ONNX Runtime's exceptions share no narrower base
        if not (has_context and "NOT_IMPLEMENTED" in str(error) and "EPContext" in str(error)):
            return f"{path.name} does not load: {plain(error)}."
    return None


def wrapper_faults(path: Path, binaries: Binaries) -> Iterator[str]:
    """What is wrong with an ONNX model, or with the way its EPContext nodes name their graphs."""
    try:
        model = onnx.load(path, load_external_data=False)
        onnx.checker.check_model(path)
    except (DecodeError, onnx.checker.ValidationError) as error:
        yield f"{path.name} is no valid ONNX model: {error}"
        return
    nodes = [node for node in model.graph.node if node.op_type == "EPContext"]
    if fault := _load_fault(path, bool(nodes)):
        yield fault
    for node in nodes:
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if attributes["embed_mode"].i if "embed_mode" in attributes else True:
            continue
        name = attributes["ep_cache_context"].s.decode(errors="replace")
        if name not in binaries:
            yield f"{path.name} refers to '{name}', which is not the bare name of a binary here."
            continue
        graph = next((g for g in binaries[name].graphs if g.name == node.name), None)
        pairs = (
            attributes["io_name_overrides"].s.decode() if "io_name_overrides" in attributes else ""
        )
        renamed = dict(re.findall("([^=;]+)=([^;]+);", pairs))
        listed = [renamed.get(value, value) for value in (*node.input, *node.output)]
        if graph is None:
            yield f"{path.name} refers to the graph {node.name}, which {name} does not hold."
        elif listed != [t.name for t in (*graph.inputs, *graph.outputs)]:
            yield f"{path.name} does not list the tensors of {node.name} in their order."
