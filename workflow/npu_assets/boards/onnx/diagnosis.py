"""This module finds the first operator at fault in a bundle that misses its limits."""

from bisect import bisect_left
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.boards.interface import parse_contents
from npu_assets.boards.onnx import graphs, storage
from npu_assets.boards.onnx.emulator import Emulator, find_faulty_operators, measure_sqnr_db
from npu_assets.boards.onnx.masks import FLOAT_FLOOR
from npu_assets.boards.onnx.sensitivity import SwitchableModel
from npu_assets.boards.onnx.source import LoadedModel, Source
from npu_assets.boards.ranges import RANGES, Calibration
from npu_assets.boards.recording import WHOLE
from npu_assets.bundle.manifest import Manifest, read_manifest
from npu_assets.bundle.results import Check
from npu_assets.config.chips import Chip
from npu_runner.scoring.recorded import Recorded

_BEYOND = 1.25  # times a calibrated range


class DiagnosisSettings(NamedTuple):
    """These settings let a diagnosis quantise and compile the model again."""

    source: Source
    per_channel: bool
    chip: Chip
    is_ours: bool
    """This says whether the binary comes from the bundle's own portable model."""


class Diagnosis(NamedTuple):
    """A diagnosis explains a loss of accuracy, and names the operator at fault if there is one."""

    words: str
    operator: ir.Node | None = None
    ratios: dict[str, float] | None = None
    """These are the SQNRs in dB, by operator."""


def _suggest_remedy(manifest: Manifest, lost_by: str, operator: ir.Node) -> str:
    precision, may_fall_back = (manifest.settings[k] for k in ("precision", "allow_cpu_fallback"))
    fallback = "" if may_fall_back else " and `allow_cpu_fallback: true`"
    if precision == "auto" or operator.op_type == "If":
        if may_fall_back:
            return "Replace it, or lower the limit."
        return "Set `allow_cpu_fallback: true`."
    if precision == "as-is":
        return f"Replace it, or build the float model with `precision: auto`{fallback}."
    if lost_by == "quantising":
        return "`precision: auto` raises the operators that need more bits."
    samples = "" if "calibration" in manifest.settings else " with `calibration`,"
    return f"Replace it, or set `precision: auto`{samples}{fallback}, which can move it to the CPU."


def _diagnose_quantization(
    opened: LoadedModel, calibration: Calibration, per_channel: bool, recorded: Any, scratch: Path
) -> Diagnosis:
    """Quantise the operators one after another, until the outputs miss a limit."""
    from npu_assets.boards.onnx.quantizer import quantize_to_qdq  # slow to import

    assert opened.masks is not None
    opened.masks.set_floor(opened.model, calibration.mask_floor or FLOAT_FLOOR)
    whole = quantize_to_qdq(opened.model, calibration, per_channel, whole=True)
    switchable = SwitchableModel(opened.model, whole, scratch)
    model = opened.interface.model_dump()

    def misses(count: int) -> bool:
        return bool(recorded.score(partial(switchable.run, range(count)), model)[0].judge()[0])

    count = bisect_left(range(len(switchable.units) + 1), True, key=misses)
    if not count:
        return Diagnosis("It misses them before any rounding, once its operators are fused.")
    if count > len(switchable.units):
        return Diagnosis("No one operator is at fault.")
    tensors = switchable.compare_tensors(recorded.load_sample(model, WHOLE, 0)[0])
    ratios = {name: measure_sqnr_db(*pair) for name, pair in tensors.items()}
    node, results = switchable.nodes[count - 1], switchable.units[count - 1]
    graph = opened.model.graph
    consumers = graphs.map_consumers(graph)[graphs.map_values(graph)[results[0]]]
    place = graphs.describe_node(node) if node else f"the input '{results[0]}'"
    words = f"Rounding operators in turn, it first misses them at {place}"
    if own := [name for name in results if name in ratios]:
        name = min(own, key=ratios.__getitem__)
        inputs = graphs.list_names(node.inputs) if node else []
        before = [ratios[given] for given in inputs if given in ratios]
        words += f", which has {ratios[name]:.1f} dB against float"
        words += f" where what it reads has {min(before):.1f} dB" if before else ""
        peak, known = np.abs(tensors[name][0]).max(), np.abs(calibration.ranges.get(name, np.inf))
        if peak > _BEYOND * known.max():
            words += (
                f". Its values reach {peak:.3g}, and calibration saw {known.max():.3g}, so"
                " calibrate on data like this"
            )
    by_operator = {
        graphs.get_name(each): min(ratios[name] for name in names if name in ratios)
        for each, names in zip(switchable.nodes, switchable.units, strict=True)
        if each and ratios.keys() & names
    }
    return Diagnosis(f"{words}.", node or next(iter(consumers), None), by_operator)


