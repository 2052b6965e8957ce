"""This module calibrates a float model and quantises it to the QNN provider's QDQ form."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorsData
from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config

from npu_assets.boards.onnx import control_flow, graphs, linear_layers, matmul_bytes, storage
from npu_assets.boards.onnx.clips import find_bounds
from npu_assets.boards.onnx.constants import NORMS, WEIGHTED, unshare_constants
from npu_assets.boards.onnx.cpu import open_cpu_session, run_session
from npu_assets.boards.onnx.masks import Masks
from npu_assets.boards.onnx.mixed_precision import Raised
from npu_assets.boards.onnx.whole_numbers import find_whole_numbers
from npu_assets.boards.ranges import Calibration, Range, Rounding, measure_ranges, widen_range
from npu_assets.boards.samples import Sample
from npu_assets.boards.weight_rounding import choose_roundings
from npu_assets.boards.whole_numbers import Whole, align_range_to_integers

_ACTIVATIONS = {"auto": QuantType.QUInt8, "w8a8": QuantType.QUInt8, "w8a16": QuantType.QUInt16}
_WITH_OWN_RANGE = (*WEIGHTED, "Add", "Div", "Mul", "Sub")
_UINT16_STEPS = 65535


def list_activations(model: ir.Model) -> list[str]:
    """Return the float tensors that need a range, in the order of their computation."""
    values = [*model.graph.inputs, *(value for node in model.graph for value in node.outputs)]
    return graphs.list_names(value for value in values if graphs.get_dtype(value) == graphs.FLOAT)


def _measure_activations(
    model: ir.Model, samples: Iterable[Sample], precision: str, folder: Path
) -> dict[str, Range]:
    """Measure the ranges with only one sample's activations in memory at a time."""
    names, path = list_activations(model), folder / "exposed.onnx"
    storage.save_model(graphs.copy_with_outputs(model, names), path, external_data=True)
    session = open_cpu_session(path)
    activations = (zip(names, run_session(session, sample), strict=True) for sample in samples)
    return measure_ranges(activations, precision)


def calibrate(
    model: ir.Model,
    masks: Masks,
    samples: Callable[[], Iterable[Sample]],
    precision: str,
    folder: Path,
) -> Calibration:
    """Measure the activation ranges on the samples.

    With masks there are two passes: the first finds how far the scores spread.
    """
    ranges, floor = _measure_activations(model, samples(), precision, folder), None
    if masks:
        floor = masks.choose_floor(ranges)
        masks.set_floor(model, floor)
        ranges = _measure_activations(model, samples(), precision, folder)
    return Calibration(precision=precision, ranges=ranges, mask_floor=floor)


def calibrate_rounding(
    model: ir.Model, samples: Iterable[Sample], count: int, folder: Path
) -> dict[str, Rounding]:
    """Choose the weights' rounding on `count` samples."""
    layers, path = linear_layers.find_layers(model.graph), folder / "exposed.onnx"
    if not (names := list(dict.fromkeys(layer.input_name for layer in layers))):
        return {}
    storage.save_model(graphs.copy_with_outputs(model, names), path, external_data=True)
    session = open_cpu_session(path)
    runs = (dict(zip(names, run_session(session, sample), strict=True)) for sample in samples)
    return choose_roundings(layers, runs, count, folder)


def _bound_ranges(
    graph: ir.Graph, ranges: Mapping[str, Range], whole_numbers: Mapping[str, Whole]
) -> dict[str, tuple[Any, Any]]:
    """Fit the activation ranges to Clip limits and to whole numbers.

    A range may do a Clip's work, so it has no headroom beyond the limits.

    One that holds whole numbers has 16 bits, and a step on each of them.
    """
    limits: dict[str, tuple[float, float]] = {}
    for node in graph:
        if own := find_bounds(node):
            # The compiler folds a run of Clips into the last one's range.
            earlier = limits.get(graphs.get_name(node.inputs[0]))
            limits[graphs.get_name(node.outputs[0])] = (
                tuple(np.clip(earlier, *own)) if earlier else own
            )
    found = {}
    for name, ends in ranges.items():
        low, high = np.clip(ends, *limits.get(name, (-np.inf, np.inf)))
        if name in whole_numbers:
            low, high = align_range_to_integers((low, high), whole_numbers[name], _UINT16_STEPS)
        found[name] = np.array(low, np.float32), np.array(high, np.float32)
    return found


