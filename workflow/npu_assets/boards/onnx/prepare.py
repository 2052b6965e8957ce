"""The prepare step makes a user's ONNX model static and quantises it, for any compiler."""

from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from npu_assets.base import files, progress
from npu_assets.base.errors import BuildError
from npu_assets.boards.interface import AS_IS, METADATA, PREPARED, Prepared
from npu_assets.boards.onnx import control_flow, graphs, mixed_precision, model_file, storage
from npu_assets.boards.onnx.masks import FLOAT_FLOOR, Masks
from npu_assets.boards.onnx.protos import DEQUANTIZE, QUANTIZE
from npu_assets.boards.onnx.source import LoadedModel, Source
from npu_assets.boards.onnx.whole_numbers import find_whole_numbers
from npu_assets.boards.ranges import RANGES, Calibration, Level, read_ranges, write_ranges
from npu_assets.boards.sample_split import CalibrationSettings

_MAX_INLINE_BYTES = 1 << 30


def _find_shared_dtype(nodes: list[ir.Node], op_type: str) -> ir.DataType | None:
    """Return the quantised type of these nodes, if all are `op_type` with the same encoding."""
    if not nodes or any(node.op_type != op_type for node in nodes):
        return None
    first, *others = map(model_file.read_encoding, nodes)
    if not first or any(other != first for other in others):
        return None
    return ir.DataType.from_numpy(np.dtype(first.get("dtype", "uint8")))


def quantize_io(graph: ir.Graph) -> None:
    """Remove the Q after each input and the DQ before each output. Names stay as they are."""
    consumers = graphs.map_consumers(graph)
    for value in graph.inputs:
        quantizers = consumers[value]
        dtype = _find_shared_dtype(quantizers, QUANTIZE)
        if dtype and not any(node.outputs[0].is_graph_output() for node in quantizers):
            value.type = ir.TensorType(dtype)
            for node in quantizers:
                node.outputs[0].replace_all_uses_with(value)
            graph.remove(quantizers, safe=True)
    for value in list(graph.outputs):
        dequantizer = value.producer()
        if dequantizer is None or consumers[value]:
            continue
        if dtype := _find_shared_dtype([dequantizer], DEQUANTIZE):
            codes = graphs.get_input(dequantizer)
            if not (codes.is_graph_input() or codes.is_graph_output()):
                codes.name, codes.type, codes.shape = value.name, ir.TensorType(dtype), value.shape
                value.replace_all_uses_with(codes, replace_graph_outputs=True)
                graph.remove(dequantizer, safe=True)


def _calibrate(
    model: ir.Model,
    masks: Masks,
    calibrating: CalibrationSettings,
    precision: str,
    per_channel: bool,
    scratch: Path,
) -> Calibration:
    from npu_assets.boards.onnx import quantizer  # slow to import

    names = quantizer.list_activations(model)
    if not names:
        raise BuildError("The model has no float tensors to quantise. Use `precision: fp16`.")
    if calibrating.ranges:
        found = read_ranges(calibrating.ranges, names, precision)
        if unknown := found.raised.keys() - graphs.list_names(model.graph):
            raise BuildError(
                f"{calibrating.ranges} raises '{min(unknown)}', which is no operator of this model."
                " Remove `ranges`."
            )
    else:
        inputs = model_file.describe_inputs(model)
        chosen = partial(calibrating.read_samples, inputs, precision)
        found = quantizer.calibrate(model, masks, chosen, precision, scratch)
        if per_channel:
            samples, count = calibrating.read_for_rounding(inputs, precision)
            found.rounding = quantizer.calibrate_rounding(model, samples, count, scratch)
    if precision != "w8a16":
        found.raised = mixed_precision.merge_highest(
            mixed_precision.raise_mismatched_concats(model.graph, found.ranges),
            mixed_precision.raise_whole_number_carriers(model.graph, found.ranges),
            found.raised,
        )
    return found


def _describe(opened: LoadedModel, precision: str) -> Prepared:
    graph = opened.model.graph
    carriers = find_whole_numbers(graph)
    whole_outputs = [index for index, value in enumerate(graph.outputs) if value.name in carriers]
    return Prepared(precision=precision, model=opened.interface, whole_outputs=whole_outputs)


