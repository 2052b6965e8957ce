"""A checkpoint's config.json as `transformers` completes it, for any source of binaries."""

from pathlib import Path
from typing import Any

from npu_assets.base.files import read_json
from npu_assets.models.families import FAMILIES
from npu_assets.models.wrapped_decoders import is_wrapped, unwrap_decoder

_WRAPPER_KEYS = ("eos_token_id", "tie_word_embeddings", "quantization", "quantization_config")


def _unwrap_text_model(config: dict[str, Any]) -> dict[str, Any]:
    if is_wrapped(config):
        return unwrap_decoder(config)
    text_config = config.get("text_config")
    for family in FAMILIES.values():
        if not (family.multimodal_wrapper and isinstance(text_config, dict)):
            continue
        model_type, model_class = family.multimodal_wrapper
        is_usual_class = config.get("architectures") in (None, [model_class])
        if config.get("model_type") == model_type and is_usual_class:
            kept = {key: config[key] for key in _WRAPPER_KEYS if config.get(key) is not None}
            return text_config | kept | {"model_type": family.model_type, "architectures": None}
    return config


def read_config(checkpoint: Path) -> dict[str, Any]:
    """Return the config with its family's defaults. A multimodal one gives its text model's."""
    config = _unwrap_text_model(read_json(checkpoint / "config.json"))
    family = FAMILIES.get(str(config.get("model_type")))
    return {**family.defaults, **config} if family else config