def _diagnose_npu(bundle: Path, manifest: Manifest, recorded: Any, emulator: Emulator) -> Diagnosis:
    portable = parse_contents(manifest).portable
    model = storage.open_model(bundle / portable.file)
    storage.attach_weights(model, bundle)
    graphs.name_nodes(model.graph)
    sample = recorded.load_sample(portable.model_dump(), WHOLE, 0)[0]
    ratios = emulator.measure_operator_sqnr(model, sample)
    least_db = recorded.about["gates"]["min_sqnr_db"]
    nodes = {node.name: node for node in model.graph}
    if faulty := find_faulty_operators(ratios, least_db):
        name = faulty[0]
        node = nodes[name]
        words = (
            f"The first operator at fault is {graphs.describe_node(node)}: on the same inputs, the"
            f" emulator comes within only {ratios[name]:.1f} dB of the CPU."
        )
        return Diagnosis(words, node, ratios)
    if lost := emulator.find_fusion_fault(model, sample, list(ratios), least_db):
        words = (
            f"The first operator at fault is {graphs.describe_node(nodes[lost[0]])}: it is right by"
            f" itself, but compiled with those before it, comes within only {lost[1]:.1f} dB of the"
            " CPU."
        )
        return Diagnosis(words, nodes[lost[0]], ratios)
    words = "No one operator is at fault: small differences add up."
    return Diagnosis(words, None, ratios)


def diagnose(
    check: Check,
    how: DiagnosisSettings,
    folder: Path,
    bundle: Path,
    recorded: Path,
    environment: Path | None,
    scratch: Path,
) -> None:
    """Add the cause and the remedy to a failed check."""
    manifest, samples = read_manifest(bundle), Recorded(recorded)
    lost_by, diagnosis = check.metrics["lost_by"], Diagnosis("")
    try:
        if lost_by == "quantising" and (bundle / RANGES).exists():
            calibration = Calibration.model_validate(files.read_json(bundle / RANGES))
            opened = how.source.load_simplified(folder, scratch)
            diagnosis = _diagnose_quantization(
                opened, calibration, how.per_channel, samples, scratch
            )
        elif lost_by != "quantising" and how.is_ours:
            diagnosis = _diagnose_npu(
                bundle, manifest, samples, Emulator(how.chip, environment, scratch)
            )
    except BuildError as error:  # the fault stands without its cause
        print(error)
        diagnosis = Diagnosis(
            "The search for the operator at fault failed; its reason is in the log."
        )
    remedy = (
        _suggest_remedy(manifest, lost_by, diagnosis.operator)
        if diagnosis.operator
        else "Try another precision."
    )
    check.detail = " ".join(filter(None, (check.detail, diagnosis.words, remedy)))
    if diagnosis.operator:
        check.metrics["at_fault"] = {
            "name": diagnosis.operator.name,
            "type": diagnosis.operator.op_type,
        }
    if diagnosis.ratios:
        check.metrics["operator_sqnr_db"] = {n: round(db, 1) for n, db in diagnosis.ratios.items()}