def _refuse_passed_through(graph: ir.Graph) -> None:
    """Refuse a float input that is an output too, of which the quantiser would make a cycle."""
    for value in graph.outputs:
        if value.is_graph_input() and graphs.get_dtype(value) == graphs.FLOAT:
            raise BuildError(
                f"The model's '{value.name}' is both an input and an output, so it cannot be"
                " quantised. Export the model without that output."
            )


def write_quantized(
    opened: LoadedModel,
    calibration: Calibration,
    per_channel: bool,
    quantized_io: bool,
    output: Path,
) -> None:
    """Quantise the model, and write it in QDQ form with ranges.json and prepared.json."""
    from npu_assets.boards.onnx import quantizer

    _refuse_passed_through(opened.model.graph)
    about = _describe(opened, calibration.precision)
    if calibration.raised or calibration.precision == "auto":
        base: Level = "w8a16" if calibration.precision == "w8a16" else "w8a8"
        levels = {
            node: calibration.raised.get(graphs.get_name(node), base) for node in opened.model.graph
        }
        counts = Counter(levels.values())
        about.operators = {
            level: counts[level] for level in mixed_precision.LADDER if counts[level]
        }
        for node, level in levels.items():
            if level != base:
                about.raised.setdefault(level, {})[graphs.get_name(node)] = node.op_type
    write_ranges(output, calibration)
    model = quantizer.quantize_to_qdq(opened.model, calibration, per_channel)
    _write(opened._replace(model=model), about, quantized_io, output)


def _write(opened: LoadedModel, about: Prepared, quantized_io: bool, output: Path) -> None:
    if quantized_io:
        if about.precision == "fp16":
            raise BuildError("`io: quantized` needs a quantised model. Set `calibration`.")
        quantize_io(opened.model.graph)
    (output / METADATA).write_bytes(opened.metadata.SerializeToString())
    name = "model.onnx" if about.precision == "fp16" else "model.qdq.onnx"
    about.model = model_file.describe_interface(opened.model, name)
    about.cast_ends = opened.io_types
    files.write_json(output / PREPARED, about.model_dump(mode="json"))
    size = sum(tensor.nbytes for tensor in opened.model.graph.initializers.tensors())
    external_data = opened.has_external_data or size > _MAX_INLINE_BYTES
    storage.save_model(opened.model, output / name, external_data=external_data)


def prepare(
    *,
    folder: Path,
    samples: Path | None = None,
    source: Source,
    precision: str,
    per_channel: bool = True,
    calibrating: CalibrationSettings,
    quantized_io: bool = False,
    allow_cpu_fallback: bool = False,
    masks_like: Path | None = None,
    ranges_like: Path | None = None,
    output: Path,
) -> None:
    """Write the model, prepared.json and, if it was quantised here, ranges.json.

    `masks_like` is this step's result for the quantised model, if another tool is to quantise.
    `ranges_like` is its result for the same model at another shape, whose calibration is taken.
    """
    calibrating = calibrating.with_made_samples(samples)
    if ranges_like:
        calibrating = CalibrationSettings(ranges=ranges_like / RANGES)
    scratch = output.parent
    opened = source.load_simplified(folder, scratch)
    output.mkdir()
    model, masks = opened.model, opened.masks
    on_cpu = control_flow.list_control_flow_nodes(model.graph) if allow_cpu_fallback else []
    if masks is None:
        progress.say(f"  {source.file} is already quantised, and is taken as it is")
        precision = AS_IS
    elif precision != "fp16":
        found = _calibrate(model, masks, calibrating, precision, per_channel, scratch)
        found.raised |= dict.fromkeys(on_cpu, "cpu")
        masks.set_floor(model, found.mask_floor or FLOAT_FLOOR)
        write_quantized(opened, found, per_channel, quantized_io, output)
        return
    elif masks_like and (masks_like / RANGES).exists():
        floor = Calibration.model_validate(files.read_json(masks_like / RANGES)).mask_floor
        masks.set_floor(model, floor or FLOAT_FLOOR)
    control_flow.keep_on_cpu(model, on_cpu)
    _write(opened, _describe(opened, precision), quantized_io, output)
