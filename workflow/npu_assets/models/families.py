"""The supported model families, each a row that says how it departs from Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Config = Mapping[str, Any]
ByLayer = Callable[[Config, int], bool]

PROJECTIONS = ("q", "k", "v", "o", "gate", "up", "down")
_ATTENTION, _MLP = PROJECTIONS[:4], PROJECTIONS[4:]

# Checkpoint module -> the projections that its rows hold, in order.
_SEPARATE = {
    **{f"self_attn.{name}_proj": (name,) for name in _ATTENTION},
    **{f"mlp.{name}_proj": (name,) for name in _MLP},
}
_FUSED = {
    "self_attn.qkv_proj": ("q", "k", "v"),
    "self_attn.o_proj": ("o",),
    "mlp.gate_up_proj": ("gate", "up"),
    "mlp.down_proj": ("down",),
}
_NORMS = {"attention": "input_layernorm", "mlp": "post_attention_layernorm"}
_HEAD_NORMS = {"q": "self_attn.q_norm", "k": "self_attn.k_norm"}
_BOTH_BIASES = {"attention_bias": _ATTENTION, "mlp_bias": _MLP}
_QWEN = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}


class Scales(NamedTuple):
    embedding: float = 1
    scores: float | None = None
    """By default, one over the root of the head size."""
    branch: float = 1
    logits: float = 1


@dataclass(frozen=True)
class Family:
    model_class: str
    defaults: Config = field(default_factory=dict)
    """What `transformers` takes for keys that config.json leaves out."""
    modules: Mapping[str, tuple[str, ...]] = field(default_factory=lambda: _SEPARATE)
    norms: Mapping[str, str] = field(default_factory=lambda: _NORMS)
    """Before `attention` and `mlp`, or after the projection of that name."""
    gain_offset: float = 0
    activation_key: str = "hidden_act"
    biased: tuple[str, ...] = ()
    bias_switches: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    scales: Callable[[Config], Scales] = lambda config: Scales()
    slides: ByLayer = lambda config, layer: False
    turns: ByLayer = lambda config, layer: True
    turns_a_share: bool = False
    """Whether it heeds partial_rotary_factor."""


def _listed(default: ByLayer) -> ByLayer:
    """`layer_types`, where there is one, says which layers slide."""

    def slides(config: Config, layer: int) -> bool:
        kinds = config.get("layer_types")
        return bool(kinds[layer] == "sliding_attention") if kinds else default(config, layer)

    return slides


def _qwen_slides(config: Config, layer: int) -> bool:
    is_late = _listed(lambda config, layer: layer >= config["max_window_layers"])
    return bool(config.get("use_sliding_window")) and is_late(config, layer)


def _smollm3_turns(config: Config, layer: int) -> bool:
    listed = config.get("no_rope_layers")  # for all its name, 1 means that the layer has RoPE
    return bool(listed[layer] if listed else (layer + 1) % config["no_rope_layer_interval"])


FAMILIES = {
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        {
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
            **_HEAD_NORMS,
            "attention": "input_layernorm",
            "o": "post_attention_layernorm",
            "mlp": "pre_feedforward_layernorm",
            "down": "post_feedforward_layernorm",
        },
        gain_offset=1,
        activation_key="hidden_activation",
        bias_switches={"attention_bias": _ATTENTION},
        scales=lambda c: Scales(c["hidden_size"] ** 0.5, c["query_pre_attn_scalar"] ** -0.5),
        slides=_listed(lambda config, layer: bool((layer + 1) % config["sliding_window_pattern"])),
    ),
    "granite": Family(
        "GraniteForCausalLM",
        bias_switches=_BOTH_BIASES,
        scales=lambda config: Scales(
            embedding=config.get("embedding_multiplier", 1),
            scores=config.get("attention_multiplier", 1),
            branch=config.get("residual_multiplier", 1),
            logits=1 / config.get("logits_scaling", 1),
        ),
    ),
    "llama": Family("LlamaForCausalLM", bias_switches=_BOTH_BIASES),
    "mistral": Family(
        "MistralForCausalLM",
        {"num_key_value_heads": 8, "sliding_window": 4096},
        slides=_listed(lambda config, layer: True),
    ),
    "phi3": Family(
        "Phi3ForCausalLM",
        {
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
        },
        _FUSED,
        slides=lambda config, layer: True,
        turns_a_share=True,
    ),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN, biased=("q", "k", "v"), slides=_qwen_slides),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        {**_QWEN, "head_dim": 128},
        norms=_NORMS | _HEAD_NORMS,
        bias_switches={"attention_bias": _ATTENTION},
        slides=_qwen_slides,
    ),
    "smollm3": Family(
        "SmolLM3ForCausalLM",
        {
            "num_key_value_heads": 4,
            "no_rope_layer_interval": 4,
            "rope_theta": 2e6,
            "tie_word_embeddings": True,
        },
        bias_switches=_BOTH_BIASES,
        slides=_listed(lambda c, n: bool(c.get("use_sliding_window")) and not _smollm3_turns(c, n)),
        turns=_smollm3_turns,
    ),
}
TEXT_MODELS = {"gemma3": ("Gemma3ForConditionalGeneration", "gemma3_text")}
"""Multimodal checkpoints whose text model runs alone: their class, and its family."""
