"""This module moves models between onnx-ir, protobufs and files.

A weight in a file of its own is an `ExternalTensor`, which passes do not read and which is saved as
a reference. `attach_weights` makes it a `LazyTensor`, which is read from the file at each use.
"""

import gc
import hashlib
import logging
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir

from npu_assets.base.errors import BuildError
from npu_assets.config.model_files import is_within

_MIN_EXTERNAL_BYTES, _ALIGNMENT = 1024, 64
_MIN_COLLECTED_BYTES = 4 << 20

# It warns of each embedded context binary, and of faults that ONNX Runtime goes on to name.
logging.getLogger("onnx_ir").setLevel(logging.ERROR)


@contextmanager
def _refusing_invalid_models() -> Iterator[None]:
    try:
        yield
    except (ir.serde.SerdeError, ValueError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        print(cause)
        reason = str(cause).partition(". ")[0].rstrip(".")
        raise BuildError(f"The model is not valid ONNX: {reason}. Export it again.") from None


def undeclare_initializers(graph: ir.Graph, keep: Container[str] = ()) -> None:
    """Clear the types and shapes of initializers, for which onnx-ir would write value_info."""
    for name, value in graph.initializers.items():
        if name not in keep and not (value.is_graph_input() or value.is_graph_output()):
            value.type = value.shape = None


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """Convert a protobuf to a model with its nodes in topological order."""
    with _refusing_invalid_models():
        model = ir.serde.deserialize_model(proto)
        model.graph.sort()
    undeclare_initializers(model.graph, keep={info.name for info in proto.graph.value_info})
    return model


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """Convert a model to a protobuf, which holds a copy of each weight that is not external."""
    with _refusing_invalid_models():
        return ir.serde.serialize_model(model)


def open_model(path: Path) -> ir.Model:
    """Read a model that the build wrote, without its external weights."""
    return from_proto(onnx.load(path, load_external_data=False))


def free_dropped_copies(model: ir.Model) -> None:
    """Free the weights of this model's unused copies, which reference cycles keep in memory.

    A collection takes 50 ms, so it is left out for a model with few weights.
    """
    tensors = [tensor for graph in model.graphs() for tensor in graph.initializers.tensors()]
    attributes = (item for node in model.graph.all_nodes() for item in node.attributes.values())
    tensors += (item.value for item in attributes if item.type == ir.AttributeType.TENSOR)
    if sum(tensor.nbytes for tensor in tensors) > _MIN_COLLECTED_BYTES:
        gc.collect()


def replace_tensors(
    model: ir.Model, replace: Callable[[ir.TensorProtocol], ir.TensorProtocol]
) -> bool:
    """Apply `replace` to all initializers and tensor attributes, and say if any changed."""
    has_changed = False
    for graph in model.graphs():
        for value in graph.initializers.values():
            if (old := value.const_value) is not None:
                value.const_value = replace(old)
                has_changed |= value.const_value is not old
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR:
                    new = replace(attribute.value)
                    node.attributes[name] = ir.AttrTensor(name, new)
                    has_changed |= new is not attribute.value
    return has_changed


def _locate_in(
    location: Path | str, offset: int, length: int, tensor: ir.TensorProtocol
) -> ir.ExternalTensor:
    shape = ir.Shape(tensor.shape.numpy())
    return ir.ExternalTensor(
        location, offset, length, tensor.dtype, shape=shape, name=tensor.name or ""
    )


def attach_weights(model: ir.Model, folder: Path) -> bool:
    """Make the external weights in `folder` readable, and say if there are any.

    The files must outlive the model. The readers of ONNX and onnx-ir both refuse linked files,
    which is how caches keep them, so the paths are checked here.
    """

    def attach(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        location, offset = str(tensor.location), tensor.offset or 0
        path = folder / location
        if not is_within(location) or not path.is_file():
            raise BuildError(
                f"The model keeps weights in '{location}', which is no file within its"
                " folder. Put the data beside the model."
            )
        length = tensor.length or tensor.nbytes
        if offset + max(length, tensor.nbytes) > path.stat().st_size:
            raise BuildError(f"{path} is cut short. Copy or download it again.")
        read = partial(_locate_in, path.absolute(), offset, length, tensor)
        return ir.LazyTensor(read, tensor.dtype, tensor.shape, name=tensor.name)

    return replace_tensors(model, attach)


def digest_model(path: Path) -> str:
    """Hash a model with its weights, as onnx-ir would write it.

    So empty fields, the order of value_info and the place of the weights do not count.
    """
    model, digest = open_model(path), hashlib.sha256()
    attach_weights(model, path.parent)

    def absorb(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if isinstance(tensor, ir.StringTensor):
            return tensor
        digest.update(tensor.tobytes())
        return _locate_in("", 0, tensor.nbytes, tensor)

    replace_tensors(model, absorb)
    digest.update(to_proto(model).SerializeToString())
    return digest.hexdigest()


def _belongs_in_external_data(tensor: ir.TensorProtocol) -> bool:
    if isinstance(tensor, ir.ExternalTensor | ir.StringTensor):
        return False
    if isinstance(tensor, ir.TensorProtoTensor) and not tensor.raw.HasField("raw_data"):
        return False  # as in ONNX's own writer
    return tensor.nbytes >= _MIN_EXTERNAL_BYTES


def save_model(model: ir.Model, path: Path, *, external_data: bool = False) -> None:
    """Write the model to a file.

    With `external_data`, large weights go to `<name>.data` and become external in `model`. That
    includes those of Constant nodes, which `onnx_ir.save` would leave in the protobuf.
    """
    if external_data:
        location = f"{path.name}.data"
        with path.with_name(location).open("wb") as file:

            def move(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
                if not _belongs_in_external_data(tensor):
                    return tensor
                offset = file.tell()
                length = file.write(tensor.tobytes())
                file.write(bytes(-length % _ALIGNMENT))
                return _locate_in(location, offset, length, tensor)

            replace_tensors(model, move)
    path.write_bytes(to_proto(model).SerializeToString())
