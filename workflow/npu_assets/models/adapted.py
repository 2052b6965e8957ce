"""The adapt step: a checkpoint with an adapter beside its weights, which are only linked to."""

from functools import reduce
from pathlib import Path
from typing import Any

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.config.model_files import (
    ADAPTER,
    ADAPTER_CONFIG,
    SETTINGS,
    SPEECH_FILES,
    TEMPLATE_FILES,
    VISION_FILES,
    matching,
    weight_files,
)
from npu_assets.models.adapter import LATER_ADAPTERS, Adapter
from npu_assets.models.checkpoint_config import read_config
from npu_assets.models.tensors import EMBEDDING
from npu_assets.models.wrapped_decoders import is_wrapped

_SMALL_FILES = (*SETTINGS, *SPEECH_FILES, *VISION_FILES)


def _list_settings(folder: Path) -> dict[str, Path]:
    return {path.relative_to(folder).as_posix(): path for path in matching(folder, _SMALL_FILES)}


def _choose_settings(base: dict[str, Path], adapter: Path) -> dict[str, Path]:
    """The adapter's tokenizer and template win. Its config.json, if any, is only the base's."""
    own = _list_settings(adapter)
    replaced: list[str] = []
    if own.keys() & TEMPLATE_FILES:
        replaced += TEMPLATE_FILES
    if "tokenizer_config.json" in own:
        replaced += ("special_tokens_map.json", "added_tokens.json")
        if "chat_template" in files.read_json(own["tokenizer_config.json"]):
            replaced += TEMPLATE_FILES
    kept = {name: path for name, path in base.items() if name not in replaced}
    return kept | own | {"config.json": base["config.json"]}


def _change_decoder_config(checkpoint: Path, changes: dict[str, int]) -> dict[str, Any]:
    config = files.read_json(checkpoint / "config.json")
    if not is_wrapped(config):
        return read_config(checkpoint) | changes
    if config.get("text_config"):
        config["text_config"] |= changes
    return config | changes


def adapt(
    *,
    checkpoint: Path,
    adapter: Path,
    later_adapters: list[Path | None] | None = None,
    later_downloads: list[Path] = [],  # noqa: B006 (a step takes several inputs only as a list)
    output: Path,
) -> None:
    """Write a checkpoint that holds the adapters, and links to the base model's weights.

    Each `None` among the `later_adapters` stands for the next of the `later_downloads`.
    """
    if (checkpoint / ADAPTER_CONFIG).exists():
        raise BuildError(f"{checkpoint} has an adapter of its own. Remove that one, or `adapter`.")
    downloads = iter(later_downloads)
    folders = [adapter, *(folder or next(downloads) for folder in later_adapters or ())]
    saved = {name: stored for folder in folders for name, stored in Adapter(folder).saved.items()}
    copies = reduce(_choose_settings, folders, _list_settings(checkpoint))
    for number, folder in enumerate(folders, 1):
        place = Path(LATER_ADAPTERS, str(number)) if number > 1 else Path()
        copies |= {str(place / path.name): path for path in matching(folder, ADAPTER)}
    for name, path in copies.items():
        (output / name).parent.mkdir(parents=True, exist_ok=True)
        files.copy(path, output / name)
    if EMBEDDING in saved:  # tokens may have been added
        size = {"vocab_size": saved[EMBEDDING].shape[0]}
        files.write_json(output / "config.json", _change_decoder_config(checkpoint, size))
    for path in filter(Path.is_file, weight_files(checkpoint)):
        link = output / path.relative_to(checkpoint)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path.absolute())
