"""The supported vision towers, a file for each family."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.models.architecture import read_decoder
from npu_assets.vision.towers.idefics3 import Idefics3Tower
from npu_assets.vision.towers.qwen import Qwen3Tower, Qwen25Tower
from npu_assets.vision.towers.tower import Tower

_TOWERS: dict[str, Callable[[Path, dict[str, Any], int, int], Tower]] = {
    "idefics3": Idefics3Tower,
    "smolvlm": Idefics3Tower,
    "qwen2_5_vl": Qwen25Tower,
    "qwen3_vl": Qwen3Tower,
}


def read_tower(checkpoint: Path, image_tiles: int) -> Tower:
    """Describe a checkpoint's tower from its small files, or refuse it."""
    config = files.read_json(checkpoint / "config.json")
    if config.get("model_type") not in tuple(_TOWERS):
        raise BuildError(
            f"A vision-language model's model_type must be one of {', '.join(_TOWERS)}, and not"
            f" '{config.get('model_type')}'. Use such a checkpoint, or remove `task`."
        )
    if not any((checkpoint / f"{n}_config.json").is_file() for n in ("preprocessor", "processor")):
        raise BuildError(
            "The checkpoint has no preprocessor_config.json. Add the base model's, or save it with"
            " `AutoProcessor.save_pretrained`."
        )
    width = read_decoder(checkpoint).hidden_size
    try:
        return _TOWERS[config["model_type"]](checkpoint, config, width, image_tiles)
    except (LookupError, TypeError, ValueError) as error:
        raise BuildError(
            f"The checkpoint's vision_config or image processor is not valid ({error!r}). Get the"
            " model's own config.json and preprocessor_config.json."
        ) from error
