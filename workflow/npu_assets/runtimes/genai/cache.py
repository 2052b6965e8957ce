"""GenAI owns the KV cache, and the wrappers update it in place.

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
from npu_assets.llm.decoder_network import DecoderNetwork
from npu_assets.qnn.network import Stage
from npu_assets.qnn.ports import StateId
from npu_assets.qnn.tensor_names import CACHE_KINDS, StateKind
from npu_assets.runtimes.genai.running_state import read_running_state, write_running_state

PAST = {"key": "cache_%d_a", "value": "cache_%d_b"}
PRESENT = {"key": "updated_%d_a", "value": "updated_%d_b"}

_NEW, _UNSEEN_FROM, _UNSEEN_TO = "first_new_{}", "first_unseen_{}", "past_unseen_{}"

AddGraph = Callable[[Builder, Mapping[str, str]], None]
"""Adds a graph's nodes. It is told which buffer holds the bytes of each of its cache inputs."""


class Buffer(NamedTuple):
    """This is one of GenAI's cache buffers, as [1, rows, 1, length] bytes."""

    pair: int
    side: int
    rows: int
    length: int

    @property
    def past(self) -> str:
        """The name of the input that reads it."""
        return PAST[CACHE_KINDS[self.side]] % self.pair

    @property
    def present(self) -> str:
        """The name of the output that updates it."""
        return PRESENT[CACHE_KINDS[self.side]] % self.pair

    def take(self, builder: Builder) -> str:
        """Declare the buffer as an input, and return its name."""
        return builder.input(self.past, "uint8", (1, self.rows, 1, self.length))

    def update(self, builder: Builder, new: str, at: str) -> str:
        """Write `new` into every row, from the byte `at` on."""
        shape = (1, self.rows, 1, self.length)
        result = builder.output(self.present, "uint8", shape)
        return builder.op("TensorScatter", self.past, new, at, axis=3, out=result)


def _count_slot_bytes(network: DecoderNetwork, kind: StateKind) -> int:
    """Return the bytes that one slot takes in each row of a buffer.

    A graph takes keys as [heads, 1, head size, slots], and values as [heads, 1, slots, size].
    """
    return 1 if kind == "key" else network.head_size


def _count_pairs_of_a_kind(network: DecoderNetwork) -> int:
    return -(-len(network.cache_layers) // 2)


def locate_buffer(network: DecoderNetwork, kind: StateKind, layer: int, *, prompt: bool) -> Buffer:
    """Return the buffer with a layer's keys or values, for the prompt or the token graphs."""
    group = CACHE_KINDS.index(kind) + (len(CACHE_KINDS) if prompt else 0)
    width = _count_slot_bytes(network, kind)
    slots = network.context - (network.window if prompt else 1)
    rows = network.kv_heads * network.head_size // width
    pair, side = divmod(network.cache_layers.index(layer), 2)
    return Buffer(group * _count_pairs_of_a_kind(network) + pair, side, rows, slots * width)


def locate_position_buffers(network: DecoderNetwork, length: int) -> tuple[Buffer, Buffer]:
    """Return two more buffers of `length` bytes, for the position processor's state."""
    pair = 4 * _count_pairs_of_a_kind(network)
    return Buffer(pair, 0, 1, length), Buffer(pair, 1, 1, length)


def count_cache_bytes(network: DecoderNetwork) -> int:
    """Return the size of all buffers that hold keys, values and running state."""
    slots = 2 * network.context - network.window - 1
    cache = 4 * _count_pairs_of_a_kind(network) * network.kv_heads * network.head_size * slots
    return cache + 2 * sum(port.nbytes for port in network.running_state)  # past and present


def add_slots(builder: Builder, network: DecoderNetwork, new: str, unseen: tuple[str, str]) -> None:
    """Output, in bytes, the slot where `new` entries go and the slots that a prompt must copy."""
    for kind in CACHE_KINDS:
        for name, slot in zip((_NEW, _UNSEEN_FROM, _UNSEEN_TO), (new, *unseen), strict=True):
            result = builder.output(name.format(kind), "int64", (1,))
            builder.op("Mul", slot, _count_slot_bytes(network, kind), out=result)


def _list_slots_taken(network: DecoderNetwork, stage: Stage) -> Iterator[str]:
    names = (_NEW, _UNSEEN_FROM, _UNSEEN_TO) if stage in network.prompt else (_NEW,)
    return (name.format(kind) for name in names for kind in CACHE_KINDS if stage.cache_layers)


def _read_cache(builder: Builder, network: DecoderNetwork, state: StateId, *, prompt: bool) -> str:
    """Return the buffer for a graph's input. A prompt graph's first catches up with the tokens'."""
    whole = locate_buffer(network, *state, prompt=False).take(builder)
    if not prompt:
        return whole
    first, last = _UNSEEN_FROM.format(state.kind), _UNSEEN_TO.format(state.kind)
    own = locate_buffer(network, *state, prompt=True)
    own.take(builder)
    unseen = builder.op("Slice", whole, first, last, [3])
    return own.update(builder, unseen, first)


def wrap_with_cache(network: DecoderNetwork, stage: Stage, add_graph: AddGraph) -> Builder:
    """Return a model that hands the cache to the nodes of `add_graph`, and stores what they add."""
    builder, fed = Builder(stage.name), {}
    for name in _list_slots_taken(network, stage):
        builder.input(name, "int64", (1,))
    is_prompt = stage in network.prompt
    for port in stage.inputs:
        if port.state and port.state.is_cache:
            fed[port.name] = _read_cache(builder, network, port.state, prompt=is_prompt)
        elif port.state:
            read_running_state(builder, port, port.state)
        else:
            builder.input(port.name, port.dtype, port.shape)
    add_graph(builder, fed)
    # The context's last token is stored over a slot in use, so nothing is until the graph is done.
    result = next((port.name for port in stage.outputs if not port.state), None)
    at = {kind: _NEW.format(kind) for kind in CACHE_KINDS if stage.cache_layers}
    if result and at:
        done = builder.op("Mul", builder.op("Size", result), 0)
        at = {kind: builder.op("Add", slot, done) for kind, slot in at.items()}
    for port in stage.outputs:
        if not port.state:
            builder.output(port.name, port.dtype, port.shape)
            continue
        if not port.state.is_cache:
            write_running_state(builder, port, port.state)
            continue
        buffer = locate_buffer(network, *port.state, prompt=False)
        new = builder.declare(port.name, port.dtype, port.shape)
        rows = builder.op("Reshape", new, [1, buffer.rows, 1, -1])
        buffer.update(builder, rows, at[port.state.kind])
    return builder


def list_stage_ports(network: DecoderNetwork, stage: Stage) -> tuple[list[str], list[str]]:
    """Return the inputs and outputs of the model that `wrap_with_cache` makes for `stage`."""
    graph = wrap_with_cache(network, stage, lambda builder, fed: None).graph
    return [value.name for value in graph.input], [value.name for value in graph.output]