def _find_foldable_clips(graph: ir.Graph, raised: Raised) -> set[str]:
    """Return the outputs of the Relus and Clips whose work a range can do.

    Every range holds zero, and some operators have a fixed one or pass on their input's.
    """
    consumers, found = graphs.map_consumers(graph), set()
    for clip in graph:
        limits = find_bounds(clip)
        if not (limits and limits[0] <= 0 <= limits[1]):
            continue
        x = graphs.get_input(clip)
        producer = x.producer()
        if producer and producer.op_type in _WITH_OWN_RANGE and len(consumers[x]) == 1:
            is_alike = raised.get(graphs.get_name(producer)) == raised.get(graphs.get_name(clip))
            if is_alike:
                found.add(graphs.get_name(clip.outputs[0]))
    return found


class _Quantizer(QDQQuantizer):  # type: ignore[misc]
    droppable: Collection[str] = ()

    def try_replacing_upstream_output(self, upstream: str, output: str) -> bool:
        return output in self.droppable and super().try_replacing_upstream_output(upstream, output)

    def adjust_tensor_ranges(self) -> None:
        """Keep the range of an output that a Clip reads, which would get the Clip's own."""
        names = (value.name for value in self.model.graph().output)
        own = {name: self.tensors_range[name] for name in names if name in self.tensors_range}
        clipped = {node.input[0] for node in self.model.nodes() if node.op_type in ("Clip", "Relu")}
        super().adjust_tensor_ranges()
        for name in clipped & own.keys():
            self.tensors_range[name] = own[name]


def _make_uint16_overrides(
    graph: ir.Graph, raised: Raised, uint16_ranges: Mapping[str, tuple[Any, Any]]
) -> dict[str, dict[str, Any]]:
    """Return overrides for 16 bits in an 8-bit model.

    A tensor has its producer's type, and is converted for the consumers that have the other.
    """

    def make_override(name: str, is_uint16: bool) -> dict[str, Any]:
        limits = dict(zip(("rmin", "rmax"), uint16_ranges[name], strict=True)) if is_uint16 else {}
        return {"quant_type": QuantType.QUInt16 if is_uint16 else QuantType.QUInt8, **limits}

    values, consumers = graphs.map_values(graph), graphs.map_consumers(graph)
    quantised = {node for node in graph if not _stays_float(node, raised)}
    uint16_nodes = {node for node in quantised if node.name in raised}
    found: dict[str, dict[str, Any]] = {}
    for name in uint16_ranges:
        producer, readers = values[name].producer(), quantised.intersection(consumers[values[name]])
        if producer in quantised:
            is_uint16 = producer in uint16_nodes
        else:
            is_uint16 = bool(readers & uint16_nodes)
        others = readers - uint16_nodes if is_uint16 else readers & uint16_nodes
        if others:
            converted = make_override(name, not is_uint16)
            converted["recv_nodes"] = set(graphs.list_names(others))
            found[name] = make_override(name, is_uint16) | {"convert": converted}
        elif is_uint16:
            found[name] = make_override(name, is_uint16)
    for name, value in graph.initializers.items():
        if graphs.is_float_initializer(value) and consumers[value]:
            first = consumers[value][0]
            if first in uint16_nodes and first.op_type not in WEIGHTED:
                found[name] = {"quant_type": QuantType.QUInt16}
    return found


def _make_whole_number_overrides(
    graph: ir.Graph, whole_numbers: Mapping[str, Whole]
) -> dict[str, dict[str, Any]]:
    """Return overrides that keep a table of ids, or an offset to them, whole."""
    overrides = {}
    for name, tensor in graph.initializers.tensor_items():
        if name in whole_numbers and tensor.dtype == graphs.FLOAT:
            values = tensor.numpy()
            measured = float(values.min()), float(values.max())
            low, high = align_range_to_integers(measured, whole_numbers[name], _UINT16_STEPS)
            limits = {"rmin": np.array(low, np.float32), "rmax": np.array(high, np.float32)}
            overrides[name] = {"quant_type": QuantType.QUInt16, "symmetric": False, **limits}
    return overrides


