"""The adapt step: a checkpoint with an adapter beside its weights, which are only linked to."""

from pathlib import Path

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.config.model_files import (
    ADAPTER,
    ADAPTER_CONFIG,
    SETTINGS,
    SPEECH_FILES,
    TEMPLATE_FILES,
    matching,
    weight_files,
)
from npu_assets.models.adapter import Adapter
from npu_assets.models.checkpoint_config import read_config
from npu_assets.models.tensors import EMBEDDING

_SMALL_FILES = (*SETTINGS, *SPEECH_FILES)


def _choose_settings(checkpoint: Path, adapter: Path) -> dict[str, Path]:
    """The adapter's tokenizer and template win. Its config.json, if any, is only the base's."""
    base, own = (
        {path.relative_to(folder).as_posix(): path for path in matching(folder, _SMALL_FILES)}
        for folder in (checkpoint, adapter)
    )
    replaced: list[str] = []
    if own.keys() & TEMPLATE_FILES:
        replaced += TEMPLATE_FILES
    if "tokenizer_config.json" in own:
        replaced += ("special_tokens_map.json", "added_tokens.json")
        if "chat_template" in files.read_json(own["tokenizer_config.json"]):
            replaced += TEMPLATE_FILES
    kept = {name: path for name, path in base.items() if name not in replaced}
    return kept | own | {"config.json": base["config.json"]}


def adapt(*, checkpoint: Path, adapter: Path, output: Path) -> None:
    """Write a checkpoint that holds the adapter, and links to the base model's weights."""
    if (checkpoint / ADAPTER_CONFIG).exists():
        raise BuildError(f"{checkpoint} has an adapter of its own. Remove that one, or `adapter`.")
    saved = Adapter(adapter).saved
    output.mkdir()
    own = {path.name: path for path in matching(adapter, ADAPTER)}
    for name, path in (_choose_settings(checkpoint, adapter) | own).items():
        (output / name).parent.mkdir(exist_ok=True)
        files.copy(path, output / name)
    if EMBEDDING in saved:  # tokens may have been added
        size = {"vocab_size": saved[EMBEDDING].shape[0]}
        files.write_json(output / "config.json", read_config(checkpoint) | size)
    for path in filter(Path.is_file, weight_files(checkpoint)):
        link = output / path.relative_to(checkpoint)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path.absolute())
