"""The key-value cache, which GenAI owns and the wrappers update in place.

GenAI allocates one buffer [1, heads, capacity, head size] for the keys and one for the values of
each layer. A key buffer's bytes are really [heads, 1, head size, capacity], as the graphs want
them. Attention does not care for the order of slots, so nothing ever slides: token i is in slot i.
"""

from collections.abc import Callable

import numpy as np

from npu_assets.base.onnx_graph import Builder, Shape, element_type
from npu_assets.llm.layout import CACHE, Layout, Stage

PAST = {"key": "cache_key_%d", "value": "cache_value_%d"}
PRESENT = {"key": "updated_key_%d", "value": "updated_value_%d"}

# Where the new keys and values go. The position processor works these out once for all layers.
_VALUE_SLOTS, _KEY_SLOTS = "value_slots", "key_slots"
_KEY_ROWS, _KEY_SOURCES = "key_rows", "key_sources"


def buffer_shape(layout: Layout) -> tuple[int, ...]:
    return (1, layout.kv_heads, layout.capacity, layout.head_size)


def _rows_of_a_window(layout: Layout) -> int:
    """The most rows of a buffer that one channel's keys for a prompt window can touch."""
    return -(-(layout.window - 1) // layout.head_size) + 1


def _index_tensors(layout: Layout, prompt: bool) -> dict[str, tuple[str, Shape]]:
    """The type and shape of the indices that the wrapper of a prompt or token graph takes."""
    heads, size = layout.kv_heads, layout.head_size
    values = {_VALUE_SLOTS: ("int64", (heads, 1, layout.window if prompt else 1, 3))}
    if not prompt:
        return {_KEY_SLOTS: ("int64", (heads, 1, size, 1, 4)), **values}
    rows = heads * size * _rows_of_a_window(layout)
    return {_KEY_ROWS: ("int64", (rows, 3)), _KEY_SOURCES: ("int32", (1, rows * size)), **values}


def byte_places(builder: Builder, offsets: str, layout: Layout) -> str:
    """Turn byte offsets [..., 1] within a buffer into ScatterND's indices [..., 4]."""
    shape = buffer_shape(layout)
    strides = [int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    return builder.op("Mod", builder.op("Div", offsets, strides), list(shape))


def _add_key_rows(builder: Builder, layout: Layout, start: str, window: str) -> None:
    """Output the rows that a prompt window's keys touch, and the source of each of their bytes.

    Scattering a window's keys byte by byte is slow, so its wrappers rewrite whole rows. A source
    counts through those rows as they were, then through the new keys. Rows that are listed twice
    get the same bytes twice. For a single token both outputs are empty.
    """
    op, size, capacity = builder.op, layout.head_size, layout.capacity
    channels, each = layout.kv_heads * size, _rows_of_a_window(layout)

    def narrow(value: str) -> str:
        return op("Cast", value, to=element_type("int32"))

    used = op("Range", 0, op("Where", op("Equal", window, 1), 0, channels), 1)
    first = op("Div", op("Add", op("Mul", op("Unsqueeze", used, [1]), capacity), start), size)
    rows = op("Min", op("Add", first, np.arange(each)), layout.kv_heads * capacity - 1)
    rows = op("Unsqueeze", op("Reshape", rows, [-1]), [1])
    places = op("Div", rows, [layout.kv_heads * capacity, capacity, 1])
    op("Mod", places, [1, layout.kv_heads, capacity], out=_KEY_ROWS)

    offsets = op("Add", narrow(op("Mul", rows, size)), np.arange(size, dtype=np.int32))
    offsets = op("Reshape", offsets, [1, -1])
    channel = op("Div", offsets, np.int32(capacity))
    step = op("Sub", offsets, op("Add", op("Mul", channel, np.int32(capacity)), narrow(start)))
    is_new = op("Equal", step, op("Clip", step, np.int32(0), np.int32(layout.window - 1)))
    count = narrow(op("Size", offsets))
    new = op("Add", op("Add", op("Mul", channel, np.int32(layout.window)), count), step)
    op("Where", is_new, new, op("Range", np.int32(0), count, np.int32(1)), out=_KEY_SOURCES)
    builder.output(_KEY_ROWS, "int64", ("key_rows", 3))
    builder.output(_KEY_SOURCES, "int32", (1, "key_bytes"))


def add_slots(builder: Builder, layout: Layout, start: str, positions: str) -> None:
    """Output where the keys and values of the tokens at `positions`, from `start` on, go."""
    op, heads, size = builder.op, layout.kv_heads, layout.head_size
    channels = np.arange(heads * size).reshape(heads, 1, size, 1, 1) * layout.capacity
    slots = builder.output(_KEY_SLOTS, *_index_tensors(layout, prompt=False)[_KEY_SLOTS])
    op("Identity", byte_places(builder, op("Add", channels, start), layout), out=slots)
    _add_key_rows(builder, layout, start, op("Size", positions))
    head = np.arange(heads).reshape(heads, 1, 1, 1) * np.array([0, 1, 0])
    slots = builder.output(_VALUE_SLOTS, "int64", (heads, 1, "window", 3))
    op("Add", head, op("Mul", op("Unsqueeze", positions, [1]), [0, 0, 1]), out=slots)


def _merged_key_rows(builder: Builder, layout: Layout, buffer: str, new: str) -> str:
    op = builder.op
    sources = (op("Reshape", x, [1, -1]) for x in (op("GatherND", buffer, _KEY_ROWS), new))
    merged = op("GatherElements", op("Concat", *sources, axis=1), _KEY_SOURCES, axis=1)
    return op("Reshape", merged, [-1, layout.head_size])


def stage_interface(layout: Layout, stage: Stage) -> tuple[list[str], list[str]]:
    """The inputs and outputs of the model that `with_cache` makes for `stage`."""

    def renamed(name: str, names: dict[str, str]) -> str:
        cache = CACHE.fullmatch(name)
        return names[cache["kind"]] % int(cache["layer"]) if cache else name

    inputs = [renamed(tensor.name, PAST) for tensor in stage.graph.inputs]
    outputs = [renamed(tensor.name, PRESENT) for tensor in stage.graph.outputs]
    indices = _index_tensors(layout, stage in layout.prompt) if stage.layers else {}
    return [*inputs, *indices], outputs


def with_cache(layout: Layout, stage: Stage, add_graph: Callable[[Builder], None]) -> Builder:
    """A model that hands the cache to the nodes of `add_graph`, then stores what they add."""
    builder, (inputs, outputs) = Builder(stage.name), stage_interface(layout, stage)
    for tensor, name in zip(stage.graph.inputs, inputs, strict=False):
        if not (cache := CACHE.fullmatch(tensor.name)):
            builder.input(name, tensor.dtype, tensor.shape)
            continue
        buffer = builder.input(name, tensor.dtype, buffer_shape(layout))
        axis = 3 if cache["kind"] == "key" else 2
        whole = [*tensor.shape[:axis], layout.capacity, *tensor.shape[axis + 1 :]]
        past = builder.declare(tensor.name, tensor.dtype, tensor.shape)
        if tensor.shape[axis] == layout.capacity:
            builder.op("Reshape", buffer, whole, out=past)
        else:
            view = builder.op("Reshape", buffer, whole)
            builder.op("Slice", view, [0], [tensor.shape[axis]], [axis], out=past)
    prompt = stage in layout.prompt
    for name, (dtype, shape) in _index_tensors(layout, prompt).items() if stage.layers else ():
        builder.input(name, dtype, shape)
    add_graph(builder)
    for tensor, name in zip(stage.graph.outputs, outputs, strict=True):
        if not (cache := CACHE.fullmatch(tensor.name)):
            builder.output(name, tensor.dtype, tensor.shape)
            continue
        new = builder.declare(tensor.name, tensor.dtype, tensor.shape)
        buffer = PAST[cache["kind"]] % int(cache["layer"])
        places = _VALUE_SLOTS if cache["kind"] == "value" else _KEY_SLOTS
        if places == _KEY_SLOTS and prompt:
            places, new = _KEY_ROWS, _merged_key_rows(builder, layout, buffer, new)
        builder.op("ScatterND", buffer, places, new, out=name)
        builder.output(name, tensor.dtype, buffer_shape(layout))
    return builder
