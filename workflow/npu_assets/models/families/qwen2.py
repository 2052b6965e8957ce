"""Qwen2 and Qwen2.5, whose query, key and value projections have biases."""

from npu_assets.models.families.family import Config, Family, prefer_layer_types

_is_late_layer = prefer_layer_types(lambda config, layer: layer >= config["max_window_layers"])


def _uses_sliding_window(config: Config, layer: int) -> bool:
    return bool(config.get("use_sliding_window")) and _is_late_layer(config, layer)


FAMILY = Family(
    model_type="qwen2",
    model_class="Qwen2ForCausalLM",
    defaults={"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28},
    biased=("q", "k", "v"),
    uses_sliding_window=_uses_sliding_window,
)
