"""Structure checks on the context binaries and wrappers of a bundle of any kind."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
from google.protobuf.message import DecodeError

from npu_assets.base.ort_messages import format_ort_error
from npu_assets.bundle.manifest import Manifest
from npu_assets.bundle.results import Check, judge, skip
from npu_assets.config.chips import MAX_BINARIES, PROCESS_DOMAIN_BYTES
from npu_assets.qnn.inspect import describe
from npu_assets.qnn.metadata import Metadata, parse_metadata, read_metadata
from npu_assets.qnn.readback import Binaries, find_chip_faults, find_option_faults, find_vtcm_faults
from npu_assets.qnn.tensor_names import EMBEDDING_TABLE

LEVEL = "structure"
_RESIDENT = ("bytes", "spill_fill_bytes", "ddr_tensor_bytes")


def read_back(bundle: Path, names: Iterable[str], sdk: Path | None = None) -> dict[str, Metadata]:
    """Read the metadata of the named binaries, from their own bytes."""
    return {name: parse_metadata(describe(bundle / name, sdk), name) for name in names}


def _extract_essentials(binary: Metadata) -> object:
    return binary.build_id, [(graph.name, graph.inputs, graph.outputs) for graph in binary.graphs]


def check_binaries(bundle: Path, manifest: Manifest, binaries: Binaries) -> Iterator[Check]:
    """Check that the binaries match their JSON, and the manifest's SDK, chip and options."""
    faults = [
        f"{name} is not the binary that its JSON describes."
        for name, binary in binaries.items()
        if _extract_essentials(read_metadata((bundle / name).with_suffix(".json")))
        != _extract_essentials(binary)
    ] + [
        f"{name} was compiled by {binary.build_id}, not by {manifest.qairt_build}."
        for name, binary in binaries.items()
        if binary.build_id != manifest.qairt_build
    ]
    yield judge("binaries", LEVEL, faults, f"All were compiled by QAIRT {manifest.qairt_build}.")

    faults = find_chip_faults(binaries, manifest.chip)
    if faults or all(binary.soc_model for binary in binaries.values()):
        yield judge("chip", LEVEL, faults, f"All were compiled for {manifest.chip.name}.")
    else:
        yield skip("chip", LEVEL, "The binaries do not say which chip they were compiled for.")

    asked = [key for key in ("vtcm_mb", "optimization_level") if manifest.settings.get(key)]
    if asked:
        success = " and ".join(f"{key} {manifest.settings[key]}" for key in asked)
        faults = find_option_faults(binaries, manifest.settings)
        yield judge("compile_options", LEVEL, faults, f"Every graph has {success}.")


def _find_io_limit(manifest: Manifest) -> float:
    """Return the most I/O that any of the bundle's runtimes has QNN count for one binary."""
    limit_mb = manifest.settings.get("runtime", {}).get("htp_reused_io_limit_mb")
    if not limit_mb or "genie" in manifest.runtimes:  # Genie takes no such limit
        return math.inf
    return int(limit_mb) << 20


def _list_placement_risks(parts: Sequence[Mapping[str, Any]], io_limit: float) -> Iterator[str]:
    """Say what may keep QNN from placing these binaries on the NPU, however much RAM is free."""
    if len(parts) > MAX_BINARIES:
        yield (
            f"There are {len(parts)} binaries, and a device may load only {MAX_BINARIES}. Share"
            " weights, list fewer contexts, or raise layers_per_part."
        )
    for part in parts:
        assumed = sum(part[key] for key in _RESIDENT) + min(part["io_bytes"], io_limit)
        if assumed > PROCESS_DOMAIN_BYTES:
            yield (
                f"With its I/O buffers {part['binary']} counts as {assumed / 1e9:.1f} GB, and a"
                f" process on the NPU addresses about {PROCESS_DOMAIN_BYTES / 1e9:.1f}. List fewer"
                " contexts or lower layers_per_part. Except under Genie,"
                " runtime.htp_reused_io_limit_mb also lowers the count."
            )
            return


def check_memory(
    bundle: Path, manifest: Manifest, binaries: Binaries, cache_bytes: int, budget_mb: int | None
) -> Check:
    """Hold the binaries to the chip's VTCM, and the RAM that they take to `budget_mb`.

    I/O buffers are reported apart: graphs take turns, but QNN places a binary as if they did not.
    """
    parts: list[dict[str, Any]] = [
        {
            "binary": name,
            "bytes": (bundle / name).stat().st_size,
            "spill_fill_bytes": sum(graph.spill_fill_bytes or 0 for graph in binary.graphs),
            "ddr_tensor_bytes": sum(graph.ddr_tensor_bytes or 0 for graph in binary.graphs),
            "io_bytes": binary.io_bytes,
        }
        for name, binary in binaries.items()
    ]
    total = cache_bytes + sum(part[key] for part in parts for key in _RESIDENT)
    io_bytes = sum(part["io_bytes"] for part in parts)
    needs = f"Weights, cache and working buffers take {total / 1e6:.0f} MB"
    faults = find_vtcm_faults(binaries, manifest.chip)
    if budget_mb and total > budget_mb * 1e6:
        faults.append(f"{needs}, over validation.max_memory_mb ({budget_mb}).")
    limit = f" of {budget_mb}" if budget_mb else "; validation.max_memory_mb sets no limit"
    buffers = f"Apart from that, QNN counts {io_bytes / 1e6:.0f} MB of I/O buffers when it loads."
    risks = list(_list_placement_risks(parts, _find_io_limit(manifest)))
    metrics = {
        "total_bytes": total,
        "cache_bytes": cache_bytes,
        "io_bytes": io_bytes,
        "parts": parts,
    }
    detail = " ".join([f"{needs}{limit}.", buffers, *risks])
    check = judge("memory", LEVEL, faults, detail, metrics=metrics)
    if risks and not faults:
        check.status = "warning"
    return check


def _find_load_fault(path: Path, has_context: bool) -> str | None:
    """Without the QNN provider, a sound wrapper loads up to the choice of a provider."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"], enable_fallback=False)
    except Exception as error:  # ONNX Runtime's exceptions share no narrower base
        if not (has_context and "NOT_IMPLEMENTED" in str(error) and "EPContext" in str(error)):
            return f"{path.name} does not load: {format_ort_error(error)}."
    return None


def _check_model(path: Path, model: onnx.ModelProto) -> None:
    """The embedding table is checked as an input, since ONNX refuses a file with hard links."""
    stored = model.graph.initializer
    named = (t for t in stored if any(each.value == EMBEDDING_TABLE for each in t.external_data))
    if table := next(named, None):
        declared = onnx.helper.make_tensor_value_info(table.name, table.data_type, table.dims)
        model.graph.input.append(declared)
        stored.remove(table)
    onnx.checker.check_model(model if table else path)


def find_wrapper_faults(path: Path, binaries: Binaries) -> Iterator[str]:
    """Say what is wrong with an ONNX model, or with how its EPContext nodes name their graphs."""
    try:
        model = onnx.load(path, load_external_data=False)
        _check_model(path, model)
    except (DecodeError, onnx.checker.ValidationError) as error:
        yield f"{path.name} is no valid ONNX model: {error}"
        return
    nodes = [node for node in model.graph.node if node.op_type == "EPContext"]
    if fault := _find_load_fault(path, bool(nodes)):
        yield fault
    for node in nodes:
        attributes = {attribute.name: attribute for attribute in node.attribute}
        is_embedded = "embed_mode" not in attributes or attributes["embed_mode"].i
        if is_embedded:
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
