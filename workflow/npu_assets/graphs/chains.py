"""A chain is graphs that run in order, named encoder_1, encoder_2 and so on; and compiling it."""

from pathlib import Path

from npu_assets.base.progress import track
from npu_assets.config.chips import Chip
from npu_assets.qnn.compiler import compile_graphs
from npu_assets.qnn.inspect import inspect


def list_parts(folder: Path, chain: str, suffix: str) -> list[Path]:
    """Return the files of a chain's parts, in the order in which they run."""
    paths = folder.glob(f"{chain}_[0-9]*{suffix}")
    return sorted(paths, key=lambda path: int(path.stem.rpartition("_")[2]))


def compile_chains(
    *, graphs: Path, chip: Chip, environment: Path | None = None, output: Path
) -> None:
    """Compile each graph in the folder to a context binary of the same name, with its JSON."""
    output.mkdir()
    for model in track(sorted(graphs.glob("*.onnx")), "Compiling"):
        binary = output / f"{model.stem}.bin"
        compile_graphs([model], chip, binary, names=[model.stem], environment=environment)
        inspect(binary=binary, output=binary.with_suffix(".json"))