def _make_norm_overrides(graph: ir.Graph) -> dict[str, dict[str, Any]]:
    """Return overrides for the weights of norms, which the NPU takes only as unsigned numbers."""
    weights = (graphs.get_input(node, 1) for node in graph if node.op_type in NORMS)
    return {
        graphs.get_name(value): {"quant_type": QuantType.QUInt8, "symmetric": False}
        for value in weights
        if value.is_initializer()
    }


def _make_matmul_overrides(layers: Iterable[linear_layers.OnnxLayer]) -> dict[str, dict[str, Any]]:
    """Return overrides for a scale for each output, which ONNX Runtime gives only Conv and Gemm."""
    weights = (layer.node.inputs[1] for layer in layers if layer.node.op_type == "MatMul")
    by_channel = {"quant_type": QuantType.QInt8, "symmetric": True, "axis": 1}
    return {name: dict(by_channel) for name in graphs.list_names(weights)}


def _stays_float(node: ir.Node, raised: Raised) -> bool:
    is_raised = raised.get(graphs.get_name(node)) in ("fp16", "cpu")
    return is_raised or node.op_type == "Cast" or bool(graphs.list_subgraphs(node))


def _strip_weights(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Return only the names that `get_qnn_qdq_config` needs, since it fails over 2 GB."""
    names = [onnx.TensorProto(name=tensor.name) for tensor in proto.graph.initializer]
    graph = onnx.GraphProto(node=proto.graph.node, initializer=names)
    return onnx.ModelProto(opset_import=proto.opset_import, graph=graph)


def quantize_to_qdq(
    floats: ir.Model, calibration: Calibration, per_channel: bool, *, whole: bool = False
) -> ir.Model:
    """Return a QDQ copy of the float model.

    With `whole`, no operator is folded away, split or wrapped for the CPU.
    """
    logging.getLogger().setLevel(logging.ERROR)
    storage.free_dropped_copies(floats)  # a search calls this many times
    model = floats.clone()
    graph, ranges, raised = model.graph, calibration.ranges, calibration.raised
    unshare_constants(graph, raised)
    whole_numbers = find_whole_numbers(graph)
    overrides = _make_norm_overrides(graph)
    rounded = [node for node in graph if not _stays_float(node, raised)]
    layers = linear_layers.find_layers(rounded) if per_channel and calibration.rounding else []
    linear_layers.correct_biases(layers, calibration.rounding)
    overrides |= _make_matmul_overrides(layers)
    if raised and calibration.precision != "w8a16":
        uint16_ranges = {name: widen_range(*ends, "w8a16") for name, ends in ranges.items()}
        uint16_ranges = uint16_ranges if calibration.precision == "auto" else ranges
        overrides |= _make_uint16_overrides(
            graph, raised, _bound_ranges(graph, uint16_ranges, whole_numbers)
        )
    overrides |= _make_whole_number_overrides(graph, whole_numbers)
    proto = storage.to_proto(model)
    config = get_qnn_qdq_config(
        _strip_weights(proto),
        None,
        activation_type=_ACTIVATIONS[calibration.precision],
        weight_type=QuantType.QInt8,
        per_channel=per_channel,
        init_overrides={name: [override] for name, override in overrides.items()},
        add_qtype_converts=False,
    )
    quantizer = _Quantizer(
        proto,
        per_channel,
        reduce_range=False,
        weight_qType=config.weight_type,
        activation_qType=config.activation_type,
        tensors_range=TensorsData(
            CalibrationMethod.MinMax, _bound_ranges(graph, ranges, whole_numbers)
        ),
        nodes_to_quantize=[],
        nodes_to_exclude=[node.name for node in graph if _stays_float(node, raised)],
        op_types_to_quantize=config.op_types_to_quantize,
        extra_options=config.extra_options,
    )
    if not whole:
        quantizer.droppable = _find_foldable_clips(graph, raised) - whole_numbers.keys()
    quantizer.quantize_model()
    quantizer.model.topological_sort()
    result = storage.from_proto(quantizer.model.model)
    linear_layers.correct_weights(result.graph, layers, calibration.rounding)
    control_flow.follow_quantizer(floats.graph, result.graph)
    if not whole:
        matmul_bytes.split_into_bytes(floats.graph, result.graph)
    result.graph.sort()
    if not whole:
        control_flow.keep_on_cpu(result, [name for name in raised if raised[name] == "cpu"])
    return result
