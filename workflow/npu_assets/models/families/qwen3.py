"""Qwen3, which normalises each head's queries and keys."""

from npu_assets.models.families import qwen2
from npu_assets.models.families.family import ATTENTION_BIAS, PRE_NORMS, QK_NORMS, Family

FAMILY = Family(
    model_type="qwen3",
    model_class="Qwen3ForCausalLM",
    defaults={**qwen2.FAMILY.defaults, "head_dim": 128},
    norms=PRE_NORMS | QK_NORMS,
    bias_switches=ATTENTION_BIAS,
    uses_sliding_window=qwen2.FAMILY.uses_sliding_window,
)
