"""PyTorch's own weight files become safetensors here, so that an export never opens a pickle."""

from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from npu_assets.base.errors import BuildError
from npu_assets.config.model_files import ADAPTER_WEIGHTS, is_index, matching, require_weights
from npu_assets.models.torch_file import list_views


def _convert(folder: Path, weights: list[Path], target: Path) -> Path:
    """Write `weights` as `target`, beside links to all else in `folder` but pickles."""
    if all(path.suffix != ".bin" for path in weights):
        return folder
    target.parent.mkdir()
    for path in folder.absolute().iterdir():
        if path.suffix != ".bin":
            (target.parent / path.name).symlink_to(path)
    tensors = {
        name: np.array(view.map(path), order="C")
        for path in weights
        for name, view in list_views(path).items()
    }
    save_file(tensors, target, metadata={"format": "pt"})
    return target.parent


def convert_checkpoint(folder: Path, scratch: Path) -> Path:
    """Return a folder that has the checkpoint with safetensors weights, which may be its own."""
    weights = [path for path in require_weights(folder) if not is_index(path)]
    return _convert(folder, weights, scratch / "converted_checkpoint/model.safetensors")


def convert_adapter(folder: Path, scratch: Path) -> Path:
    """Return a folder that has the adapter with safetensors weights, which may be its own."""
    if matching(folder, ADAPTER_WEIGHTS[:1]):
        return folder
    if not (weights := matching(folder, ADAPTER_WEIGHTS)):
        raise BuildError(f"The adapter has no {ADAPTER_WEIGHTS[0]}. Save it again with PEFT.")
    return _convert(folder, weights, scratch / "converted_adapter" / ADAPTER_WEIGHTS[0])
