"""Granite 3, which is Llama with four multipliers."""

from npu_assets.models.families.family import ATTENTION_BIAS, MLP_BIAS, Config, Family, Multipliers


def _read_multipliers(config: Config) -> Multipliers:
    return Multipliers(
        embedding=config.get("embedding_multiplier", 1),
        scores=config.get("attention_multiplier", 1),
        residual_branch=config.get("residual_multiplier", 1),
        logits=1 / config.get("logits_scaling", 1),
    )


FAMILY = Family(
    model_type="granite",
    model_class="GraniteForCausalLM",
    bias_switches=ATTENTION_BIAS | MLP_BIAS,
    multipliers=_read_multipliers,
)
