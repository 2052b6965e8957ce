"""The wrap step: for each graph, its EPContext node between the nodes that keep the cache."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from npu_assets.base.onnx_graph import Builder
from npu_assets.genai.cache import with_cache
from npu_assets.llm.layout import Layout, Stage, read_layout
from npu_assets.qnn.wrap import add_context_node, plain_wrapper


def _add_node(plan: Layout, stage: Stage, builder: Builder, fed: Mapping[str, str]) -> None:
    add_context_node(builder, stage.graph, stage.binary, plan.build_id, fed)


def write_wrappers(*, layout: Path, output: Path) -> None:
    plan = read_layout(layout)
    output.mkdir()
    for stage in plan.stages:
        with_cache(plan, stage, partial(_add_node, plan, stage)).save(output / stage.wrapper)
    for stage in plan.unused:
        wrapper = plain_wrapper(stage.graph, stage.binary, plan.build_id, quantized_io=True)
        wrapper.save(output / stage.wrapper)
