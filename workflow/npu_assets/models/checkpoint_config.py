"""A checkpoint's config.json as `transformers` completes it, for any source of binaries."""

from pathlib import Path
from typing import Any

from npu_assets.base.files import read_json
from npu_assets.models.families import FAMILIES, TEXT_MODELS

_OUTER_KEYS = ("eos_token_id", "tie_word_embeddings", "quantization", "quantization_config")


def read_config(checkpoint: Path) -> dict[str, Any]:
    """Of a multimodal checkpoint, the text model's."""
    config = read_json(checkpoint / "config.json")
    outer, inner = TEXT_MODELS.get(str(config.get("model_type")), (None, None))
    is_usual = config.get("architectures") in (None, [outer])
    if inner and is_usual and isinstance(text := config.get("text_config"), dict):
        kept = {key: config[key] for key in _OUTER_KEYS if config.get(key) is not None}
        config = text | kept | {"model_type": inner, "architectures": None}
    family = FAMILIES.get(str(config.get("model_type")))
    return {**family.defaults, **config} if family else config
