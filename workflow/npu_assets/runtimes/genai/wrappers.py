"""The wrap step puts each graph's EPContext node between the nodes that keep the KV cache."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from npu_assets.base.onnx_graph import Builder
from npu_assets.llm.decoder_network import DecoderNetwork, read_network
from npu_assets.qnn.network import Stage
from npu_assets.qnn.wrap import add_context_node, make_plain_wrapper
from npu_assets.runtimes.genai.cache import wrap_with_cache


def _add_node(
    network: DecoderNetwork, stage: Stage, builder: Builder, fed: Mapping[str, str]
) -> None:
    add_context_node(builder, stage.graph, stage.binary, network.build_id, fed)


def write_wrappers(*, layout: Path, output: Path) -> None:
    """Write an ONNX model for each graph of the network."""
    network = read_network(layout)
    output.mkdir()
    for stage in network.stages:
        wrap_with_cache(network, stage, partial(_add_node, network, stage)).save(
            output / stage.wrapper
        )
    for stage in network.unused:
        wrapper = make_plain_wrapper(stage.graph, stage.binary, network.build_id, quantized_io=True)
        wrapper.save(output / stage.wrapper)
