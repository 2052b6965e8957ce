"""The adapt step: a checkpoint with an adapter beside its weights, which are only linked to."""

from pathlib import Path

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.config.model_files import ADAPTER, ADAPTER_CONFIG, SETTINGS, matching, weight_files
from npu_assets.llm.model.adapter import Adapter
from npu_assets.llm.model.checkpoint_config import read_config
from npu_assets.llm.model.tensors import EMBEDDING


def _chosen_settings(checkpoint: Path, adapter: Path) -> dict[str, Path]:
    """The adapter's tokenizer and template win. Its config.json, if any, is only the base's."""
    base, own = (
        {p.name: p for p in matching(folder, SETTINGS)} for folder in (checkpoint, adapter)
    )
    if "tokenizer_config.json" in own:
        base.pop("special_tokens_map.json", None)
        if "chat_template" in files.read_json(own["tokenizer_config.json"]):
            base.pop("chat_template.jinja", None)
    return base | own | {"config.json": base["config.json"]}


def adapt(*, checkpoint: Path, adapter: Path, output: Path) -> None:
    if (checkpoint / ADAPTER_CONFIG).exists():
        raise BuildError(f"{checkpoint} has an adapter of its own. Remove that one, or `adapter`.")
    saved = Adapter(adapter).saved
    output.mkdir()
    for path in (*_chosen_settings(checkpoint, adapter).values(), *matching(adapter, ADAPTER)):
        files.copy(path, output / path.name)
    if EMBEDDING in saved:  # tokens may have been added
        size = {"vocab_size": saved[EMBEDDING].shape[0]}
        files.write_json(output / "config.json", read_config(checkpoint) | size)
    for path in filter(Path.is_file, weight_files(checkpoint)):
        (link := output / path.relative_to(checkpoint)).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path.absolute())
