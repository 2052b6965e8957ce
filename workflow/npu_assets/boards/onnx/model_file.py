"""This module reads, saves and runs a user's ONNX model, and gives it static shapes."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
from google.protobuf.message import DecodeError
from onnx import external_data_helper as external
from onnx import helper, numpy_helper

from npu_assets.base.errors import BuildError, did_you_mean
from npu_assets.base.ort_messages import plain
from npu_assets.boards.interface import Array, Interface
from npu_assets.boards.onnx import graphs
from npu_assets.boards.onnx.graphs import DEQUANTIZE, QUANTIZE, all_graphs, all_nodes, keep_only
from npu_assets.config.model_files import is_within
from npu_assets.qnn.datatypes import DTYPE_OF_NAME
from npu_assets.qnn.metadata import Tensor

Sizes = Mapping[str, int | Sequence[int]]
_INTEGER_OPERATORS = ("DynamicQuantize", "QLinear", "MatMulInteger", "ConvInteger", "QGemm")


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    for each in all_graphs(graph):
        yield from each.initializer
        yield from (item.t for node in each.node for item in node.attribute if item.HasField("t"))


def list_external_files(model: onnx.ModelProto) -> list[str]:
    """Return the names of the files in which a model keeps weights."""
    stored = filter(external.uses_external_data, _tensors(model.graph))
    return sorted({external.ExternalDataInfo(tensor).location for tensor in stored})


def load_weights(model: onnx.ModelProto, folder: Path) -> bool:
    """Read external data in, and say if there was any. ONNX's own reader refuses linked files."""
    stored = [tensor for tensor in _tensors(model.graph) if external.uses_external_data(tensor)]
    for tensor in stored:
        place = external.ExternalDataInfo(tensor)
        path, offset = folder / place.location, place.offset or 0
        if not is_within(place.location) or not path.is_file():
            raise BuildError(
                f"The model keeps weights in '{place.location}', which is no file within its"
                " folder. Put the data beside the model."
            )
        if offset + (place.length or 0) > path.stat().st_size:
            raise BuildError(f"{path} is cut short. Copy or download it again.")
        with path.open("rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(place.length or -1)
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return bool(stored)


def read_model(path: Path) -> tuple[onnx.ModelProto, bool]:
    """Return the model with all its weights, and whether some were external."""
    model = onnx.ModelProto()
    try:
        model.ParseFromString(path.read_bytes())
    except DecodeError:
        model.Clear()
    if not (model.graph.node and model.graph.output and model.opset_import):
        with path.open("rb") as file:
            head = file.read(32)
        if head[4:8] == b"TFL3":
            raise BuildError(f"{path.name} is a LiteRT model, not ONNX. Use `source: litert`.")
        if head.startswith(b"version https://git-lfs"):
            raise BuildError(f"{path.name} is a Git LFS pointer, not a model. Run `git lfs pull`.")
        raise BuildError(f"{path.name} is not an ONNX model, or not a whole one. Correct `path`.")
    for kind in (node.op_type for node in all_nodes(model.graph)):
        if kind == "EPContext":
            raise BuildError(f"{path.name} is already compiled. Give the model that it came from.")
        if kind.startswith(_INTEGER_OPERATORS):
            raise BuildError(
                f"{path.name} is quantised with {kind}, a form that the NPU cannot run. Give the"
                " float model, or one in QDQ form."
            )
    constants = {tensor.name for tensor in model.graph.initializer}
    keep_only(model.graph.input, [v for v in model.graph.input if v.name not in constants])
    if not model.graph.input:
        raise BuildError(f"{path.name} has no inputs. Export it again.")
    for value in (*model.graph.input, *model.graph.output):
        if value.type.WhichOneof("value") not in ("tensor_type", None):
            maker = graphs.map_producers(model.graph).get(value.name)
            origin = f", from {graphs.describe_node(maker)}," if maker else ""
            raise BuildError(
                f"The model's '{value.name}'{origin} is no tensor, which the NPU cannot handle."
                " Export the model with numeric tensors as inputs and outputs; in skl2onnx,"
                " with options={'zipmap': False}."
            )
    return model, load_weights(model, path.parent)


def save_model(model: onnx.ModelProto, path: Path, *, apart: bool) -> None:
    """Write the model to a file.

    With `apart`, large weights go to `<name>.data` and leave `model`.
    """
    if apart:
        with path.with_name(f"{path.name}.data").open("wb") as file:
            for tensor in _tensors(model.graph):
                if len(data := tensor.raw_data) >= 1024:
                    external.set_external_data(tensor, f"{path.name}.data", file.tell(), len(data))
                    file.write(data + bytes(-len(data) % 64))
                    tensor.ClearField("raw_data")
    path.write_bytes(model.SerializeToString())


def is_quantized(model: onnx.ModelProto) -> bool:
    """Return whether activations are quantised. Quantised weights alone do not count."""
    return any(node.op_type == QUANTIZE for node in model.graph.node)


def _axes(value: onnx.ValueInfoProto) -> list[int | str]:
    return [
        axis.dim_value if axis.dim_value > 0 else axis.dim_param or "?"
        for axis in value.type.tensor_type.shape.dim
    ]


def _set_shape(value: onnx.ValueInfoProto, shape: Sequence[int]) -> None:
    value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shape))


