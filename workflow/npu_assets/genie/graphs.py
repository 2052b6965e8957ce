"""Whether Genie can order a set of graphs, which it does by their names, and feed them."""

from collections.abc import Iterator

from npu_assets.base.errors import BuildError
from npu_assets.llm.fit import link_faults
from npu_assets.llm.layout import CACHE, COS, MASK, SIN, Layout, arrange, contexts_of
from npu_assets.models.rope import SLIDING
from npu_assets.qnn.graph_names import GraphName
from npu_assets.qnn.readback import Binaries


def _cache_encodings(layout: Layout) -> dict[str, str]:
    tensors = (tensor for stage in layout.token for tensor in stage.graph.inputs)
    return {tensor.name: tensor.encoding for tensor in tensors if CACHE.fullmatch(tensor.name)}


def _context_faults(layout: Layout, longest: Layout) -> Iterator[str]:
    yield from link_faults(layout)
    for window, stages in ((layout.window, layout.prompt), (1, layout.token)):
        for number, stage in enumerate(stages, 1):
            wanted = GraphName(window, layout.context, number, len(stages))
            if GraphName.parse(stage.graph.name) != wanted:
                yield f"The graph {stage.graph.name} would have to be called {wanted}."
    if SLIDING + MASK in layout.positional:
        yield (
            "The model's sliding window is shorter than the context, and Genie's sliding cache does"
            " not give the model's results. A context no longer than the window needs none."
        )
    elif COS not in layout.positional:
        yield f"No graph takes {COS}."
    elif layout.tensor(COS).encoding != layout.tensor(SIN).encoding:
        yield f"{COS} and {SIN} are encoded differently."
    if _cache_encodings(layout) != _cache_encodings(longest):
        yield f"The contexts {layout.context} and {longest.context} encode the cache differently."


def graph_faults(binaries: Binaries) -> Iterator[str]:
    """Genie crashes at some of these, and so must never meet them."""
    for name, binary in binaries.items():
        for graph in binary.graphs:
            if not GraphName.parse(graph.name):
                yield (
                    f"Genie goes by names such as token_ar1_cl4096_1_of_3, and the graph in {name}"
                    f" is called {graph.name}."
                )
                return
    for context in contexts_of(binaries):
        try:
            yield from _context_faults(arrange(binaries, context), arrange(binaries))
        except BuildError as error:
            yield str(error)
