"""Gemma 3's text model, with a norm at both ends of each block and mostly sliding windows."""

from npu_assets.models.families.family import (
    ATTENTION_BIAS,
    QK_NORMS,
    Config,
    Family,
    Multipliers,
    prefer_layer_types,
)


def _read_multipliers(config: Config) -> Multipliers:
    return Multipliers(
        embedding=config["hidden_size"] ** 0.5,
        scores=config["query_pre_attn_scalar"] ** -0.5,
    )


def _uses_sliding_window(config: Config, layer: int) -> bool:
    return bool((layer + 1) % config["sliding_window_pattern"])


FAMILY = Family(
    model_type="gemma3_text",
    model_class="Gemma3ForCausalLM",
    defaults={
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "tie_word_embeddings": True,
    },
    norms={
        **QK_NORMS,
        "attention": "input_layernorm",
        "o": "post_attention_layernorm",
        "mlp": "pre_feedforward_layernorm",
        "down": "post_feedforward_layernorm",
    },
    norm_weight_offset=1,
    activation_key="hidden_activation",
    bias_switches=ATTENTION_BIAS,
    multipliers=_read_multipliers,
    uses_sliding_window=prefer_layer_types(_uses_sliding_window),
    multimodal_wrapper=("gemma3", "Gemma3ForConditionalGeneration"),
)
