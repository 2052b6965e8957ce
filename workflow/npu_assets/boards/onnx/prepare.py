"""The prepare step makes a user's ONNX model static and quantises it, for any compiler."""

from collections import Counter
from functools import partial
from pathlib import Path

import onnx

from npu_assets.base import files, progress
from npu_assets.base.errors import BuildError
from npu_assets.base.onnx_graph import element_type
from npu_assets.boards.interface import AS_IS, METADATA, PREPARED, Prepared
from npu_assets.boards.onnx import control_flow, mixed_precision, model_file
from npu_assets.boards.onnx.graphs import DEQUANTIZE, QUANTIZE, keep_only
from npu_assets.boards.onnx.masks import FLOAT_FLOOR, Masks
from npu_assets.boards.onnx.model_file import encoding_of
from npu_assets.boards.onnx.source import LoadedModel, Source
from npu_assets.boards.onnx.whole_numbers import find_whole_numbers
from npu_assets.boards.ranges import RANGES, Calibration, Level, read_ranges, write_ranges
from npu_assets.boards.sample_split import CalibrationSettings

_MAX_INLINE_BYTES = 1 << 30


def quantize_io(model: onnx.ModelProto) -> None:
    """Remove the Q after each input and the DQ before each output. Names stay as they are."""
    graph, nodes = model.graph, list(model.graph.node)
    renamed: dict[str, str] = {}
    dropped, inputs = [], {value.name for value in graph.input}
    for value in (*graph.input, *graph.output):
        is_input = value.name in inputs
        edge = [node for node in nodes if value.name in (*node.input, *node.output)]
        encodings = [
            encoding_of(model, node)
            if node.op_type == (QUANTIZE if is_input else DEQUANTIZE)
            else None
            for node in edge
        ]
        if edge and encodings[0] and all(other == encodings[0] for other in encodings):
            inner = [node.output[0] if is_input else node.input[0] for node in edge]
            if renamed.keys().isdisjoint(inner):
                value.type.tensor_type.elem_type = element_type(encodings[0].get("dtype", "uint8"))
                renamed |= dict.fromkeys(inner, value.name)
                dropped += edge
    keep_only(graph.node, [node for node in nodes if node not in dropped])
    keep_only(graph.value_info, [v for v in graph.value_info if v.name not in renamed])
    for names in (side for node in graph.node for side in (node.input, node.output)):
        names[:] = [renamed.get(name, name) for name in names]


def _calibrated(
    model: onnx.ModelProto,
    masks: Masks,
    calibrating: CalibrationSettings,
    precision: str,
    scratch: Path,
) -> Calibration:
    from npu_assets.boards.onnx import quantizer  # slow to import

    if not (names := quantizer.list_activations(model)):
        raise BuildError("The model has no float tensors to quantise. Use `precision: fp16`.")
    if calibrating.ranges:
        found = read_ranges(calibrating.ranges, names, precision)
        for name in sorted(found.raised.keys() - {node.name for node in model.graph.node}):
            raise BuildError(
                f"{calibrating.ranges} raises '{name}', which is no operator of this model. Remove"
                " `ranges`."
            )
    else:
        chosen = partial(calibrating.samples, model_file.input_tensors(model), precision)
        found = quantizer.calibrate(model, masks, chosen, precision, scratch)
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
    whole_outputs = [number for number, value in enumerate(graph.output) if value.name in carriers]
    return Prepared(precision=precision, model=opened.interface, whole_outputs=whole_outputs)


def write_quantized(
    opened: LoadedModel,
    calibration: Calibration,
    per_channel: bool,
    quantized_io: bool,
    output: Path,
) -> None:
    """Quantise the model, and write it in QDQ form with ranges.json and prepared.json."""
    from npu_assets.boards.onnx import quantizer

    about = _describe(opened, calibration.precision)
    if calibration.raised or calibration.precision == "auto":
        base: Level = "w8a16" if calibration.precision == "w8a16" else "w8a8"
        nodes = [(calibration.raised.get(n.name, base), n) for n in opened.model.graph.node]
        counts = Counter(level for level, _ in nodes)
        about.operators = {
            level: counts[level] for level in mixed_precision.LADDER if counts[level]
        }
        for level, node in (pair for pair in nodes if pair[0] != base):
            about.raised.setdefault(level, {})[node.name] = node.op_type
    write_ranges(output, calibration)
    model = quantizer.quantize_to_qdq(opened.model, calibration, per_channel)
    _write(opened._replace(model=model), about, quantized_io, output)


def _write(opened: LoadedModel, about: Prepared, quantized_io: bool, output: Path) -> None:
    if quantized_io:
        if about.precision == "fp16":
            raise BuildError("`io: quantized` needs a quantised model. Set `calibration`.")
        quantize_io(opened.model)
    (output / METADATA).write_bytes(opened.metadata.SerializeToString())
    name = "model.onnx" if about.precision == "fp16" else "model.qdq.onnx"
    about.model, about.cast_ends = model_file.interface_of(opened.model, name), opened.ends
    files.write_json(output / PREPARED, about.model_dump(mode="json"))
    size = sum(tensor.ByteSize() for tensor in opened.model.graph.initializer)
    apart = opened.was_apart or size > _MAX_INLINE_BYTES
    model_file.save_model(opened.model, output / name, apart=apart)


def prepare(
    *,
    folder: Path,
    source: Source,
    precision: str,
    per_channel: bool = True,
    calibrating: CalibrationSettings,
    quantized_io: bool = False,
    allow_cpu_fallback: bool = False,
    masks_like: Path | None = None,
    output: Path,
) -> None:
    """Write the model, prepared.json and, if it was quantised here, ranges.json.

    `masks_like` is this step's result for the quantised model, if another tool is to quantise.
    """
    scratch = output.parent
    opened = source.load_simplified(folder, scratch)
    output.mkdir()
    model, masks = opened.model, opened.masks
    on_cpu = control_flow.list_control_flow_nodes(model.graph) if allow_cpu_fallback else []
    if masks is None:
        progress.say(f"  {source.file} is already quantised, and is taken as it is")
        precision = AS_IS
    elif precision != "fp16":
        found = _calibrated(model, masks, calibrating, precision, scratch)
        found.raised |= dict.fromkeys(on_cpu, "cpu")
        masks.set_floor(model, found.mask_floor or FLOAT_FLOOR)
        write_quantized(opened, found, per_channel, quantized_io, output)
        return
    elif masks_like and (masks_like / RANGES).exists():
        floor = Calibration.model_validate(files.read_json(masks_like / RANGES)).mask_floor
        masks.set_floor(model, floor or FLOAT_FLOOR)
    control_flow.keep_on_cpu(model, on_cpu)
    _write(opened, _describe(opened, precision), quantized_io, output)
