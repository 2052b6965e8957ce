"""The key-value cache, which GenAI owns and the wrappers update in place.

Attention does not care for the order of slots, so nothing ever slides: token i is in slot i. Token
graphs take a cache of context - 1 slots and prompt graphs one of context - window, and a graph can
be handed only a whole tensor. So each kind has buffers of its own. All new keys and values go into
the token graphs' buffers, and a prompt window first copies over the slots that it has not yet seen.

GenAI allocates buffers in pairs of one shape, [1, rows, 1, bytes]. A length of 1 is the only one
that fits them all, so slots run along the last axis, and a pair holds the keys, or the values, of
two layers.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from npu_assets.base.onnx_graph import Builder
from npu_assets.llm.layout import CACHE, Layout, Stage

PAST = {"key": "cache_%d_a", "value": "cache_%d_b"}
PRESENT = {"key": "updated_%d_a", "value": "updated_%d_b"}

_KINDS = ("key", "value")
_NEW, _UNSEEN_FROM, _UNSEEN_TO = "first_new_{}", "first_unseen_{}", "past_unseen_{}"

AddGraph = Callable[[Builder, Mapping[str, str]], None]
"""Adds a graph's nodes. It is told which buffer holds the bytes of each of its cache inputs."""


class Buffer(NamedTuple):
    pair: int
    side: int
    rows: int
    length: int

    @property
    def past(self) -> str:
        return PAST[_KINDS[self.side]] % self.pair

    @property
    def present(self) -> str:
        return PRESENT[_KINDS[self.side]] % self.pair

    def take(self, builder: Builder) -> str:
        return builder.input(self.past, "uint8", (1, self.rows, 1, self.length))

    def update(self, builder: Builder, new: str, at: str) -> str:
        """Write `new` into every row, from the byte `at` on."""
        shape = (1, self.rows, 1, self.length)
        result = builder.output(self.present, "uint8", shape)
        return builder.op("TensorScatter", self.past, new, at, axis=3, out=result)


def _slot_bytes(layout: Layout, kind: str) -> int:
    """A graph takes keys as [heads, 1, head size, slots], and values as [heads, 1, slots, size]."""
    return 1 if kind == "key" else layout.head_size


def _pairs_of_a_kind(layout: Layout) -> int:
    return -(-layout.layers // 2)


def buffer_of(layout: Layout, kind: str, layer: int, *, prompt: bool) -> Buffer:
    group, width = 2 * prompt + _KINDS.index(kind), _slot_bytes(layout, kind)
    slots = layout.context - (layout.window if prompt else 1)
    rows = layout.kv_heads * layout.head_size // width
    return Buffer(group * _pairs_of_a_kind(layout) + layer // 2, layer % 2, rows, slots * width)


def own_pair(layout: Layout, length: int) -> tuple[Buffer, Buffer]:
    """Two more buffers of `length` bytes, for the position processor's state."""
    pair = 4 * _pairs_of_a_kind(layout)
    return Buffer(pair, 0, 1, length), Buffer(pair, 1, 1, length)


def cache_bytes(layout: Layout) -> int:
    slots = 2 * layout.context - layout.window - 1
    return 4 * _pairs_of_a_kind(layout) * layout.kv_heads * layout.head_size * slots


def add_slots(builder: Builder, layout: Layout, new: str, unseen: tuple[str, str]) -> None:
    """Output, in bytes, the slot where `new` entries go and the slots that a prompt must copy."""
    for kind in _KINDS:
        for name, slot in zip((_NEW, _UNSEEN_FROM, _UNSEEN_TO), (new, *unseen), strict=True):
            result = builder.output(name.format(kind), "int64", (1,))
            builder.op("Mul", slot, _slot_bytes(layout, kind), out=result)


def _slots_taken(layout: Layout, stage: Stage) -> Iterator[str]:
    names = (_NEW, _UNSEEN_FROM, _UNSEEN_TO) if stage in layout.prompt else (_NEW,)
    return (name.format(kind) for name in names for kind in _KINDS if stage.layers)


def with_cache(layout: Layout, stage: Stage, add_graph: AddGraph) -> Builder:
    """A model that hands the cache to the nodes of `add_graph`, then stores what they add."""
    builder, fed = Builder(stage.name), {}
    for name in _slots_taken(layout, stage):
        builder.input(name, "int64", (1,))
    for tensor in stage.graph.inputs:
        if not (cache := CACHE.fullmatch(tensor.name)):
            builder.input(tensor.name, tensor.dtype, tensor.shape)
            continue
        kind, layer = cache["kind"], int(cache["layer"])
        fed[tensor.name] = whole = buffer_of(layout, kind, layer, prompt=False).take(builder)
        if stage in layout.prompt:
            first, last = _UNSEEN_FROM.format(kind), _UNSEEN_TO.format(kind)
            (own := buffer_of(layout, kind, layer, prompt=True)).take(builder)
            unseen = builder.op("Slice", whole, first, last, [3])
            fed[tensor.name] = own.update(builder, unseen, first)
    add_graph(builder, fed)
    # The context's last token is stored over a slot in use, so nothing is until the graph is done.
    result = next((t.name for t in stage.graph.outputs if not CACHE.fullmatch(t.name)), None)
    at = {kind: _NEW.format(kind) for kind in _KINDS if stage.layers}
    if result and at:
        done = builder.op("Mul", builder.op("Size", result), 0)
        at = {kind: builder.op("Add", slot, done) for kind, slot in at.items()}
    for tensor in stage.graph.outputs:
        if not (cache := CACHE.fullmatch(tensor.name)):
            builder.output(tensor.name, tensor.dtype, tensor.shape)
            continue
        buffer = buffer_of(layout, cache["kind"], int(cache["layer"]), prompt=False)
        new = builder.declare(tensor.name, tensor.dtype, tensor.shape)
        rows = builder.op("Reshape", new, [1, buffer.rows, 1, -1])
        buffer.update(builder, rows, at[cache["kind"]])
    return builder


def stage_interface(layout: Layout, stage: Stage) -> tuple[list[str], list[str]]:
    """The inputs and outputs of the model that `with_cache` makes for `stage`."""
    graph = with_cache(layout, stage, lambda builder, fed: None).graph
    return [value.name for value in graph.input], [value.name for value in graph.output]
