"""What a model family declares. Every default is Llama's, so a family names only what differs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from npu_assets.models.mixers import MixerSpec
from npu_assets.models.tensors import FINAL_NORM

Config = Mapping[str, Any]
LayerTest = Callable[[Config, int], bool]

ATTENTION_PROJECTIONS = ("q", "k", "v", "o")
MLP_PROJECTIONS = ("gate", "up", "down")
PROJECTIONS = ATTENTION_PROJECTIONS + MLP_PROJECTIONS

SEPARATE_MODULES = {
    **{f"self_attn.{name}_proj": (name,) for name in ATTENTION_PROJECTIONS},
    **{f"mlp.{name}_proj": (name,) for name in MLP_PROJECTIONS},
}
PRE_NORMS = {"attention": "input_layernorm", "mlp": "post_attention_layernorm"}
QK_NORMS = {"q": "self_attn.q_norm", "k": "self_attn.k_norm"}
ATTENTION_BIAS = {"attention_bias": ATTENTION_PROJECTIONS}
MLP_BIAS = {"mlp_bias": MLP_PROJECTIONS}


class CountError(ValueError):
    """A size in config.json is not valid. The message is a clause that names its key."""


class Multipliers(NamedTuple):
    """A family scales its activations by these constants."""

    embedding: float = 1
    scores: float | None = None
    """The default is one over the square root of the head size."""
    residual_branch: float = 1
    logits: float = 1


def read_count(config: Config, key: str, default: int | None = None, least: int = 1) -> int:
    """Return a size from config.json, and raise `CountError` unless it is a fit whole number."""
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or value < least:
        bound = "a positive whole number" if least == 1 else f"a whole number from {least} up"
        raise CountError(f"{key} must be {bound}, not {value!r}")
    return value


def every_layer(config: Config, layer: int) -> bool:
    """Return true, whatever the layer."""
    return True


def no_layer(config: Config, layer: int) -> bool:
    """Return false, whatever the layer."""
    return False


def prefer_layer_types(fallback: LayerTest) -> LayerTest:
    """Return a test for a sliding window that asks `fallback` only if there is no `layer_types`."""

    def uses_sliding_window(config: Config, layer: int) -> bool:
        if layer_types := config.get("layer_types"):
            return bool(layer_types[layer] == "sliding_attention")
        return fallback(config, layer)

    return uses_sliding_window


@dataclass(frozen=True)
class Family:
    """A family says how `transformers` reads the config.json and tensors of one `model_type`."""

    model_type: str
    model_class: str
    defaults: Config = field(default_factory=dict)
    """These are the values that `transformers` takes for keys that config.json leaves out."""
    modules: Mapping[str, tuple[str, ...]] = field(default_factory=lambda: SEPARATE_MODULES)
    """Each linear module of a layer is mapped to the projections that its rows hold, in order.

    A layer has the modules whose projections its mixer and MLP have.
    """
    interleaved: tuple[str, ...] = ()
    """These modules hold their projections head by head."""
    parameters: Mapping[str, str] = field(default_factory=dict)
    """A mixer's weights that belong to no projection are mapped to their tensors."""
    norms: Mapping[str, str] = field(default_factory=lambda: PRE_NORMS)
    """A norm stands before the mixer (`attention`) or the `mlp`, or after a projection."""
    final_norm: str = FINAL_NORM
    norm_weight_offset: float = 0
    """This is added to each norm's stored weight."""
    activation_key: str | None = "hidden_act"
    """Without a key, the activation is always SiLU."""
    epsilon_key: str = "rms_norm_eps"
    tie_keys: tuple[str, ...] = ("tie_word_embeddings",)
    """The first of these keys that config.json has says whether the head is the embedding."""
    mlp_size: Callable[[Config], int] = lambda config: read_count(config, "intermediate_size")
    layer_types: tuple[str, ...] = ("full_attention", "sliding_attention")
    """The list `layer_types` of config.json may hold these."""
    other_mixer: Callable[[Config, int], MixerSpec | None] = lambda config, layer: None
    """This gives the mixer of a layer that has no attention."""
    gates_attention: bool = False
    """This says whether a sigmoid gate, `o_gate`, multiplies the output of attention's heads."""
    biased: tuple[str, ...] = ()
    """These projections always have a bias."""
    bias_switches: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Each of these keys of config.json, if true, gives its projections a bias."""
    multipliers: Callable[[Config], Multipliers] = lambda config: Multipliers()
    uses_sliding_window: LayerTest = no_layer
    uses_rope: LayerTest = every_layer
    partial_rotary: bool = False
    """This says whether the family heeds `partial_rotary_factor`."""
    multimodal_wrapper: tuple[str, str] | None = None
    """A checkpoint of this `model_type` and class holds the family as its text model."""
