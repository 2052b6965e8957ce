"""This module calibrates a float model and quantises it to the QNN provider's QDQ form."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorsData
from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config

from npu_assets.boards.onnx import control_flow, graphs
from npu_assets.boards.onnx.clips import find_clip_limits
from npu_assets.boards.onnx.constants import NORMS, WEIGHTED, unshare_constants
from npu_assets.boards.onnx.masks import Masks
from npu_assets.boards.onnx.mixed_precision import Raised
from npu_assets.boards.onnx.model_file import cpu_session, run, save_model
from npu_assets.boards.onnx.whole_numbers import find_whole_numbers
from npu_assets.boards.ranges import Calibration, Range, measure_ranges, widen_range
from npu_assets.boards.samples import Sample
from npu_assets.boards.whole_numbers import Whole, align_range_to_integers

_ACTIVATIONS = {"auto": QuantType.QUInt8, "w8a8": QuantType.QUInt8, "w8a16": QuantType.QUInt16}
_WITH_OWN_RANGE = (*WEIGHTED, "Add", "Div", "Mul", "Sub")
_UINT16_STEPS = 65535


def list_activations(model: onnx.ModelProto) -> list[str]:
    """Return the float tensors that need a range, in the order of their computation."""
    graph = model.graph
    values = (*graph.input, *graph.value_info, *graph.output)
    floats = {v.name for v in values if v.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}
    names = [*(v.name for v in graph.input), *(name for n in graph.node for name in n.output)]
    return [name for name in names if name in floats]


def _measure_activations(
    model: onnx.ModelProto, samples: Iterable[Sample], precision: str, folder: Path
) -> dict[str, Range]:
    """Memory holds one sample's activations, however many samples there are."""
    names = list_activations(model)
    save_model(graphs.copy_with_outputs(model, names), folder / "exposed.onnx", apart=True)
    session = cpu_session(folder / "exposed.onnx")
    return measure_ranges((zip(names, run(session, s), strict=True) for s in samples), precision)


