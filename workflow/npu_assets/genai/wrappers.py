"""The wrap step: for each graph, its EPContext node between the nodes that keep the cache."""

from functools import partial
from pathlib import Path

from npu_assets.genai.cache import with_cache
from npu_assets.llm.layout import read_layout
from npu_assets.qnn.wrap import add_context_node


def write_wrappers(*, layout: Path, output: Path) -> None:
    plan = read_layout(layout)
    output.mkdir()
    for stage in plan.stages:
        node = partial(
            add_context_node, graph=stage.graph, binary=stage.binary, build_id=plan.build_id
        )
        with_cache(plan, stage, node).save(output / stage.wrapper)
