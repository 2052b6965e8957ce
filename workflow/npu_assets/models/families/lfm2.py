"""LFM2 and LFM2.5, most of whose layers mix tokens with a gated short convolution."""

from npu_assets.models.families.family import Config, Family, read_count
from npu_assets.models.mixers import Convolution, ShortConvSpec


def _read_mlp_size(config: Config) -> int:
    size = read_count(config, "block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
    if not config["block_auto_adjust_ff_dim"]:
        return size
    size = 2 * size // 3
    if config["block_ffn_dim_multiplier"] is None:
        return size
    multiple = read_count(config, "block_multiple_of")
    return -(-int(config["block_ffn_dim_multiplier"] * size) // multiple) * multiple


def _is_conv_layer(config: Config, layer: int) -> bool:
    if layer_types := config.get("layer_types"):
        return bool(layer_types[layer] == "conv")
    attention_layers = config.get("full_attn_idxs")
    return attention_layers is not None and layer not in attention_layers


def _read_short_conv(config: Config, layer: int) -> ShortConvSpec | None:
    if not _is_conv_layer(config, layer):
        return None
    taps = read_count(config, "conv_L_cache", least=2)
    return ShortConvSpec(Convolution(config["hidden_size"], taps, bool(config.get("conv_bias"))))


FAMILY = Family(
    model_type="lfm2",
    model_class="Lfm2ForCausalLM",
    defaults={
        "num_key_value_heads": 8,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "conv_L_cache": 3,
        "block_multiple_of": 256,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": True,
    },
    modules={
        **{f"self_attn.{name}_proj": (name,) for name in "qkv"},
        "self_attn.out_proj": ("o",),
        "conv.in_proj": ("in_gate", "out_gate", "x"),
        "conv.out_proj": ("out",),
        "feed_forward.w1": ("gate",),
        "feed_forward.w3": ("up",),
        "feed_forward.w2": ("down",),
    },
    parameters={"conv_kernel": "conv.conv.weight", "conv_bias": "conv.conv.bias"},
    norms={
        "attention": "operator_norm",
        "mlp": "ffn_norm",
        "q": "self_attn.q_layernorm",
        "k": "self_attn.k_layernorm",
    },
    final_norm="model.embedding_norm.weight",
    activation_key=None,
    epsilon_key="norm_eps",
    tie_keys=("tie_embedding", "tie_word_embeddings"),
    mlp_size=_read_mlp_size,
    layer_types=("full_attention", "conv"),
    other_mixer=_read_short_conv,
    bias_switches={"conv_bias": ("in_gate", "out_gate", "x", "out")},
)
