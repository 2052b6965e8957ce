"""The pipeline that a set of graphs in AI Hub's tensor layout makes, found from their tensors."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from npu_assets.base.errors import BuildError
from npu_assets.models.rope import SLIDING
from npu_assets.qnn.graph_names import GraphName, Phase, Place
from npu_assets.qnn.metadata import Graph, Metadata, Tensor

TOKENS, LOGITS = "input_ids", "logits"
MASK, COS, SIN = "attention_mask", "position_ids_cos", "position_ids_sin"
MASKS = (MASK, SLIDING + MASK)
POSITIONAL = tuple(prefix + name for prefix in ("", SLIDING) for name in (MASK, COS, SIN))
CACHE = re.compile(r"past_(?P<kind>key|value)_(?P<layer>\d+)_(?P<end>in|out)")

_WHOLE_SET = "Give all the binaries of one export, and no others."


class Stage(BaseModel):
    """One graph in the pipeline."""

    model_config = ConfigDict(frozen=True)

    name: str
    binary: str
    graph: Graph

    @property
    def wrapper(self) -> str:
        return f"{self.name}_qnn_ctx.onnx"

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.graph.inputs, *self.graph.outputs)

    @property
    def layers(self) -> list[int]:
        found = (CACHE.fullmatch(tensor.name) for tensor in self.graph.inputs)
        return sorted({int(match["layer"]) for match in found if match})


class Layout(BaseModel):
    model_config = ConfigDict(frozen=True)

    context: int
    window: int
    build_id: str
    prompt: tuple[Stage, ...]
    token: tuple[Stage, ...]
    unused: tuple[Stage, ...] = ()
    """The other graphs in the same binaries, such as those for other contexts."""

    @property
    def stages(self) -> tuple[Stage, ...]:
        return (*self.prompt, *self.token)

    def tensor(self, name: str) -> Tensor:
        """The token graphs' tensor called `name`."""
        for stage in self.token:
            for tensor in stage.tensors:
                if tensor.name == name:
                    return tensor
        raise BuildError(f"No graph has the tensor {name}. {_WHOLE_SET}")

    @property
    def positional(self) -> list[str]:
        """The masks and RoPE rows that some graph takes."""
        taken = {tensor.name for stage in self.token for tensor in stage.graph.inputs}
        return [name for name in POSITIONAL if name in taken]

    @property
    def layers(self) -> int:
        return sum(len(stage.layers) for stage in self.token)

    @property
    def kv_heads(self) -> int:
        return self.tensor("past_value_0_in").shape[0]

    @property
    def head_size(self) -> int:
        return self.tensor("past_value_0_in").shape[-1]

    @property
    def vocab_size(self) -> int:
        return self.tensor(LOGITS).shape[-1]

    @property
    def hidden_size(self) -> int | None:
        """`None` where the model is one part, so that no hidden state shows."""
        links = hidden_states(self.token[0].graph.outputs)
        return links[0].shape[-1] if links else None


def read_layout(path: Path) -> Layout:
    return Layout.model_validate_json(path.read_bytes())