def calibrate(
    model: onnx.ModelProto,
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


def _bound_ranges(
    graph: onnx.GraphProto, ranges: Mapping[str, Range], whole_numbers: Mapping[str, Whole]
) -> dict[str, tuple[Any, Any]]:
    """Fit the activation ranges to Clip limits and to whole numbers.

    A range may do a Clip's work, so it has no headroom beyond the limits.

    One that holds whole numbers has 16 bits, and a step on each of them.
    """
    limits, made, found = find_clip_limits(graph), graphs.map_producers(graph), {}
    for name in limits:  # the compiler folds a run of them into the last one's range
        if (given := made[name].input[0]) in limits:
            limits[name] = tuple(np.clip(limits[given], *limits[name]))
    for name, ends in ranges.items():
        low, high = np.clip(ends, *limits.get(name, (-np.inf, np.inf)))
        if name in whole_numbers:
            low, high = align_range_to_integers((low, high), whole_numbers[name], _UINT16_STEPS)
        found[name] = np.array(low, np.float32), np.array(high, np.float32)
    return found


def _find_foldable_clips(graph: onnx.GraphProto, raised: Raised) -> set[str]:
    """Return the outputs of the Relus and Clips whose work a range can do.

    Every range holds zero, and some operators have a fixed one or pass on their input's.
    """
    made, read, found = graphs.map_producers(graph), graphs.map_consumers(graph), set()
    for name, (low, high) in find_clip_limits(graph).items():
        given = made[name].input[0]
        maker = made.get(given)
        if maker and maker.op_type in _WITH_OWN_RANGE and len(read[given]) == 1:
            is_alike = raised.get(maker.name) == raised.get(made[name].name)
            if low <= 0 <= high and is_alike:
                found.add(name)
    return found


class _Quantizer(QDQQuantizer):  # type: ignore[misc]
    droppable: Collection[str] = ()

    def try_replacing_upstream_output(self, upstream: str, output: str) -> bool:
        return output in self.droppable and super().try_replacing_upstream_output(upstream, output)

    def adjust_tensor_ranges(self) -> None:
        """A value that a Clip reads gets the Clip's range, which would cut an output too."""
        names = (value.name for value in self.model.graph().output)
        own = {name: self.tensors_range[name] for name in names if name in self.tensors_range}
        clipped = {node.input[0] for node in self.model.nodes() if node.op_type in ("Clip", "Relu")}
        super().adjust_tensor_ranges()
        for name in clipped & own.keys():
            self.tensors_range[name] = own[name]


def _make_uint16_overrides(
    graph: onnx.GraphProto, raised: Raised, uint16_ranges: Mapping[str, tuple[Any, Any]]
) -> dict[str, dict[str, Any]]:
    """Return overrides for 16 bits in an 8-bit model.

    A tensor has its maker's type, and is converted for the readers that have the other.
    """

    def kind(name: str, is_uint16: bool) -> dict[str, Any]:
        limits = dict(zip(("rmin", "rmax"), uint16_ranges[name], strict=True)) if is_uint16 else {}
        return {"quant_type": QuantType.QUInt16 if is_uint16 else QuantType.QUInt8, **limits}

    made, read = graphs.map_producers(graph), graphs.map_consumers(graph)
    quantised = {node.name for node in graph.node if not _stays_float(node, raised)}
    found: dict[str, dict[str, Any]] = {}
    for name in uint16_ranges:
        readers = {node.name: node.name in raised for node in read[name] if node.name in quantised}
        maker = made[name].name if name in made else ""
        is_uint16 = maker in raised if maker in quantised else any(readers.values())
        if others := {reader for reader, wants in readers.items() if wants != is_uint16}:
            converted = kind(name, not is_uint16) | {"recv_nodes": others}
            found[name] = kind(name, is_uint16) | {"convert": converted}
        elif is_uint16:
            found[name] = kind(name, is_uint16)
    for tensor in (t for t in graph.initializer if t.data_type == onnx.TensorProto.FLOAT):
        for node in read[tensor.name][:1]:
            if node.name in raised and node.name in quantised and node.op_type not in WEIGHTED:
                found[tensor.name] = {"quant_type": QuantType.QUInt16}
    return found


def _exact_constants(
    graph: onnx.GraphProto, whole_numbers: Mapping[str, Whole]
) -> dict[str, dict[str, Any]]:
    """Return overrides that keep a table of ids, or an offset to them, whole."""
    overrides = {}
    for tensor in graph.initializer:
        if tensor.name in whole_numbers and tensor.data_type == onnx.TensorProto.FLOAT:
            values = numpy_helper.to_array(tensor)
            measured = float(values.min()), float(values.max())
            low, high = align_range_to_integers(measured, whole_numbers[tensor.name], _UINT16_STEPS)
            limits = {"rmin": np.array(low, np.float32), "rmax": np.array(high, np.float32)}
            overrides[tensor.name] = {"quant_type": QuantType.QUInt16, "symmetric": False, **limits}
    return overrides


def _stays_float(node: onnx.NodeProto, raised: Raised) -> bool:
    is_raised = raised.get(node.name) in ("fp16", "cpu")
    return is_raised or node.op_type == "Cast" or bool(graphs.subgraphs(node))


def quantize_to_qdq(
    floats: onnx.ModelProto, calibration: Calibration, per_channel: bool, *, whole: bool = False
) -> onnx.ModelProto:
    """Return a QDQ copy of the float model.

    With `whole`, no operator is folded away or wrapped for the CPU.
    """
    logging.getLogger().setLevel(logging.ERROR)
    model, ranges, raised = onnx.ModelProto(), calibration.ranges, calibration.raised
    model.CopyFrom(floats)
    graph = model.graph
    unshare_constants(graph, raised)
    constants = {tensor.name for tensor in graph.initializer}
    whole_numbers = find_whole_numbers(graph)
    overrides = {  # the NPU takes a norm's gain only as unsigned numbers
        node.input[1]: {"quant_type": QuantType.QUInt8, "symmetric": False}
        for node in graph.node
        if node.op_type in NORMS and node.input[1] in constants
    }
    if raised and calibration.precision != "w8a16":
        uint16_ranges = {name: widen_range(*ends, "w8a16") for name, ends in ranges.items()}
        uint16_ranges = uint16_ranges if calibration.precision == "auto" else ranges
        overrides |= _make_uint16_overrides(
            graph, raised, _bound_ranges(graph, uint16_ranges, whole_numbers)
        )
    overrides |= _exact_constants(graph, whole_numbers)
    config = get_qnn_qdq_config(
        onnx.ModelProto(  # it measures the model, which fails over 2 GB; names are all it needs
            opset_import=model.opset_import,
            graph=onnx.GraphProto(
                node=graph.node,
                initializer=[onnx.TensorProto(name=t.name) for t in graph.initializer],
            ),
        ),
        None,
        activation_type=_ACTIVATIONS[calibration.precision],
        weight_type=QuantType.QInt8,
        per_channel=per_channel,
        init_overrides={name: [override] for name, override in overrides.items()},
        add_qtype_converts=False,
    )
    quantizer = _Quantizer(
        model,
        per_channel,
        reduce_range=False,
        weight_qType=config.weight_type,
        activation_qType=config.activation_type,
        tensors_range=TensorsData(
            CalibrationMethod.MinMax, _bound_ranges(graph, ranges, whole_numbers)
        ),
        nodes_to_quantize=[],
        nodes_to_exclude=[node.name for node in graph.node if _stays_float(node, raised)],
        op_types_to_quantize=config.op_types_to_quantize,
        extra_options=config.extra_options,
    )
    quantizer.droppable = (
        () if whole else _find_foldable_clips(graph, raised) - whole_numbers.keys()
    )
    quantizer.quantize_model()
    quantizer.model.topological_sort()
    result: onnx.ModelProto = quantizer.model.model
    control_flow.follow_quantizer(floats.graph, result.graph)
    graphs.sort_nodes(result.graph)
    if not whole:
        control_flow.keep_on_cpu(result, [name for name in raised if raised[name] == "cpu"])
    return result
