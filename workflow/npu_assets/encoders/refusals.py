"""An encoder that cannot be built is refused from its small files, with a route that works."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.config.checkpoint_tasks import Description, detect_task
from npu_assets.config.model_files import matching
from npu_assets.encoders.sentence_modules import SENTENCE_TASKS, read_sentence_modules
from npu_assets.encoders.tasks import PROCESSOR_FILES, TASKS, TIMM_RESNETS, TOKENIZER_FILES

BY_HAND = "Export it to ONNX yourself, and build that with `source: onnx`."
_SOUND_KEYS = ("conv_dim", "num_mel_bins")


def _find_timm_network(config: Mapping[str, Any]) -> str | None:
    """Name the network that timm would make: the model itself, or a detector's backbone."""
    if "pretrained_cfg" in config:
        return str(config.get("architecture"))
    backbone = config.get("backbone_config")
    if isinstance(backbone, dict):
        is_from_timm = backbone.get("model_type") == "timm_backbone"
        return str(backbone.get("backbone")) if is_from_timm else None
    return config.get("backbone") if config.get("use_timm_backbone", True) else None


def _explain_config(config: Mapping[str, Any], task: str) -> str | None:
    network, model = _find_timm_network(config), Description(config)
    if any(name.startswith(("AutoModel", "AutoConfig")) for name in config.get("auto_map") or ()):
        return f"needs code of its own (auto_map), which is never run. {BY_HAND}"
    if config.get("quantization_config"):
        return "is quantised. Use the float checkpoint that it was made from."
    if network and (network not in TIMM_RESNETS or config.get("dilation")):
        known = ", ".join(TIMM_RESNETS)
        return f"needs timm's {network}, and only undilated {known} can do without. {BY_HAND}"
    if "vision_config" in config:
        return f"has a tower for pictures beside a model for text, and only one is built. {BY_HAND}"
    if any(key in config for key in _SOUND_KEYS):
        return f"takes sound, and of such models only Whisper is built. {BY_HAND}"
    if config.get("is_encoder_decoder") and not TASKS[task].takes_pictures:
        return f"has a decoder as well as an encoder, unlike BERT and its kin. {BY_HAND}"
    shown = TASKS.get(detect_task(model))
    takes_pictures = shown.takes_pictures if shown else model.takes_pictures
    if takes_pictures != TASKS[task].takes_pictures:
        return f"is not {TASKS[task].title}. Correct or remove `task`."
    return None


def refuse_unsupported(
    name: str, checkpoint: Path, adapter: Path | None, task: str, lengths: Sequence[int]
) -> None:
    """Refuse the checkpoint called `name`, of which `checkpoint` holds at least the small files."""
    config = files.read_json(checkpoint / "config.json")
    if cause := _explain_config(config, task):
        raise BuildError(f"{name} {cause}")
    takes_pictures = TASKS[task].takes_pictures
    needed = PROCESSOR_FILES if takes_pictures else TOKENIZER_FILES
    has_own = any(matching(folder, needed) for folder in (checkpoint, adapter) if folder)
    if not (has_own or "pretrained_cfg" in config):
        part = "image processor" if takes_pictures else "tokenizer"
        raise BuildError(
            f"{name} has no {needed[0]}. Save its {part} there too, with save_pretrained."
        )
    positions = config.get("max_position_embeddings")
    if lengths and isinstance(positions, int) and max(lengths) > positions:
        raise BuildError(f"{name} takes at most {positions} tokens. Lower context_length.")
    if task in SENTENCE_TASKS:
        read_sentence_modules(checkpoint, adapter, task)