def fix_inputs(model: onnx.ModelProto, sizes: Sizes) -> None:
    """Give every input a static shape, and forget the shapes that followed from the old ones."""
    inputs = {value.name: value for value in model.graph.input}
    named = {axis for value in inputs.values() for axis in _axes(value) if isinstance(axis, str)}
    by_axis = {key: size for key, size in sizes.items() if isinstance(size, int)}
    for key, size in sizes.items():
        known = named - {"?"} if isinstance(size, int) else set(inputs)
        if key not in known:
            what = "dynamic axis" if isinstance(size, int) else "input"
            takes = "; ".join(f"'{name}' is {_axes(value)}" for name, value in inputs.items())
            raise BuildError(
                f"`shapes` names '{key}', but the model has no such {what}."
                f"{did_you_mean(key, known)} Give a number for an axis or a list for an input:"
                f" {takes}."
            )
        if not isinstance(size, int) and inputs[key].type.tensor_type.HasField("shape"):
            axes = _axes(inputs[key])
            pairs = [(axis, n) for axis, n in zip(axes, size, strict=False) if axis != "?"]
            if len(axes) != len(size) or any(
                n != (axis if isinstance(axis, int) else by_axis.setdefault(axis, n))
                for axis, n in pairs
            ):
                raise BuildError(
                    f"`shapes` gives '{key}' the shape {list(size)}, which does not fit its axes"
                    f" {axes} and the other sizes. Correct it."
                )
    open_axes: dict[str, str] = {}
    for name, value in inputs.items():
        given = sizes.get(name)
        axes = list(given) if isinstance(given, Sequence) else _axes(value)
        axes = [by_axis.get(axis, axis) if isinstance(axis, str) else axis for axis in axes]
        if "?" in axes or not (given or value.type.tensor_type.HasField("shape")):
            shape = ", ".join(str(axis) if isinstance(axis, int) else "N" for axis in axes)
            open_axes[name] = f"[{shape or 'N, ...'}]"
        elif unsized := [axis for axis in axes if isinstance(axis, str)]:
            open_axes |= dict.fromkeys(unsized, "N")
        else:
            _set_shape(value, [int(axis) for axis in axes])
    if open_axes:
        example = ", ".join(f"{key}: {size}" for key, size in open_axes.items())
        raise BuildError(
            f"The model has dynamic shapes, and the NPU needs static ones. Add `shapes:"
            f" {{{example}}}` to the entry, with a size for each N."
        )
    model.graph.ClearField("value_info")
    for value in model.graph.output:
        value.type.tensor_type.ClearField("shape")


