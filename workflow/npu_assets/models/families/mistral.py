"""Mistral, whose layers all attend within a sliding window."""

from npu_assets.models.families.family import Family, every_layer, prefer_layer_types

FAMILY = Family(
    model_type="mistral",
    model_class="MistralForCausalLM",
    defaults={"num_key_value_heads": 8, "sliding_window": 4096},
    uses_sliding_window=prefer_layer_types(every_layer),
)
