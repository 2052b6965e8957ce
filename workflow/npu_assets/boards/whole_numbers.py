"""This module traces whole numbers, such as class ids, that reach an output as floats.

An application reads them with int(), so 67.999 is class 67. They survive quantising only where
every scale on their way is a power of two. ONNX and LiteRT graphs are both given as `Operator`s.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from npu_assets.boards.interface import Array
from npu_assets.boards.ranges import Range

Role = Literal["choose", "round", "move", "look_up", "sum", "add", "multiply", "divide", "modulo"]


class Operator(NamedTuple):
    """This describes an operator that makes whole numbers or may pass them on."""

    role: Role
    inputs: Sequence[str]
    """These are the inputs whose values can reach the outputs, so no shapes, axes or indices."""
    outputs: Sequence[str]
    choices: int | None = None
    """A `choose` operator chooses among this many, if that is known."""
    ranking_length: int | None = None
    """This is the k of a TopK."""
    picker: str = ""
    """In a `look_up` operator, this tensor picks among the inputs' values."""


@dataclass(frozen=True)
class Whole:
    """This records what is known of the whole numbers among a tensor's values."""

    are_labels: bool
    """This says that all come from a choice, such as ArgMax, and none from rounding."""
    largest: float = 0
    """This is the greatest value that they can take on any input, or 0 if that is not known."""
    ranking_length: int | None = None
    """This is the k of the TopK that put them in order, if one did."""
    is_count: bool = False
    """This marks a sum of flags, as of the detections above a threshold, and those flags."""


ConstantLookup = Callable[[str], Array | None]


def _is_whole(values: Array | None) -> bool:
    return values is not None and values.size > 0 and bool((values == np.rint(values)).all())


def _has_whole(values: Array) -> bool:
    """Return whether any value is whole. Zeros do not count, since every scale keeps them."""
    return bool(((values == np.rint(values)) & (values != 0)).any())


def _join(parts: Sequence[Whole]) -> Whole:
    return Whole(
        are_labels=all(part.are_labels for part in parts),
        largest=max(part.largest for part in parts),
        ranking_length=next((p.ranking_length for p in parts if p.ranking_length), None),
    )


def _trace_arithmetic(role: Role, parts: Sequence[Whole], operand: Array | None) -> Whole | None:
    """Follow whole numbers through arithmetic. `operand` is the constant, if there is one."""
    joined = _join(parts)
    if len(parts) == 2:
        return None if role == "divide" else replace(joined, largest=0)
    if operand is None or not operand.size:
        return None
    if operand.size > 1 and (operand == (0 if role == "add" else 1)).any():
        return joined  # it changes some columns, such as the boxes, and leaves the others
    size = float(np.abs(operand).max())
    if role == "multiply" and 0 < size < 1:
        role, size = "divide", 1 / size
    elif not _is_whole(operand) or not size:
        return None
    if role == "divide":
        return replace(joined, largest=joined.largest / size)
    if role == "modulo":
        return replace(joined, largest=size)
    largest = joined.largest + size if role == "add" else joined.largest * size
    return replace(joined, largest=largest if joined.largest else 0)


def _trace_look_up(tables: Sequence[Array | None], index: Whole | None) -> Whole | None:
    """Follow a look-up in a constant table, such as from class indices to a data set's ids."""
    if not all(map(_is_whole, tables)):
        return None
    largest = max(float(np.abs(table).max()) for table in tables if table is not None)
    return replace(index or Whole(are_labels=False), largest=largest)


def _trace_operator(
    operator: Operator, known: Mapping[str, Whole], constant: ConstantLookup
) -> Whole | None:
    parts = [known[name] for name in operator.inputs if name in known]
    others = [name for name in operator.inputs if name not in known]
    if operator.role == "choose":
        return Whole(True, operator.choices or 0, operator.ranking_length)
    if operator.role == "round":
        return parts[0] if parts else Whole(are_labels=False)
    if operator.role == "look_up":
        index = known.get(operator.picker)
        if not parts:
            return _trace_look_up([constant(name) for name in others], index)
        ranking_length = index.ranking_length if index else None
        return replace(_join(parts), ranking_length=ranking_length or parts[0].ranking_length)
    if not parts:
        return None
    if operator.role == "move":
        return _join(parts)
    if operator.role == "sum":
        is_of_flags = parts[0].are_labels and parts[0].largest == 1
        return Whole(are_labels=False, is_count=True) if is_of_flags else None
    return _trace_arithmetic(operator.role, parts, constant(others[0]) if others else None)


def trace_whole_numbers(
    operators: Sequence[Operator],
    constant: ConstantLookup,
    integer_inputs: Iterable[str],
    outputs: Collection[str],
) -> dict[str, Whole]:
    """Return the tensors and constants that carry whole numbers to an output.

    The operators must be in the order of their computation.
    """
    known = dict.fromkeys(integer_inputs, Whole(are_labels=False))
    for operator in operators:
        if whole := _trace_operator(operator, known, constant):
            known |= dict.fromkeys(operator.outputs, whole)
    carriers = {name: known[name] for name in outputs if name in known}
    for operator in reversed(operators):
        if operator.role == "choose" or carriers.keys().isdisjoint(operator.outputs):
            continue
        is_counted = any(carriers[name].is_count for name in operator.outputs if name in carriers)
        for name in operator.inputs:
            if name in known and is_counted:
                carriers[name] = replace(known[name], is_count=True)
            elif name in known:
                carriers.setdefault(name, known[name])
            elif (values := constant(name)) is not None and _has_whole(values):
                carriers[name] = Whole(are_labels=False)
    return carriers


def align_range_to_integers(
    measured: Range, whole: Whole, steps: int, *, symmetric: bool = False
) -> Range:
    """Widen a range of so many steps until its scale is a power of two, and zero is on a step.

    It also takes in the labels that calibration never saw. Where no scale of 1 or less is enough,
    the range stays as it is, and validation will find that the numbers are not whole.
    """
    low, high = min(measured[0], 0.0), max(measured[1], whole.largest, 1.0)
    if symmetric:
        low, high = -max(-low, high), max(-low, high)
    spare = 0 if symmetric or not low else 1  # rounding the zero point costs up to a step
    scale = 2.0 ** math.ceil(math.log2((high - low) / (steps - spare)))
    if scale > 1:
        return measured
    if whole.is_count:  # the NPU's sum is a step too high where its two scales differ
        scale = 1.0
    low = -scale * steps / 2 if symmetric else scale * math.floor(low / scale)
    return low, low + scale * steps
