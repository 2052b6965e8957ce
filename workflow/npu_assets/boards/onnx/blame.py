"""This module finds the first operator at fault in a bundle that misses its limits."""

from bisect import bisect_left
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.scripts import load_script
from npu_assets.boards.interface import contents_of
from npu_assets.boards.onnx import graphs, model_file
from npu_assets.boards.onnx.masks import FLOAT_FLOOR
from npu_assets.boards.onnx.npu_trial import Emulator, at_fault, ratio_db
from npu_assets.boards.onnx.source import Opened, Source
from npu_assets.boards.onnx.switchboard import Switchboard
from npu_assets.boards.ranges import RANGES, Calibration
from npu_assets.boards.recording import WHOLE
from npu_assets.bundle.manifest import Manifest, read_manifest
from npu_assets.bundle.results import Check
from npu_assets.config.chips import Chip

_BEYOND = 1.25  # times a calibrated range


class Explaining(NamedTuple):
    """These settings let a diagnosis quantise and compile the model again."""

    source: Source
    per_channel: bool
    chip: Chip
    is_ours: bool
    """Whether the binary comes from the bundle's own portable model."""


class Blame(NamedTuple):
    """A diagnosis explains a loss of accuracy, and names the operator at fault if there is one."""

    words: str
    operator: onnx.NodeProto | None = None
    ratios: dict[str, float] | None = None
    """In dB, by operator."""


def _remedy(manifest: Manifest, lost_by: str, operator: onnx.NodeProto) -> str:
    precision, may_fall_back = (manifest.settings[k] for k in ("precision", "allow_cpu_fallback"))
    fallback = "" if may_fall_back else " and `allow_cpu_fallback: true`"
    if precision == "auto" or operator.op_type == "If":
        return "Replace it, or lower the limit." if may_fall_back else f"Set{fallback[4:]}."
    if precision == "as-is":
        return f"Replace it, or build the float model with `precision: auto`{fallback}."
    if lost_by == "quantising":
        return "`precision: auto` raises the operators that need more bits."
    samples = " with `calibration`," * ("calibration" not in manifest.settings)
    return f"Replace it, or set `precision: auto`{samples}{fallback}, which can move it to the CPU."


def _by_quantising(
    opened: Opened, calibration: Calibration, per_channel: bool, recorded: Any, scratch: Path
) -> Blame:
    """Quantise the operators one after another, until the outputs miss a limit."""
    from npu_assets.boards.onnx.quantizer import quantized  # slow to import

    assert opened.masks is not None
    opened.masks.set_floor(opened.model, calibration.mask_floor or FLOAT_FLOOR)
    whole = quantized(opened.model, calibration, per_channel, whole=True)
    board, model = Switchboard(opened.model, whole, scratch), opened.interface.model_dump()

    def misses(count: int) -> bool:
        return bool(recorded.score(partial(board.run, range(count)), model)[0].judge()[0])

    if not (count := bisect_left(range(len(board.units) + 1), True, key=misses)):
        return Blame("It misses them before any rounding, once its operators are fused.")
    if count > len(board.units):
        return Blame("No one operator is at fault.")
    tensors = board.tensors(recorded.sample(model, WHOLE, 0)[0])
    ratios = {name: ratio_db(*pair) for name, pair in tensors.items()}
    node, results = board.nodes[count - 1], board.units[count - 1]
    read = graphs.readers(opened.model.graph)[results[0]]
    place = graphs.named(node) if node else f"the input '{results[0]}'"
    words = f"Rounding operators in turn, it first misses them at {place}"
    if own := [name for name in results if name in ratios]:
        name = min(own, key=ratios.__getitem__)
        before = [ratios[given] for given in (node.input if node else ()) if given in ratios]
        words += f", which has {ratios[name]:.1f} dB against float"
        words += f" where what it reads has {min(before):.1f} dB" if before else ""
        peak, known = np.abs(tensors[name][0]).max(), np.abs(calibration.ranges.get(name, np.inf))
        if peak > _BEYOND * known.max():
            words += (
                f". Its values reach {peak:.3g}, and calibration saw {known.max():.3g}, so"
                " calibrate on data like this"
            )
    by_operator = {
        each.name: min(ratios[name] for name in names if name in ratios)
        for each, names in zip(board.nodes, board.units, strict=True)
        if each and ratios.keys() & names
    }
    return Blame(f"{words}.", node or next(iter(read), None), by_operator)


def _by_the_npu(bundle: Path, manifest: Manifest, recorded: Any, emulator: Emulator) -> Blame:
    portable = contents_of(manifest).portable
    model = onnx.load(bundle / portable.file, load_external_data=False)
    model_file.load_weights(model, bundle)
    graphs.name_nodes(model.graph)
    graphs.sort_nodes(model.graph)
    sample = recorded.sample(portable.model_dump(), WHOLE, 0)[0]
    ratios, least_db = emulator.by_operator(model, sample), recorded.about["gates"]["min_sqnr_db"]
    nodes = {node.name: node for node in model.graph.node}
    for name in at_fault(ratios, least_db)[:1]:
        node = nodes[name]
        words = (
            f"The first operator at fault is {graphs.named(node)}: on the same inputs, the emulator"
            f" comes within only {ratios[name]:.1f} dB of the CPU."
        )
        return Blame(words, node, ratios)
    if lost := emulator.lost_in_company(model, sample, list(ratios), least_db):
        words = (
            f"The first operator at fault is {graphs.named(nodes[lost[0]])}: it is right by itself,"
            f" but compiled with those before it, comes within only {lost[1]:.1f} dB of the CPU."
        )
        return Blame(words, nodes[lost[0]], ratios)
    words = "No one operator is at fault: small differences add up."
    return Blame(words, None, ratios)


def explain(
    check: Check,
    how: Explaining,
    folder: Path,
    bundle: Path,
    recorded: Path,
    environment: Path | None,
    scratch: Path,
) -> None:
    """Add the cause and the remedy to a failed check."""
    manifest, samples = read_manifest(bundle), load_script("board_scores").Recorded(recorded)
    lost_by, blame = check.metrics["lost_by"], Blame("")
    try:
        if lost_by == "quantising" and (bundle / RANGES).exists():
            calibration = Calibration.model_validate(files.read_json(bundle / RANGES))
            opened = how.source.simplified(folder, scratch)
            blame = _by_quantising(opened, calibration, how.per_channel, samples, scratch)
        elif lost_by != "quantising" and how.is_ours:
            blame = _by_the_npu(bundle, manifest, samples, Emulator(how.chip, environment, scratch))
    except BuildError as error:  # the fault stands without its cause
        print(error)
        blame = Blame("The search for the operator at fault failed; its reason is in the log.")
    remedy = (
        _remedy(manifest, lost_by, blame.operator) if blame.operator else "Try another precision."
    )
    check.detail = " ".join(filter(None, (check.detail, blame.words, remedy)))
    if blame.operator:
        check.metrics["at_fault"] = {"name": blame.operator.name, "type": blame.operator.op_type}
    if blame.ratios:
        check.metrics["operator_sqnr_db"] = {n: round(db, 1) for n, db in blame.ratios.items()}
