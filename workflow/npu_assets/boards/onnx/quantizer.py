"""Calibrating a float ONNX model, and quantising it to the QDQ form that the QNN provider takes."""

import logging
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorsData
from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config

from npu_assets.boards.onnx.masks import Masks
from npu_assets.boards.onnx.model_file import cpu_session, run, save_model
from npu_assets.boards.ranges import Calibration, Range, measure
from npu_assets.boards.samples import Sample

_ACTIVATIONS = {"w8a8": QuantType.QUInt8, "w8a16": QuantType.QUInt16}
_NORMS = ("LayerNormalization", "InstanceNormalization", "BatchNormalization")


def activations(model: onnx.ModelProto) -> list[str]:
    """The float tensors that need a range, in the order of their computation."""
    graph = model.graph
    values = (*graph.input, *graph.value_info, *graph.output)
    floats = {v.name for v in values if v.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}
    names = [*(v.name for v in graph.input), *(name for n in graph.node for name in n.output)]
    return [name for name in names if name in floats]


def _measured(
    model: onnx.ModelProto, samples: Iterable[Sample], precision: str, folder: Path
) -> dict[str, Range]:
    """Memory holds one sample's activations, however many samples there are."""
    names, exposed = activations(model), onnx.ModelProto()
    exposed.CopyFrom(model)
    exposed.graph.ClearField("output")
    exposed.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in names)
    save_model(exposed, folder / "exposed.onnx", apart=True)
    del exposed
    session = cpu_session(folder / "exposed.onnx")
    return measure((zip(names, run(session, s), strict=True) for s in samples), precision)


def calibrate(
    model: onnx.ModelProto,
    masks: Masks,
    samples: Callable[[], Iterable[Sample]],
    precision: str,
    folder: Path,
) -> Calibration:
    """With masks there are two passes: the first finds how far the scores spread."""
    ranges, floor = _measured(model, samples(), precision, folder), None
    if masks:
        masks.set_floor(model, floor := masks.floor_for(ranges))
        ranges = _measured(model, samples(), precision, folder)
    return Calibration(precision=precision, ranges=ranges, mask_floor=floor)


def _bounded(model: onnx.ModelProto, ranges: Mapping[str, Range]) -> dict[str, Range]:
    """The quantiser drops a Clip and lets its range do the clipping, so that has no headroom."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    bounded = dict(ranges)
    for node in model.graph.node:
        if node.op_type == "Clip" and node.output[0] in ranges:
            limits = {attribute.name: attribute.f for attribute in node.attribute} | {
                key: float(numpy_helper.to_array(constants[name]).item())
                for key, name in zip(("min", "max"), node.input[1:], strict=False)
                if name in constants
            }
            low, high = np.clip(ranges[node.output[0]], limits.get("min"), limits.get("max"))
            bounded[node.output[0]] = low, high
    return bounded


def _overrides(model: onnx.ModelProto) -> dict[str, list[dict[str, Any]]]:
    """The NPU takes a norm's gain only as unsigned numbers."""
    constants = {tensor.name for tensor in model.graph.initializer}
    return {
        node.input[1]: [{"quant_type": QuantType.QUInt8, "symmetric": False}]
        for node in model.graph.node
        if node.op_type in _NORMS and node.input[1] in constants
    }


def quantized(
    model: onnx.ModelProto, ranges: Mapping[str, Range], precision: str, per_channel: bool
) -> onnx.ModelProto:
    logging.getLogger().setLevel(logging.ERROR)
    config = get_qnn_qdq_config(
        onnx.ModelProto(  # it measures the model, which fails over 2 GB; names are all it needs
            opset_import=model.opset_import,
            graph=onnx.GraphProto(
                node=model.graph.node,
                initializer=[onnx.TensorProto(name=t.name) for t in model.graph.initializer],
            ),
        ),
        None,
        activation_type=_ACTIVATIONS[precision],
        weight_type=QuantType.QInt8,
        per_channel=per_channel,
        init_overrides=_overrides(model),
        add_qtype_converts=False,
    )
    limits = {
        name: (np.array(low, np.float32), np.array(high, np.float32))
        for name, (low, high) in _bounded(model, ranges).items()
    }
    quantizer = QDQQuantizer(
        model,
        per_channel,
        reduce_range=False,
        weight_qType=config.weight_type,
        activation_qType=config.activation_type,
        tensors_range=TensorsData(CalibrationMethod.MinMax, limits),
        nodes_to_quantize=[],
        nodes_to_exclude=[],
        op_types_to_quantize=config.op_types_to_quantize,
        extra_options=config.extra_options,
    )
    quantizer.quantize_model()
    quantizer.model.topological_sort()
    result: onnx.ModelProto = quantizer.model.model
    return result
