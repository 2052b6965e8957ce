"""These passes rewrite operators that the NPU refuses into equal ones that it runs.

They need static shapes and readable weights, and leave alone what they cannot rewrite.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from npu_assets.boards.onnx import graphs

Shape = Sequence[int]


def has_static_shapes(node: ir.Node) -> bool:
    """Tell whether the shapes of all that a node reads and writes are known."""
    values = [value for value in (*node.inputs, *node.outputs) if value is not None]
    computed = [value for value in values if value.const_value is None]
    return all(value.shape is not None and all(graphs.get_shape(value)) for value in computed)


def read_shape(value: ir.Value) -> list[int]:
    """Return the shape of an activation or of a constant."""
    constant = value.const_value
    return graphs.get_shape(value) if constant is None else list(constant.shape.numpy())


class Replacement:
    """A replacement inserts nodes before `node`, and then takes its place."""

    def __init__(self, node: ir.Node) -> None:
        assert node.graph is not None
        self._node, self._graph, self._count = node, node.graph, 0

    def _make_name(self) -> str:
        self._count += 1
        return f"{graphs.label_node(self._node)} (part {self._count} of a {self._node.op_type})"

    def add_constant(self, values: Any) -> ir.Value:
        """Add an initializer."""
        return graphs.add_initializer(self._graph, self._make_name(), np.array(values, order="C"))

    def add(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        shape: Shape,
        dtype: ir.DataType | None = None,
        **attributes: Any,
    ) -> ir.Value:
        """Add a node whose result has `shape`, and by default the type of the replaced node's."""
        name = self._make_name()
        result = ir.val(name, dtype or self._node.outputs[0].dtype, ir.Shape(shape))
        node = ir.node(op_type, inputs, attributes, outputs=[result], name=name)
        self._graph.insert_before(self._node, node)
        return result

    def reshape(self, value: ir.Value, shape: Shape) -> ir.Value:
        """Reshape a value, unless it has that shape."""
        if read_shape(value) == list(shape):
            return value
        if value.const_value is not None:
            return self.add_constant(value.const_value.numpy().reshape(shape))
        sizes = self.add_constant(np.array(shape, np.int64))
        return self.add("Reshape", [value, sizes], shape, value.dtype)

    def transpose(self, value: ir.Value, order: Shape) -> ir.Value:
        """Transpose a value, unless its axes are in that order."""
        if list(order) == sorted(order):
            return value
        if value.const_value is not None:
            return self.add_constant(value.const_value.numpy().transpose(order))
        shape = [read_shape(value)[axis] for axis in order]
        return self.add("Transpose", [value], shape, value.dtype, perm=list(order))

    def finish(self, *results: ir.Value) -> None:
        """Remove the node. `results` take over the names and the consumers of its outputs."""
        for old, result in zip(self._node.outputs, results, strict=True):
            new = self.reshape(result, read_shape(old))
            if new in self._node.inputs or new.const_value is not None:
                new = self.add("Identity", [new], read_shape(old), old.dtype)
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            new.name = old.name
        self._graph.remove(self._node, safe=True)


def _parse_product(equation: str) -> tuple[str, str, str] | None:
    """Return the axes of both operands and of the result, if the equation is a matrix product."""
    operands, arrow, result = equation.replace(" ", "").partition("->")
    if operands.count(",") != 1 or "." in equation:
        return None
    left, right = operands.split(",")
    if not arrow:
        result = "".join(sorted(set(left) ^ set(right)))
    has_repeats = any(len(set(axes)) < len(axes) for axes in (left, right))
    is_summed_alone = (set(left) ^ set(right)) - set(result)
    is_contracted = (set(left) & set(right)) - set(result)
    return (left, right, result) if is_contracted and not (has_repeats or is_summed_alone) else None


def _replace_einsum(node: ir.Node, left: str, right: str, result: str) -> None:
    first, second = graphs.get_input(node), graphs.get_input(node, 1)
    if first.const_value is not None:  # weights belong on the right
        first, second, left, right = second, first, right, left
    named = [*zip(left + right, read_shape(first) + read_shape(second), strict=True)]
    sizes = dict(named)
    if len(set(named)) > len(sizes):  # an axis is broadcast
        return
    batch = [axis for axis in result if axis in left and axis in right]
    rows = [axis for axis in left if axis not in right]
    columns = [axis for axis in right if axis not in left]
    inner = [axis for axis in left if axis not in result]
    new = Replacement(node)

    def join(*groups: list[str]) -> list[int]:
        joined = (batch, *groups) if batch else groups
        return [math.prod(sizes[axis] for axis in group) for group in joined]

    def as_matrices(value: ir.Value, axes: str, *groups: list[str]) -> ir.Value:
        order = [axes.index(axis) for group in (batch, *groups) for axis in group]
        return new.reshape(new.transpose(value, order), join(*groups))

    operands = as_matrices(first, left, rows, inner), as_matrices(second, right, inner, columns)
    axes = [*batch, *rows, *columns]
    product = new.add("MatMul", operands, join(rows, columns))
    product = new.reshape(product, [sizes[axis] for axis in axes])
    new.finish(new.transpose(product, [axes.index(axis) for axis in result]))


def replace_einsums(graph: ir.Graph) -> None:
    """Write each Einsum that is a matrix product as a MatMul."""
    for node in [node for node in graph if node.op_type == "Einsum" and has_static_shapes(node)]:
        if axes := _parse_product(node.attributes.get_string("equation", "")):
            _replace_einsum(node, *axes)


def replace_mask_gathers(graph: ir.Graph) -> None:
    """Write each GatherND that only reshapes or broadcasts its data as such.

    `transformers` indexes an attention mask in that way.
    """
    for node in [node for node in graph if node.op_type == "GatherND" and has_static_shapes(node)]:
        data, indices = graphs.get_input(node), graphs.read_constant(node.inputs[1])
        if indices is None or graphs.get_attributes(node).get("batch_dims"):
            continue
        shape = read_shape(data)
        places = np.arange(math.prod(shape)).reshape(shape)[tuple(np.moveaxis(indices, -1, 0))]
        repeated = [axis for axis in range(places.ndim) if not np.diff(places, axis=axis).any()]
        distinct = places.min(axis=tuple(repeated), keepdims=True)
        if np.array_equal(distinct.ravel(), np.arange(math.prod(shape))):
            new = Replacement(node)
            result = new.reshape(data, distinct.shape)
            if distinct.shape != places.shape:
                sizes = new.add_constant(np.array(places.shape, np.int64))
                result = new.add("Expand", [result, sizes], places.shape)
            new.finish(result)
