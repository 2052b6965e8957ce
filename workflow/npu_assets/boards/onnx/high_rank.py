"""This pass joins neighbouring axes of tensors that have more than the NPU's five."""

import math
from collections.abc import Callable, Hashable, Sequence
from itertools import groupby

import numpy as np
import onnx_ir as ir

from npu_assets.boards.onnx import graphs
from npu_assets.boards.onnx.rewrites import Replacement, Shape, has_static_shapes, read_shape

MAX_RANK = 5
_RESHAPES = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_ELEMENTWISE = (
    *("Abs", "Add", "And", "Cast", "Clip", "Cos", "Div", "Equal", "Erf", "Exp", "Floor", "Gelu"),
    *("Greater", "LeakyRelu", "Less", "Log", "Max", "Min", "Mul", "Neg", "Not", "Or", "Pow"),
    *("Relu", "Sigmoid", "Sin", "Sqrt", "Sub", "Tanh", "Where"),
)
_REDUCTIONS = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum")


def has_too_many_axes(node: ir.Node) -> bool:
    """Tell whether a node reads or writes a tensor of more axes than the NPU takes."""
    return any(
        len(read_shape(value)) > MAX_RANK for value in (*node.inputs, *node.outputs) if value
    )


def _group_axes(shape: Shape, kind: Callable[[int], Hashable]) -> list[list[int]]:
    """Group neighbouring axes of one kind, without those of size 1."""
    axes = (axis for axis, size in enumerate(shape) if size > 1)
    return [list(group) for _, group in groupby(axes, kind)] or [[0]]


def _join(shape: Shape, groups: Sequence[Sequence[int]]) -> list[int]:
    return [math.prod(shape[axis] for axis in group) for group in groups]


def _rewrite_broadcast(node: ir.Node, operands: Sequence[ir.Value | None]) -> None:
    """Axes can be joined where each operand either has them all or broadcasts them all."""
    shape = read_shape(node.outputs[0])
    own = {v: [1] * (len(shape) - len(read_shape(v))) + read_shape(v) for v in operands if v}
    groups = _group_axes(shape, lambda axis: tuple(sizes[axis] > 1 for sizes in own.values()))
    if len(groups) > MAX_RANK:
        return
    new, joined = Replacement(node), _join(shape, groups)
    inputs = [new.reshape(v, _join(own[v], groups)) if v and read_shape(v) else v for v in operands]
    if node.op_type == "Expand":
        inputs.append(new.add_constant(np.array(joined, np.int64)))
    new.finish(new.add(node.op_type, inputs, joined, **graphs.get_attributes(node)))


def _rewrite_transpose(node: ir.Node) -> None:
    """Axes can be joined where they stay neighbours. Otherwise it takes several steps."""
    data, new = graphs.get_input(node), Replacement(node)
    shape = read_shape(data)
    order = node.attributes.get_ints("perm", list(reversed(range(len(shape)))))
    wanted = [axis for axis in order if shape[axis] > 1]
    present = sorted(wanted)
    groups = _group_axes(shape, lambda axis: wanted.index(axis) - present.index(axis))
    if wanted and len(groups) <= MAX_RANK:
        moves = sorted(range(len(groups)), key=lambda group: wanted.index(groups[group][0]))
        new.finish(new.transpose(new.reshape(data, _join(shape, groups)), moves))
        return
    for place, axis in enumerate(wanted):
        if (now := present.index(axis)) != place:
            groups = [present[:place], present[place:now], [axis], present[now + 1 :]]
            data = new.transpose(new.reshape(data, _join(shape, groups)), [0, 2, 1, 3])
            present.insert(place, present.pop(now))
    new.finish(data)


def _rewrite_matmul(node: ir.Node) -> None:
    first, second = graphs.get_input(node), graphs.get_input(node, 1)
    left, right, new = read_shape(first), read_shape(second), Replacement(node)
    if len(left) < 2 or not (len(right) == 2 or left[:-2] == right[:-2]):
        return
    batch = math.prod(left[:-2])
    second = second if len(right) == 2 else new.reshape(second, [batch, *right[-2:]])
    operands = new.reshape(first, [batch, *left[-2:]]), second
    new.finish(new.add("MatMul", operands, [batch, left[-2], right[-1]]))


