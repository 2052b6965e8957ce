"""The compile_part step: one context binary from a folder of graphs."""

from pathlib import Path

from npu_assets.config.chips import Chip
from npu_assets.qnn.compiler import compile_graphs

# Keeps block scales as whole multiples of a channel's scale (LPBQ).
PROVIDER_OPTIONS = {"enable_block_quant_weight_optimization": "1"}


def compile_part(*, graphs: Path, part: str, chip: Chip, output: Path) -> None:
    """Compile `part<i>_of_<n>`, which holds both graphs, or one graph by its own name."""
    place = part.removeprefix("part")
    names = [part] if place == part else [f"prompt_{place}", f"token_{place}"]
    models = [graphs / f"{name}.onnx" for name in names]
    compile_graphs(models, chip, output, PROVIDER_OPTIONS)
