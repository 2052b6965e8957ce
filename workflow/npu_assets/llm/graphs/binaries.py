"""The names of a local model's context binaries, and the step that gathers them."""

from pathlib import Path

from npu_assets.base import files


def binary_names(split: str, weight_sharing: bool) -> list[str]:
    count = len(files.read_json(Path(split))["layers"]) + 2
    kinds = ("part",) if weight_sharing else ("prompt_", "token_")
    return [f"{kind}{number}_of_{count}" for kind in kinds for number in range(1, count + 1)]


def gather(*, parts: list[Path], output: Path) -> None:
    output.mkdir()
    for path in parts:
        files.link(path, output / path.name)