def cpu_session(path: Path, options: Any = None) -> Any:
    """Open an ONNX Runtime session on the CPU.

    By default the graph runs as it is written, on one thread, so that results repeat.
    """
    if options is None:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        return onnxruntime.InferenceSession(
            path, options, ["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as error:  # ONNX Runtime's exceptions share no narrower base
        print(error)
        raise BuildError(
            f"ONNX Runtime cannot load the model: {plain(error)}. Check `shapes`, or export it"
            " again."
        ) from None


def run(session: Any, sample: Sequence[Array], *, is_made_up: bool = False) -> list[Array]:
    """Run the session on one sample, and turn a failure into an error that names a remedy."""
    feed = {value.name: array for value, array in zip(session.get_inputs(), sample, strict=True)}
    try:
        return list(session.run(None, feed))
    except Exception as error:  # as above
        print(error)
        what, remedy = "a sample", "Check the data and `shapes`."
        if is_made_up:
            what, remedy = "made-up inputs", "Check `shapes`, or give samples as `validation.data`."
        raise BuildError(f"The model fails on {what}: {plain(error)}. {remedy}") from None


def encoding_of(model: onnx.ModelProto, node: onnx.NodeProto) -> dict[str, Any] | None:
    """Return the type, scale and zero point of a Q or DQ node, if it has one constant of each."""
    constants = {t.name: t for t in model.graph.initializer if t.name in node.input[1:]}
    for other in model.graph.node:
        if other.op_type == "Constant" and other.output[0] in node.input[1:]:
            constants[other.output[0]] = other.attribute[0].t
    names = [name for name in node.input[1:] if name]
    if any(name not in constants or external.uses_external_data(constants[name]) for name in names):
        return None
    scale, *zero = (numpy_helper.to_array(constants[name]) for name in names)
    if scale.size != 1:
        return None
    known = {"dtype": zero[0].dtype.name, "zero_point": int(zero[0].item())} if zero else {}
    return {"scale": float(scale.item()), **known}


def _tensor(model: onnx.ModelProto, value: onnx.ValueInfoProto) -> Tensor:
    code = value.type.tensor_type.elem_type
    dtype = helper.tensor_dtype_to_np_dtype(code).name if code else "no tensor"
    if dtype not in DTYPE_OF_NAME.values():
        raise BuildError(
            f"The model's '{value.name}' is {dtype.replace('object', 'text')}, which the NPU cannot"
            " handle. Export the model with numeric tensors as inputs and outputs."
        )
    encodings = (
        encoding_of(model, node)
        for node in model.graph.node
        if (node.op_type == DEQUANTIZE and node.input[0] == value.name)
        or (node.op_type == QUANTIZE and node.output[0] == value.name)
    )
    shape = [axis for axis in _axes(value) if isinstance(axis, int)]
    known = {"name": value.name, "dtype": dtype, "shape": shape}
    return Tensor.model_validate(known | (next(encodings, None) or {}))


def input_tensors(model: onnx.ModelProto) -> tuple[Tensor, ...]:
    """Describe the model's inputs, with their encodings if they are quantised."""
    return tuple(_tensor(model, value) for value in model.graph.input)


def interface_of(model: onnx.ModelProto, file: str) -> Interface:
    """Describe the model's inputs and outputs, as those of `file`."""
    outputs = tuple(_tensor(model, value) for value in model.graph.output)
    return Interface(file=file, inputs=input_tensors(model), outputs=outputs)


def fix_outputs(model: onnx.ModelProto, results: Sequence[Array]) -> None:
    """Give the outputs the shapes that a run gave them; inference often cannot."""
    for value, result in zip(model.graph.output, results, strict=True):
        _tensor(model, value)
        if not result.size:
            raise BuildError(
                f"The size of the output '{value.name}' depends on the data, and the NPU needs"
                " static shapes. Export the model without that last step, such as NMS."
            )
        _set_shape(value, result.shape)
