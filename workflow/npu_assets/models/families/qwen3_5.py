"""Qwen3.5's text model, with three layers of Gated DeltaNet to each layer of gated attention."""

from npu_assets.models.families.family import (
    ATTENTION_PROJECTIONS,
    PRE_NORMS,
    QK_NORMS,
    SEPARATE_MODULES,
    Config,
    CountError,
    Family,
    read_count,
)
from npu_assets.models.mixers import GatedDeltaSpec


def _is_linear_layer(config: Config, layer: int) -> bool:
    if layer_types := config.get("layer_types"):
        return bool(layer_types[layer] == "linear_attention")
    return bool((layer + 1) % read_count(config, "full_attention_interval"))


def _read_gated_delta(config: Config, layer: int) -> GatedDeltaSpec | None:
    if not _is_linear_layer(config, layer):
        return None
    mixer = GatedDeltaSpec(
        heads=read_count(config, "linear_num_value_heads"),
        key_heads=read_count(config, "linear_num_key_heads"),
        key_size=read_count(config, "linear_key_head_dim"),
        value_size=read_count(config, "linear_value_head_dim"),
        taps=read_count(config, "linear_conv_kernel_dim", least=2),
    )
    if mixer.heads % mixer.key_heads:
        raise CountError("linear_num_key_heads must divide linear_num_value_heads")
    return mixer


FAMILY = Family(
    model_type="qwen3_5_text",
    model_class="Qwen3_5ForCausalLM",
    defaults={
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
    modules={
        **SEPARATE_MODULES,
        "self_attn.q_proj": ("q", "o_gate"),
        "linear_attn.in_proj_qkv": ("conv_input",),
        "linear_attn.in_proj_z": ("out_gate",),
        "linear_attn.in_proj_b": ("beta",),
        "linear_attn.in_proj_a": ("dt",),
        "linear_attn.out_proj": ("out",),
    },
    interleaved=("self_attn.q_proj",),
    parameters={
        "conv_kernel": "linear_attn.conv1d.weight",
        "log_rate": "linear_attn.A_log",
        "dt_bias": "linear_attn.dt_bias",
        "out_norm": "linear_attn.norm.weight",
    },
    norms=PRE_NORMS | QK_NORMS,
    norm_weight_offset=1,
    layer_types=("full_attention", "linear_attention"),
    other_mixer=_read_gated_delta,
    gates_attention=True,
    bias_switches={"attention_bias": (*ATTENTION_PROJECTIONS, "o_gate")},
    partial_rotary=True,
    multimodal_wrapper=("qwen3_5", "Qwen3_5ForConditionalGeneration"),
)
