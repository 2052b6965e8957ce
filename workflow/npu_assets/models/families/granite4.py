"""Granite 4 without experts. Its H models have Mamba2 in most layers, and no RoPE."""

import math

from npu_assets.models.families import granite
from npu_assets.models.families.family import (
    ATTENTION_BIAS,
    ATTENTION_PROJECTIONS,
    Config,
    CountError,
    Family,
    read_count,
)
from npu_assets.models.mixers import Mamba2Spec

_ATTENTION, _MAMBA = ("attention", "full_attention"), ("mamba", "linear_attention")
# `transformers` has written infinity in both of these ways.
_NO_LIMITS = (None, [0, math.inf], [0, {"__float__": "Infinity"}])


def _read_mamba2(config: Config, layer: int) -> Mamba2Spec | None:
    layer_types = config.get("layer_types") or config.get("layers_block_type")
    if layer_types and layer_types[layer] in _ATTENTION:
        return None
    if config.get("time_step_limit") not in _NO_LIMITS:
        raise CountError(f"time_step_limit must be 0 to infinity, not {config['time_step_limit']}")
    heads, groups = read_count(config, "mamba_n_heads"), read_count(config, "mamba_n_groups")
    channels = read_count(config, "mamba_expand") * config["hidden_size"]
    if channels % heads:
        raise CountError("mamba_n_heads must divide mamba_expand times hidden_size")
    if heads % groups:
        raise CountError("mamba_n_groups must divide mamba_n_heads")
    return Mamba2Spec(
        heads=heads,
        key_heads=groups,
        key_size=read_count(config, "mamba_d_state"),
        value_size=channels // heads,
        taps=read_count(config, "mamba_d_conv", least=2),
        has_conv_bias=bool(config["mamba_conv_bias"]),
    )


FAMILY = Family(
    model_type="granitemoehybrid",
    model_class="GraniteMoeHybridForCausalLM",
    defaults={
        "num_local_experts": 8,
        "shared_intermediate_size": 1024,
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "mamba_conv_bias": True,
    },
    modules={
        **{f"self_attn.{name}_proj": (name,) for name in ATTENTION_PROJECTIONS},
        "mamba.in_proj": ("out_gate", "conv_input", "dt"),
        "mamba.out_proj": ("out",),
        "shared_mlp.input_linear": ("gate", "up"),
        "shared_mlp.output_linear": ("down",),
    },
    parameters={
        "conv_kernel": "mamba.conv1d.weight",
        "conv_bias": "mamba.conv1d.bias",
        "log_rate": "mamba.A_log",
        "dt_bias": "mamba.dt_bias",
        "out_norm": "mamba.norm.weight",
        "skip": "mamba.D",
    },
    mlp_size=lambda config: read_count(config, "shared_intermediate_size"),
    layer_types=_ATTENTION + _MAMBA,
    other_mixer=_read_mamba2,
    bias_switches=ATTENTION_BIAS | {"mamba_proj_bias": ("out_gate", "conv_input", "dt", "out")},
    multipliers=granite.FAMILY.multipliers,
    uses_rope=lambda config, layer: config.get("position_embedding_type") == "rope",
)
