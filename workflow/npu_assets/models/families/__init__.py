"""The supported model families, a file each."""

from npu_assets.models.families import (
    gemma3,
    granite,
    granite4,
    lfm2,
    llama,
    mistral,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    smollm3,
)

_MODULES = gemma3, granite, granite4, lfm2, llama, mistral, phi3, qwen2, qwen3, qwen3_5, smollm3

FAMILIES = {module.FAMILY.model_type: module.FAMILY for module in _MODULES}
