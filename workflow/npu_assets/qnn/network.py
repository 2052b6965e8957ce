"""Graphs that run in order. Every source of binaries ends here, and every runtime starts here."""

from functools import cached_property

from pydantic import BaseModel, ConfigDict

from npu_assets.bundle.manifest import GraphRecord, NetworkRecord, StateRecord
from npu_assets.qnn.metadata import Graph
from npu_assets.qnn.ports import Port, Role, State, assign_role
from npu_assets.qnn.tensor_names import CACHE_KINDS


class Stage(BaseModel):
    """A stage is one graph of a network, with the file that holds it."""

    model_config = ConfigDict(frozen=True)

    name: str
    binary: str
    graph: Graph

    @property
    def wrapper(self) -> str:
        """The file name of the ONNX model that runs the graph."""
        return f"{self.name}_qnn_ctx.onnx"

    @cached_property
    def inputs(self) -> tuple[Port, ...]:
        """The graph's inputs, in its own order."""
        return tuple(map(assign_role, self.graph.inputs))

    @cached_property
    def outputs(self) -> tuple[Port, ...]:
        """The graph's outputs, in its own order."""
        return tuple(map(assign_role, self.graph.outputs))

    @property
    def ports(self) -> tuple[Port, ...]:
        """The inputs and then the outputs."""
        return (*self.inputs, *self.outputs)

    @cached_property
    def states(self) -> tuple[State, ...]:
        """The state that the graph reads, each with the output that updates it."""
        writes = {port.state: port for port in self.outputs if port.state}
        return tuple(
            State(*port.state, read=port, write=writes.get(port.state))
            for port in self.inputs
            if port.state
        )

    @property
    def layers(self) -> list[int]:
        """The layers whose state the graph reads."""
        return sorted({state.layer for state in self.states})

    @property
    def cache_layers(self) -> list[int]:
        """The layers whose KV cache the graph reads."""
        return sorted({state.layer for state in self.states if state.kind in CACHE_KINDS})

    def find_inputs(self, *roles: Role) -> list[Port]:
        """Return the inputs that have one of these roles."""
        return [port for port in self.inputs if port.role in roles]

    def find_outputs(self, *roles: Role) -> list[Port]:
        """Return the outputs that have one of these roles."""
        return [port for port in self.outputs if port.role in roles]


class Network(BaseModel):
    """A network has a chain of graphs for each phase, such as a decoder's prompt and token."""

    model_config = ConfigDict(frozen=True)

    name: str
    build_id: str
    phases: dict[str, tuple[Stage, ...]]
    unused: tuple[Stage, ...] = ()
    """The same binaries also hold these graphs, such as those for other contexts."""

    @property
    def stages(self) -> tuple[Stage, ...]:
        """The stages of all phases, one phase after another."""
        return tuple(stage for chain in self.phases.values() for stage in chain)

    def to_record(self) -> NetworkRecord:
        """Return what a manifest says of the network."""
        carried = {(state.layer, state.kind) for stage in self.stages for state in stage.states}
        return NetworkRecord(
            name=self.name,
            phases={
                phase: [GraphRecord(binary=stage.binary, graph=stage.graph.name) for stage in chain]
                for phase, chain in self.phases.items()
            },
            state=[StateRecord(kind=kind, layer=layer) for layer, kind in sorted(carried)],
        )
