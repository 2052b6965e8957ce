"""SmolLM3, which leaves RoPE out of some layers."""

from npu_assets.models.families.family import (
    ATTENTION_BIAS,
    MLP_BIAS,
    Config,
    Family,
    prefer_layer_types,
)


def _uses_rope(config: Config, layer: int) -> bool:
    if flags := config.get("no_rope_layers"):  # for all its name, 1 means that the layer has RoPE
        return bool(flags[layer])
    return bool((layer + 1) % config["no_rope_layer_interval"])


def _uses_sliding_window(config: Config, layer: int) -> bool:
    return bool(config.get("use_sliding_window")) and not _uses_rope(config, layer)


FAMILY = Family(
    model_type="smollm3",
    model_class="SmolLM3ForCausalLM",
    defaults={
        "num_key_value_heads": 4,
        "no_rope_layer_interval": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    },
    bias_switches=ATTENTION_BIAS | MLP_BIAS,
    uses_sliding_window=prefer_layer_types(_uses_sliding_window),
    uses_rope=_uses_rope,
)