def hidden_states(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors that pass from one part to the next, whatever their names."""
    known = (TOKENS, LOGITS, *POSITIONAL)
    return [t for t in tensors if t.name not in known and not CACHE.fullmatch(t.name)]


def _feed(stage: Stage) -> Tensor:
    """The input through which a graph gets its tokens, or their hidden states."""
    inputs = stage.graph.inputs
    feeds = [tensor for tensor in inputs if tensor.name == TOKENS] + hidden_states(inputs)
    if len(feeds) != 1 or len(feeds[0].shape) < 2:
        raise BuildError(
            f"The graph {stage.graph.name} in {stage.binary} is no part of a language model in AI"
            f" Hub's tensor layout: it takes {', '.join(t.name for t in inputs[:6]) or 'nothing'}."
            f" {_WHOLE_SET}"
        )
    return feeds[0]


def _context_of(stage: Stage) -> int | None:
    """`None` for the embedding and the head, which fit any context."""
    return next((t.shape[-1] for t in stage.graph.inputs if t.name in MASKS and t.shape), None)


def _stages(binaries: Mapping[str, Metadata]) -> list[Stage]:
    pairs = ((name, graph) for name in sorted(binaries) for graph in binaries[name].graphs)
    return [Stage(name=graph.name, binary=name, graph=graph) for name, graph in pairs]


def contexts_of(binaries: Mapping[str, Metadata]) -> list[int]:
    return sorted({context for stage in _stages(binaries) if (context := _context_of(stage))})


def _is_named_for(stage: Stage, context: int) -> bool:
    name = GraphName.parse(stage.graph.name)
    return name is not None and name.context == context


def _choose_context(contexts: Sequence[int], wanted: int | None) -> int:
    if not contexts:
        raise BuildError(f"No graph takes an {MASK}, so a part is missing. {_WHOLE_SET}")
    if wanted and wanted not in contexts:
        raise BuildError(
            f"The binaries have no context length {wanted}. Set context_length to one of"
            f" {', '.join(map(str, contexts))}."
        )
    return wanted or contexts[-1]


def _follow(graphs: Sequence[Stage], context: int, window: int) -> Iterator[Stage]:
    """The graphs of one window, from the one that takes tokens to the one that gives logits."""
    left = [stage for stage in graphs if _feed(stage).shape[1] == window]
    wanted, after = TOKENS, ""
    while True:
        takers = [stage for stage in left if _feed(stage).name == wanted]
        if not takers:
            raise BuildError(
                f"A part is missing: no graph for a window of {window} takes {wanted}{after}."
                f" {_WHOLE_SET}"
            )
        # The embedding and the head are repeated for each context, and only names differ.
        own = [stage for stage in takers if _is_named_for(stage, context)] or takers
        if len(holders := {stage.binary for stage in own}) > 1:
            names = " and ".join(sorted(holders))
            raise BuildError(f"{names} hold the same part of the model. {_WHOLE_SET}")
        yield (stage := own[0])
        if any(tensor.name == LOGITS for tensor in stage.graph.outputs):
            return
        links = hidden_states(stage.graph.outputs)
        if len(links) != 1:
            raise BuildError(
                f"The graph {stage.graph.name} in {stage.binary} gives neither {LOGITS} nor one"
                f" hidden state. {_WHOLE_SET}"
            )
        left = [other for other in left if other not in takers]
        wanted, after = links[0].name, f", which {stage.binary} gives"


def _phase(graphs: Sequence[Stage], phase: Phase, context: int, window: int) -> tuple[Stage, ...]:
    chain = list(_follow(graphs, context, window))
    return tuple(
        stage.model_copy(update={"name": str(Place(phase, number, len(chain)))})
        for number, stage in enumerate(chain, 1)
    )


def arrange(binaries: Mapping[str, Metadata], context_length: int | None = None) -> Layout:
    """Order the graphs of `binaries`, given by file name. `llm.fit` checks the result."""
    builds = {metadata.build_id: name for name, metadata in sorted(binaries.items())}
    if len(builds) > 1:
        listed = ", ".join(f"{name} by {build}" for build, name in builds.items())
        raise BuildError(f"Different SDK builds made the binaries: {listed}. {_WHOLE_SET}")
    every, context = _stages(binaries), _choose_context(contexts_of(binaries), context_length)
    graphs = [stage for stage in every if _context_of(stage) in (None, context)]
    window = max(_feed(stage).shape[1] for stage in graphs if _context_of(stage))
    if not 1 < window < context:
        raise BuildError(f"The binaries have no prompt graph for context {context}. {_WHOLE_SET}")
    prompt, token = _phase(graphs, "prompt", context, window), _phase(graphs, "token", context, 1)
    used = {(stage.binary, stage.graph.name) for stage in (*prompt, *token)}
    shipped = {binary for binary, _ in used}
    left = (s for s in every if s.binary in shipped and (s.binary, s.graph.name) not in used)
    return Layout(
        context=context,
        window=window,
        build_id=next(iter(builds)),
        prompt=prompt,
        token=token,
        unused=tuple(s.model_copy(update={"name": f"unused_{n}"}) for n, s in enumerate(left, 1)),
    )
