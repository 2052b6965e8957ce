"""Phi-3, Phi-3.5 and Phi-4, which fuse their projections and may apply RoPE to part of a head."""

from npu_assets.models.families.family import Family, every_layer

FAMILY = Family(
    model_type="phi3",
    model_class="Phi3ForCausalLM",
    defaults={
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
    },
    modules={
        "self_attn.qkv_proj": ("q", "k", "v"),
        "self_attn.o_proj": ("o",),
        "mlp.gate_up_proj": ("gate", "up"),
        "mlp.down_proj": ("down",),
    },
    uses_sliding_window=every_layer,
    partial_rotary=True,
)
