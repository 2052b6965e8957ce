"""Genie orders a set of graphs by their names, and must be able to feed each of them."""

from collections.abc import Iterator

from npu_assets.base.errors import BuildError
from npu_assets.llm.arrange import arrange, list_contexts
from npu_assets.llm.consistency import find_link_faults
from npu_assets.llm.decoder_network import DecoderNetwork
from npu_assets.qnn.graph_names import GraphName
from npu_assets.qnn.ports import name_port
from npu_assets.qnn.readback import Binaries
from npu_assets.qnn.tensor_names import SLIDING


def _list_cache_encodings(network: DecoderNetwork) -> dict[str, str]:
    inputs = (port for stage in network.token for port in stage.find_inputs("state"))
    return {port.name: port.encoding for port in inputs}


def _find_context_faults(network: DecoderNetwork, longest: DecoderNetwork) -> Iterator[str]:
    yield from find_link_faults(network)
    for window, stages in ((network.window, network.prompt), (1, network.token)):
        for number, stage in enumerate(stages, 1):
            wanted = GraphName(window, network.context, number, len(stages))
            if GraphName.parse(stage.graph.name) != wanted:
                yield f"The graph {stage.graph.name} would have to be called {wanted}."
    cos = network.find_port("rope_cos")
    if network.find_port("mask", SLIDING):
        yield (
            "The graphs take a second mask for a sliding window, and Genie's sliding cache does not"
            " give the model's results. Those of `source: local` derive that mask themselves."
        )
    elif not cos and network.find_port("rope_cos", SLIDING):
        yield f"No graph takes {name_port('rope_cos')}."
    elif cos and cos.encoding != network.get_port("rope_sin").encoding:
        yield f"{cos.name} and {name_port('rope_sin')} are encoded differently."
    if _list_cache_encodings(network) != _list_cache_encodings(longest):
        yield f"The contexts {network.context} and {longest.context} encode the cache differently."


def find_graph_faults(binaries: Binaries) -> Iterator[str]:
    """Say why Genie cannot run these graphs. It would crash at some of the faults."""
    for name, binary in binaries.items():
        for graph in binary.graphs:
            if not GraphName.parse(graph.name):
                yield (
                    f"Genie goes by names such as token_ar1_cl4096_1_of_3, and the graph in {name}"
                    f" is called {graph.name}."
                )
                return
    for context in list_contexts(binaries):
        try:
            yield from _find_context_faults(arrange(binaries, context), arrange(binaries))
        except BuildError as error:
            yield str(error)
