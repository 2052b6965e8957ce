"""The compile_part step: one context binary from the graphs of each context."""

from pathlib import Path

from npu_assets.config.chips import Chip
from npu_assets.llm.graphs.binaries import binaries, count_parts
from npu_assets.qnn.compiler import compile_graphs

# Keeps block scales as whole multiples of a channel's scale (LPBQ).
PROVIDER_OPTIONS = {"enable_block_quant_weight_optimization": "1"}


def compile_part(
    *,
    graphs: list[Path],
    split: Path,
    part: str,
    contexts: list[int],
    prompt_window: int,
    chip: Chip,
    environment: Path | None = None,
    output: Path,
) -> None:
    """`graphs` has a folder for each of `contexts`. `part` is the stem of any possible binary."""
    shape, folders = (
        (count_parts(split), prompt_window, contexts),
        zip(contexts, graphs, strict=True),
    )
    names = (binaries(*shape, shared=True) | binaries(*shape, shared=False))[part]
    by_context = dict(folders)
    models = [by_context[name.context] / name.place.file for name in names]
    named = list(map(str, names))
    compile_graphs(models, chip, output, PROVIDER_OPTIONS, names=named, environment=environment)