def _find_axis(node: ir.Node) -> int | None:
    """Return the only axis that a node works along, if it is of such a kind."""
    if node.op_type in ("Concat", "Gather", "Softmax"):
        return node.attributes.get_int("axis", -1 if node.op_type == "Softmax" else 0)
    place = 3 if node.op_type == "Slice" else 1
    axes = node.attributes.get_ints("axes")
    if axes is None and len(node.inputs) > place:
        given = graphs.read_constant(node.inputs[place])
        axes = None if given is None else given.tolist()
    is_known = node.op_type in (*_REDUCTIONS, "Slice")
    return axes[0] if is_known and axes is not None and len(axes) == 1 else None


def _rewrite_along_axis(node: ir.Node, axis: int) -> None:
    """All axes before it become one, and so do all after it."""
    shape, new = read_shape(graphs.get_input(node)), Replacement(node)
    axis %= len(shape)
    before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])

    def fit(value: ir.Value) -> list[int]:
        return [before, math.prod(read_shape(value)) // (before * after), after]

    inputs, attributes = list(node.inputs), graphs.get_attributes(node)
    for index in range(len(inputs) if node.op_type == "Concat" else 1):
        inputs[index] = new.reshape(
            graphs.get_input(node, index), fit(graphs.get_input(node, index))
        )
    if node.op_type == "Gather":
        indices = graphs.get_input(node, 1)
        inputs[1] = new.reshape(indices, [math.prod(read_shape(indices))])
    if node.op_type in _REDUCTIONS:
        attributes["keepdims"] = 1
    if "axes" in attributes:
        attributes["axes"] = [1]
    elif node.op_type in (*_REDUCTIONS, "Slice"):
        inputs[3 if node.op_type == "Slice" else 1] = new.add_constant(np.array([1], np.int64))
    else:
        attributes["axis"] = 1
    new.finish(new.add(node.op_type, inputs, fit(node.outputs[0]), **attributes))


def _rewrite_split(node: ir.Node) -> None:
    data, new, start = graphs.get_input(node), Replacement(node), 0
    shape = read_shape(data)
    axis = node.attributes.get_int("axis", 0) % len(shape)
    before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    joined, parts = new.reshape(data, [before, shape[axis], after]), []
    for output in node.outputs:
        size = read_shape(output)[axis]
        bounds = [new.add_constant(np.array([n], np.int64)) for n in (start, start + size, 1)]
        parts.append(new.add("Slice", [joined, *bounds], [before, size, after]))
        start += size
    new.finish(*parts)


def _skip_high_rank_reshapes(node: ir.Node) -> None:
    """Reshape straight from the last tensor that the NPU can hold."""
    source = graphs.get_input(node)
    while len(read_shape(source)) > MAX_RANK:
        producer = source.producer()
        if producer is None or producer.op_type not in _RESHAPES:
            return
        source = graphs.get_input(producer)
    if source is not node.inputs[0]:
        new, shape = Replacement(node), read_shape(node.outputs[0])
        new.finish(new.add("Reshape", [source, new.add_constant(np.array(shape, np.int64))], shape))


def join_axes(graph: ir.Graph) -> None:
    """Rewrite operators on tensors of over five axes. The caller removes what is left unused."""

    def list_candidates() -> list[ir.Node]:
        return [node for node in graph if has_static_shapes(node) and has_too_many_axes(node)]

    for node in list_candidates():
        if node.op_type in _ELEMENTWISE:
            _rewrite_broadcast(node, node.inputs)
        elif node.op_type == "Expand":
            _rewrite_broadcast(node, node.inputs[:1])
        elif node.op_type == "Transpose":
            _rewrite_transpose(node)
        elif node.op_type == "MatMul":
            _rewrite_matmul(node)
        elif node.op_type == "Split":
            _rewrite_split(node)
        elif (axis := _find_axis(node)) is not None:
            _rewrite_along_axis(node, axis)
    for node in list_candidates():
        if node.op_type in _RESHAPES and len(read_shape(node.outputs[0])) <= MAX_RANK:
            _skip_high_rank_reshapes(node)
