"""The supported model families, each described as data over one decoder."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from npu_assets.base.errors import BuildError
from npu_assets.base.files import read_json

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


@dataclass(frozen=True)
class Family:
    """How one `model_type` departs from the plain decoder."""

    model_class: str
    modules: Mapping[str, tuple[str, ...]]
    biased: tuple[str, ...] = ()
    bias_switches: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    head_norms: bool = False
    default_head_size: int | None = None
    default_epsilon: float = 1e-6
    always_slides: bool = False


FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM",
        _SEPARATE,
        bias_switches={"attention_bias": _ATTENTION, "mlp_bias": _MLP},
    ),
    "phi3": Family("Phi3ForCausalLM", _FUSED, default_epsilon=1e-5, always_slides=True),
    "qwen2": Family("Qwen2ForCausalLM", _SEPARATE, biased=("q", "k", "v")),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        _SEPARATE,
        bias_switches={"attention_bias": _ATTENTION},
        head_norms=True,
        default_head_size=128,
    ),
}


@dataclass(frozen=True)
class Decoder:
    """A pre-norm decoder with rotary grouped-query attention and a SiLU-gated MLP."""

    family: Family
    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    epsilon: float
    tied_embeddings: bool
    biased: tuple[str, ...]
    sliding_window: int | None
    config: dict[str, Any] = field(repr=False)

    @property
    def group(self) -> int:
        """Query heads for each key and value head."""
        return self.heads // self.kv_heads

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """Outputs and inputs of each projection."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return {
            "q": (queries, self.hidden_size),
            "k": (keys, self.hidden_size),
            "v": (keys, self.hidden_size),
            "o": (self.hidden_size, queries),
            "gate": (self.intermediate_size, self.hidden_size),
            "up": (self.intermediate_size, self.hidden_size),
            "down": (self.hidden_size, self.intermediate_size),
        }

    @property
    def layer_weights(self) -> int:
        return sum(rows * columns for rows, columns in self.shapes.values())

    def check_context(self, context_length: int) -> None:
        """Refuse a context over which the model would not attend in full."""
        if self.sliding_window is not None and context_length > self.sliding_window:
            raise BuildError(
                f"The checkpoint uses sliding-window attention over {self.sliding_window} tokens, "
                f"which is not supported. Set context_length to {self.sliding_window} or less."
            )


def _unsupported(path: Path, what: str, fix: str = "") -> BuildError:
    fix = fix or f"Use a checkpoint of one of these types: {', '.join(FAMILIES)}."
    return BuildError(f"{path}: {what} is not supported by `source: local`. {fix}")


def _find_family(config: Mapping[str, Any], path: Path) -> Family:
    model_type, classes = config.get("model_type"), config.get("architectures")
    family = FAMILIES.get(str(model_type))
    if family is None or classes not in (None, [family.model_class]):
        named = ", ".join(map(str, classes)) if isinstance(classes, list) else "unnamed"
        raise _unsupported(path, f"the architecture {named} (model_type '{model_type}')")
    if config.get("quantization_config"):
        fix = "Use the model's float checkpoint."
        raise _unsupported(path, "a quantised checkpoint (quantization_config)", fix)
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise _unsupported(path, f"hidden_act '{config['hidden_act']}'", "Only silu is.")
    if config.get("rope_interleaved"):
        raise _unsupported(path, "rope_interleaved", "Use a checkpoint in the usual layout.")
    return family


def read_decoder(checkpoint: Path) -> Decoder:
    """Describe a checkpoint from its config.json alone."""
    path = checkpoint / "config.json"
    config = read_json(path)
    family = _find_family(config, path)

    def count(key: str, default: int | None = None) -> int:
        value = default if config.get(key) is None else config[key]
        if type(value) is not int or value < 1:
            raise BuildError(f"{path}: {key} must be a positive whole number, not {value!r}.")
        return value

    hidden, heads = count("hidden_size"), count("num_attention_heads")
    kv_heads = count("num_key_value_heads", heads)
    head_size = count("head_dim", family.default_head_size or hidden // heads)
    if heads % kv_heads:
        raise BuildError(f"{path}: num_key_value_heads must divide num_attention_heads.")
    if head_size % 2:
        raise BuildError(f"{path}: rotary embeddings need an even head size, not {head_size}.")
    epsilon = config.get("rms_norm_eps", family.default_epsilon)
    if type(epsilon) not in (int, float) or not 0 < epsilon < 1:
        raise BuildError(f"{path}: rms_norm_eps must lie between 0 and 1, not {epsilon!r}.")
    switched = (names for key, names in family.bias_switches.items() if config.get(key))
    slides = family.always_slides or config.get("use_sliding_window")
    return Decoder(
        family=family,
        layers=count("num_hidden_layers"),
        hidden_size=hidden,
        intermediate_size=count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocab_size=count("vocab_size"),
        epsilon=epsilon,
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        biased=family.biased + tuple(name for names in switched for name in names),
        sliding_window=count("sliding_window") if slides and config.get("sliding_window") else None,
        config=config,
    )
