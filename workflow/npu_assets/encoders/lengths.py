"""This step compiles a text encoder's graphs for all its lengths into one context binary."""

from pathlib import Path

from npu_assets.boards.interface import BINARY, read_prepared
from npu_assets.config.chips import Chip
from npu_assets.qnn.compiler import compile_graphs


def compile_lengths(
    *, prepared: list[Path], chip: Chip, environment: Path | None, output: Path
) -> None:
    """Compile the prepared models together, so that their weights are stored once."""
    interfaces = [read_prepared(folder).model for folder in prepared]
    models = [folder / model.file for folder, model in zip(prepared, interfaces, strict=True)]
    names = [f"length{model.inputs[0].shape[1]}" for model in interfaces]
    output.mkdir()
    compile_graphs(models, chip, output / BINARY, names=names, environment=environment)
