"""Llama 2 and 3, and models of their shape such as SmolLM2."""

from npu_assets.models.families.family import ATTENTION_BIAS, MLP_BIAS, Family

FAMILY = Family(
    model_type="llama",
    model_class="LlamaForCausalLM",
    bias_switches=ATTENTION_BIAS | MLP_BIAS,
)
