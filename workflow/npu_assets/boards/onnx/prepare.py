"""The prepare step: a user's ONNX model, made static and quantised, ready for any compiler."""

from functools import partial
from pathlib import Path
from typing import Any

import onnx

from npu_assets.base import files, progress
from npu_assets.base.errors import BuildError
from npu_assets.base.onnx_graph import element_type
from npu_assets.boards.interface import AS_IS, PREPARED, Prepared
from npu_assets.boards.onnx import model_file
from npu_assets.boards.onnx.masks import FLOAT_FLOOR, Masks
from npu_assets.boards.onnx.model_file import DEQUANTIZE, QUANTIZE, encoding_of, keep_only
from npu_assets.boards.ranges import RANGES, Calibration, read_ranges, write_ranges
from npu_assets.boards.samples import Calibrating, random_samples
from npu_assets.config.boards import Shapes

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


def static_model(path: Path, shapes: Shapes, folder: Path) -> tuple[onnx.ModelProto, Any, bool]:
    """The model with its large weights moved to `folder`, a session, and if any were external."""
    model, was_apart = model_file.read_model(path)
    model_file.fix_inputs(model, shapes)
    inputs = model_file.input_tensors(model)
    model_file.save_model(model, folder / "static.onnx", apart=True)
    session = model_file.cpu_session(folder / "static.onnx")
    model_file.fix_outputs(model, model_file.run(session, next(random_samples(inputs, 1))))
    return onnx.load_from_string(model.SerializeToString()), session, was_apart  # a lean copy


def prepare(
    *,
    folder: Path,
    file: str,
    shapes: Shapes,
    precision: str,
    per_channel: bool = True,
    calibrating: Calibrating,
    quantized_io: bool = False,
    masks_like: Path | None = None,
    output: Path,
) -> None:
    """Write the model, prepared.json and, if it was quantised here, ranges.json.

    `masks_like` is this step's result for the quantised model, if another tool is to quantise.
    """
    scratch = output.parent
    model, session, was_apart = static_model(folder / file, shapes, scratch)
    del session
    output.mkdir()
    if model_file.is_quantized(model):
        progress.say(f"  {file} is already quantised, and is taken as it is")
        precision = AS_IS
        model_file.load_weights(model, scratch)
    else:
        # Slow to import, and of no use to the steps that share this module.
        from npu_assets.boards.onnx import quantizer, simplify

        inputs = model_file.input_tensors(model)
        model = simplify.simplified(model, scratch)
        model_file.load_weights(model, scratch)
        masks = Masks(model)
        masks.set_floor(model, FLOAT_FLOOR)
        if precision != "fp16":
            if not (names := quantizer.activations(model)):
                raise BuildError(
                    f"{file} has no float32 tensors to quantise. Export it in float32, or use"
                    " `precision: fp16`."
                )
            if calibrating.ranges:
                found = read_ranges(calibrating.ranges, names, precision)
            else:
                chosen = partial(calibrating.samples, inputs, precision)
                found = quantizer.calibrate(model, masks, chosen, precision, scratch)
            write_ranges(output, found)
            masks.set_floor(model, found.mask_floor or FLOAT_FLOOR)
            model = quantizer.quantized(model, found.ranges, precision, per_channel)
        elif masks_like and (masks_like / RANGES).exists():
            floor = Calibration.model_validate(files.read_json(masks_like / RANGES)).mask_floor
            masks.set_floor(model, floor or FLOAT_FLOOR)
    if quantized_io:
        if precision == "fp16":
            raise BuildError("`io: quantized` needs a quantised model. Set `calibration`.")
        quantize_io(model)
    name = "model.onnx" if precision == "fp16" else "model.qdq.onnx"
    prepared = Prepared(precision=precision, model=model_file.interface_of(model, name))
    files.write_json(output / PREPARED, prepared.model_dump(mode="json"))
    large = sum(tensor.ByteSize() for tensor in model.graph.initializer) > _MAX_INLINE_BYTES
    model_file.save_model(model, output / name, apart=was_apart or large)
