"""These passes give a model's inputs and outputs static shapes."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from npu_assets.base.errors import BuildError, did_you_mean
from npu_assets.boards.interface import Array
from npu_assets.boards.onnx import graphs, model_file

Sizes = Mapping[str, int | Sequence[int]]
"""This gives a size for the name of an axis, or a shape for the name of an input."""

_UNNAMED = "?"


def _list_axes(value: ir.Value) -> list[int | str]:
    """Return the size of each static axis, and the name of each dynamic one."""
    axes: list[int | str] = []
    for axis in value.shape or ():
        if isinstance(axis, int):
            axes.append(axis if axis > 0 else _UNNAMED)
        else:
            axes.append(axis.value or _UNNAMED)
    return axes


def _check_key(key: str, size: int | Sequence[int], inputs: Mapping[str, ir.Value]) -> None:
    what, known = "input", set(inputs)
    if isinstance(size, int):
        axes = (axis for value in inputs.values() for axis in _list_axes(value))
        what, known = "dynamic axis", {axis for axis in axes if isinstance(axis, str)} - {_UNNAMED}
    if key not in known:
        takes = "; ".join(f"'{name}' is {_list_axes(value)}" for name, value in inputs.items())
        raise BuildError(
            f"`shapes` names '{key}', but the model has no such {what}."
            f"{did_you_mean(key, known)} Give a number for an axis or a list for an input:"
            f" {takes}."
        )


def _bind_axes(value: ir.Value, shape: Sequence[int], axis_sizes: dict[str, int]) -> None:
    """Add the sizes that an input's shape gives to its named axes, unless they conflict."""
    axes = _list_axes(value)
    fits = len(axes) == len(shape)
    for axis, size in zip(axes, shape, strict=False):
        if isinstance(axis, int):
            fits &= axis == size
        elif axis != _UNNAMED:
            axis_sizes.setdefault(axis, size)
            fits &= axis_sizes[axis] == size
    if not fits:
        raise BuildError(
            f"`shapes` gives '{value.name}' the shape {list(shape)}, which does not fit its axes"
            f" {axes} and the other sizes. Correct it."
        )


def fix_inputs(model: ir.Model, sizes: Sizes) -> None:
    """Give every input a static shape, and forget the shapes of the outputs."""
    inputs = {graphs.get_name(value): value for value in model.graph.inputs}
    axis_sizes = {key: size for key, size in sizes.items() if isinstance(size, int)}
    for key, size in sizes.items():
        _check_key(key, size, inputs)
        if not isinstance(size, int) and inputs[key].shape is not None:
            _bind_axes(inputs[key], size, axis_sizes)
    missing: dict[str, str] = {}
    for name, value in inputs.items():
        given = sizes.get(name)
        axes = list(given) if isinstance(given, Sequence) else _list_axes(value)
        axes = [axis_sizes.get(axis, axis) if isinstance(axis, str) else axis for axis in axes]
        if _UNNAMED in axes or (not given and value.shape is None):
            shape = ", ".join(str(axis) if isinstance(axis, int) else "N" for axis in axes)
            missing[name] = f"[{shape or 'N, ...'}]"
        elif unsized := [axis for axis in axes if isinstance(axis, str)]:
            missing |= dict.fromkeys(unsized, "N")
        else:
            value.shape = ir.Shape(axes)
    if missing:
        example = ", ".join(f"{key}: {size}" for key, size in missing.items())
        raise BuildError(
            f"The model has dynamic shapes, and the NPU needs static ones. Add `shapes:"
            f" {{{example}}}` to the entry, with a size for each N."
        )
    for value in model.graph.outputs:
        if not value.is_graph_input():
            value.shape = None


def fix_outputs(model: ir.Model, results: Sequence[Array]) -> None:
    """Give the outputs the shapes that a run gave them; inference often cannot."""
    for value, result in zip(model.graph.outputs, results, strict=True):
        model_file.name_dtype(value)  # it refuses what is no numeric tensor
        if not result.size:
            raise BuildError(
                f"The size of the output '{value.name}' depends on the data, and the NPU needs"
                " static shapes. Export the model without that last step, such as NMS."
            )
        value.shape = ir.Shape(result.shape)
