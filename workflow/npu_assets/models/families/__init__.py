"""The supported model families, a file each."""

from npu_assets.models.families import gemma3, granite, llama, mistral, phi3, qwen2, qwen3, smollm3

FAMILIES = {
    module.FAMILY.model_type: module.FAMILY
    for module in (gemma3, granite, llama, mistral, phi3, qwen2, qwen3, smollm3)
}
