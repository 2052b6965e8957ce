"""Ordering the graphs of a set of binaries into a decoder, by their ports."""

from collections.abc import Iterator, Mapping, Sequence

from npu_assets.base.errors import BuildError
from npu_assets.llm.decoder_network import GIVE_ALL_BINARIES, DecoderNetwork
from npu_assets.qnn.graph_names import GraphName, Phase, Place
from npu_assets.qnn.metadata import Metadata
from npu_assets.qnn.network import Stage
from npu_assets.qnn.ports import Port, name_port
from npu_assets.qnn.tensor_names import TOWER_CHAIN


def _get_main_input(stage: Stage) -> Port:
    """Return the input through which a graph gets its tokens, or their hidden states."""
    found = stage.find_inputs("token_ids", "embeddings", "hidden")
    if len(found) != 1 or len(found[0].shape) < 2:
        taken = ", ".join(port.name for port in stage.inputs[:6]) or "nothing"
        raise BuildError(
            f"The graph {stage.graph.name} in {stage.binary} is no part of a language model in AI"
            f" Hub's tensor layout: it takes {taken}. {GIVE_ALL_BINARIES}"
        )
    return found[0]


def _get_window(stage: Stage) -> int:
    return _get_main_input(stage).shape[1]


def _find_context(stage: Stage) -> int | None:
    """Return a graph's context length. The embedding and the head have none, and fit any."""
    return next((mask.shape[-1] for mask in stage.find_inputs("mask") if mask.shape), None)


def _list_stages(binaries: Mapping[str, Metadata]) -> list[Stage]:
    return [
        Stage(name=graph.name, binary=binary, graph=graph)
        for binary in sorted(binaries)
        for graph in binaries[binary].graphs
    ]


def leave_out_tower(binaries: Mapping[str, Metadata]) -> dict[str, Metadata]:
    """Return the decoder's own among the binaries of a bundle."""
    return {name: each for name, each in binaries.items() if not name.startswith(f"{TOWER_CHAIN}_")}


def list_contexts(binaries: Mapping[str, Metadata]) -> list[int]:
    """Return the context lengths that the binaries have graphs for, shortest first."""
    return sorted(set(filter(None, map(_find_context, _list_stages(binaries)))))


def _is_named_for(stage: Stage, context: int) -> bool:
    name = GraphName.parse(stage.graph.name)
    return name is not None and name.context == context


def _choose_context(contexts: Sequence[int], wanted: int | None) -> int:
    if not contexts:
        raise BuildError(
            f"No graph takes an {name_port('mask')}, so a part is missing. {GIVE_ALL_BINARIES}"
        )
    if wanted and wanted not in contexts:
        raise BuildError(
            f"The binaries have no context length {wanted}. Set context_length to one of"
            f" {', '.join(map(str, contexts))}."
        )
    return wanted or contexts[-1]


def _follow_chain(stages: Sequence[Stage], context: int, window: int) -> Iterator[Stage]:
    """Yield one window's graphs, from the one that takes tokens to the one that gives logits."""
    remaining = [stage for stage in stages if _get_window(stage) == window]
    takes_embeddings = any(stage.find_inputs("embeddings") for stage in stages)
    wanted, origin = name_port("embeddings" if takes_embeddings else "token_ids"), ""
    while True:
        takers = [stage for stage in remaining if _get_main_input(stage).name == wanted]
        if not takers:
            raise BuildError(
                f"A part is missing: no graph for a window of {window} takes {wanted}{origin}."
                f" {GIVE_ALL_BINARIES}"
            )
        # The embedding and the head are repeated for each context, and only names differ.
        candidates = [stage for stage in takers if _is_named_for(stage, context)] or takers
        holders = sorted({stage.binary for stage in candidates})
        if len(holders) > 1:
            names = " and ".join(holders)
            raise BuildError(f"{names} hold the same part of the model. {GIVE_ALL_BINARIES}")
        stage = candidates[0]
        yield stage
        if stage.find_outputs("logits"):
            return
        hidden = stage.find_outputs("hidden")
        if len(hidden) != 1:
            raise BuildError(
                f"The graph {stage.graph.name} in {stage.binary} gives neither logits nor one"
                f" hidden state. {GIVE_ALL_BINARIES}"
            )
        remaining = [other for other in remaining if other not in takers]
        wanted, origin = hidden[0].name, f", which {stage.binary} gives"


def _rename(stage: Stage, name: object) -> Stage:
    return stage.model_copy(update={"name": str(name)})


def _arrange_phase(
    stages: Sequence[Stage], phase: Phase, context: int, window: int
) -> tuple[Stage, ...]:
    chain = list(_follow_chain(stages, context, window))
    return tuple(_rename(stage, Place(phase, n, len(chain))) for n, stage in enumerate(chain, 1))


def _find_unused(every: Sequence[Stage], chained: Sequence[Stage]) -> tuple[Stage, ...]:
    used = {(stage.binary, stage.graph.name) for stage in chained}
    shipped = {stage.binary for stage in chained}
    unused = (s for s in every if s.binary in shipped and (s.binary, s.graph.name) not in used)
    return tuple(_rename(stage, f"unused_{number}") for number, stage in enumerate(unused, 1))


def arrange(binaries: Mapping[str, Metadata], context_length: int | None = None) -> DecoderNetwork:
    """Order the graphs of `binaries`, given by file name. `llm.consistency` checks the result."""
    builds = {metadata.build_id: name for name, metadata in sorted(binaries.items())}
    if len(builds) > 1:
        listed = ", ".join(f"{name} by {build}" for build, name in builds.items())
        raise BuildError(f"Different SDK builds made the binaries: {listed}. {GIVE_ALL_BINARIES}")
    every = _list_stages(binaries)
    context = _choose_context(list_contexts(binaries), context_length)
    stages = [stage for stage in every if _find_context(stage) in (None, context)]
    window = max(_get_window(stage) for stage in stages if _find_context(stage))
    if not 1 < window < context:
        raise BuildError(
            f"The binaries have no prompt graph for context {context}. {GIVE_ALL_BINARIES}"
        )
    prompt = _arrange_phase(stages, "prompt", context, window)
    token = _arrange_phase(stages, "token", context, 1)
    return DecoderNetwork(
        context=context,
        window=window,
        build_id=next(iter(builds)),
        phases={"prompt": prompt, "token": token},
        unused=_find_unused(every, prompt + token),
    )
