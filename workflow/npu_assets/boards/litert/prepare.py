"""The prepare step writes the plain model, quantised with ai-edge-quantizer if asked."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from npu_assets.base import files, progress
from npu_assets.base.errors import BuildError
from npu_assets.boards.interface import AS_IS, PREPARED, Array, Prepared
from npu_assets.boards.litert import linear_layers, tflite
from npu_assets.boards.litert.associated_files import copy_associated_files
from npu_assets.boards.litert.interpreter import Runner
from npu_assets.boards.litert.rewrite import rewrite
from npu_assets.boards.litert.whole_numbers import find_whole_numbers
from npu_assets.boards.ranges import Calibration, Range, measure_ranges, read_ranges, write_ranges
from npu_assets.boards.sample_split import CalibrationSettings
from npu_assets.boards.samples import Sample
from npu_assets.boards.weight_rounding import choose_roundings
from npu_assets.boards.whole_numbers import align_range_to_integers

PLAIN = "model.tflite"


def _map_activations(model: Any) -> dict[str, int]:
    """Map the float activations' names to their indices, in the order of computation."""
    from ai_edge_litert.schema_py_generated import TensorType

    graph = model.subgraphs[0]
    computed = (*graph.inputs, *(n for operator in graph.operators for n in operator.outputs))
    floats = (n for n in computed if graph.tensors[n].type == TensorType.FLOAT32)
    return {graph.tensors[n].name.decode(): int(n) for n in floats}


def _keep_whole_numbers(
    model: Any, ranges: Mapping[str, Range], precision: str
) -> dict[str, Range]:
    """Return the ranges with a step on each whole number that reaches an output."""
    is_symmetric = precision == "w8a16"
    steps, kept = 2 * 32767 if is_symmetric else 255, dict(ranges)
    for index, whole in find_whole_numbers(model).items():
        if (name := model.subgraphs[0].tensors[index].name.decode()) in ranges:
            kept[name] = align_range_to_integers(ranges[name], whole, steps, symmetric=is_symmetric)
    return kept


def _quantize(model: Any, found: Calibration, precision: str, scratch: Path, target: Path) -> None:
    from ai_edge_litert.tools import flatbuffer_utils
    from ai_edge_quantizer import quantizer, recipe

    ranges = _keep_whole_numbers(model, found.ranges, precision)
    layers, source = linear_layers.find_layers(model), scratch / "corrected.tflite"
    linear_layers.correct_biases(layers, found.rounding)
    flatbuffer_utils.write_model(model, str(source))
    tensors = model.subgraphs[0].tensors
    ranks = {t.name.decode(): 0 if t.shape is None else len(t.shape) for t in tensors}
    limits = {
        name: {
            key: np.full((1,) * ranks[name], value, np.float32)
            for key, value in zip(("min", "max"), bounds, strict=True)
        }
        for name, bounds in ranges.items()
    }
    steps = recipe.static_wi8_ai8() if precision == "w8a8" else recipe.static_wi8_ai16()
    try:
        result = quantizer.Quantizer(str(source), steps).quantize(
            limits, enable_progress_bar=False, enable_progress_report=False
        )
    except (ValueError, RuntimeError, KeyError) as error:
        raise BuildError(
            f"ai-edge-quantizer cannot quantise the model to {precision}:"
            f" {str(error).strip().rstrip('.')}. Try another precision."
        ) from error
    quantized = flatbuffer_utils.read_model_from_bytearray(bytearray(result.quantized_model))
    linear_layers.correct_weights(quantized, layers, found.rounding)
    flatbuffer_utils.write_model(quantized, str(target))


def prepare(
    *,
    environment: Path,
    folder: Path,
    file: str,
    precision: str,
    calibrating: CalibrationSettings,
    output: Path,
) -> None:
    """Write model.tflite, prepared.json and, if it was quantised here, ranges.json."""
    source = tflite.read_source(folder / file)
    Runner(environment, folder / file)  # refuses what LiteRT cannot run
    output.mkdir()
    if source.is_quantized:
        progress.say(f"  {file} is already quantised, and is taken as it is")
        precision = AS_IS
    is_sparse = tflite.DENSIFY in source.operators
    needs_rewriting = is_sparse or source.has_packed_weights or source.may_lack_shapes
    if precision in (AS_IS, "fp16") and needs_rewriting:
        rewrite(environment, folder / file, output / PLAIN)
        copy_associated_files(folder / file, output / PLAIN)
    elif precision in (AS_IS, "fp16"):
        files.copy(folder / file, output / PLAIN)
    else:
        float_model = output.with_name("float.tflite")
        model = rewrite(environment, folder / file, float_model)
        indices = _map_activations(model)
        if calibrating.ranges:
            found = read_ranges(calibrating.ranges, indices, precision)
        else:
            samples = calibrating.read_samples(source.signature_inputs, precision)
            runner = Runner(environment, float_model, keep_all=True)

            def read_activations(sample: Sample) -> Iterator[tuple[str, Array]]:
                runner(sample)
                return ((name, runner.read_tensor(index)) for name, index in indices.items())

            measured = measure_ranges(map(read_activations, samples), precision)
            samples, count = calibrating.read_for_rounding(source.signature_inputs, precision)
            runs = (dict(read_activations(sample)) for sample in samples)
            rounding = choose_roundings(
                linear_layers.find_layers(model), runs, count, output.parent
            )
            found = Calibration(precision=precision, ranges=measured, rounding=rounding)
        write_ranges(output, found)
        _quantize(model, found, precision, output.parent, output / PLAIN)
        copy_associated_files(folder / file, output / PLAIN)
        try:
            Runner(environment, output / PLAIN)
        except BuildError as error:
            print(error)
            raise BuildError(
                f"LiteRT cannot load what ai-edge-quantizer makes of {file} at {precision}; the"
                " reason is in the log. Try another precision."
            ) from error
    prepared = Prepared(precision=precision, model=tflite.read_tflite(output / PLAIN).interface)
    files.write_json(output / PREPARED, prepared.model_dump(mode="json"))
