"""This module preserves an ONNX file's metadata, such as its class names.

It works on protobufs, since onnx-ir would sort `metadata_props`.
"""

from typing import Any

import onnx

_MODEL_FIELDS = ("producer_name", "producer_version", "domain", "model_version", "doc_string")


def _copy_fields(source: Any, target: Any, *names: str) -> None:
    """Copy these fields and `metadata_props`. What the source lacks, the target loses."""
    for name in names:
        if source.HasField(name):
            setattr(target, name, getattr(source, name))
        else:
            target.ClearField(name)
    if hasattr(source, "metadata_props"):
        target.ClearField("metadata_props")
        target.metadata_props.extend(source.metadata_props)


def _copy_descriptions(source: onnx.ModelProto, target: onnx.ModelProto) -> None:
    _copy_fields(source, target, *_MODEL_FIELDS)
    _copy_fields(source.graph, target.graph, "doc_string")
    target.graph.name = source.graph.name or target.graph.name


def copy_metadata(source: onnx.ModelProto, target: onnx.ModelProto) -> None:
    """Describe `target` as `source` is described. Their inputs and outputs pair up in order."""
    _copy_descriptions(source, target)
    originals = (*source.graph.input, *source.graph.output)
    for original, value in zip(originals, (*target.graph.input, *target.graph.output), strict=True):
        _copy_fields(original, value, "doc_string")
        _copy_fields(original.type, value.type, "denotation")
        axes = (each.type.tensor_type.shape.dim for each in (original, value))
        for original_axis, axis in zip(*axes, strict=False):  # a source may give no shape
            _copy_fields(original_axis, axis, "denotation")


def extract_metadata(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a model that has only the metadata, the inputs and the outputs of this one."""
    constants = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in constants]
    extract = onnx.ModelProto(graph=onnx.GraphProto(input=inputs, output=model.graph.output))
    _copy_descriptions(model, extract)
    return extract
