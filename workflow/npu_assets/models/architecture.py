"""A decoder's shape, layer by layer, as its family reads it from config.json."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from npu_assets.base.errors import BuildError
from npu_assets.models.checkpoint_config import read_config
from npu_assets.models.families import FAMILIES
from npu_assets.models.families.family import Config, CountError, Family, Multipliers, read_count
from npu_assets.models.mixers import AttentionSpec, MatrixShapes, MixerSpec
from npu_assets.models.refusals import explain_refusal
from npu_assets.models.rope import Rope, read_ropes
from npu_assets.models.wrapped_decoders import IMAGE_INPUT
from npu_assets.qnn.tensor_names import SLIDING

Activation = Literal["silu", "gelu_tanh"]

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
_MOST_LAYERS = 1024


@dataclass(frozen=True)
class LayerSpec:
    """A spec holds all that a layer computes with, besides its weights."""

    mixer: MixerSpec
    shapes: MatrixShapes
    """These are the projections of the mixer and of the MLP."""
    activation: Activation
    score_scale: float
    branch_scale: float
    sliding_window: int | None
    """A token sees this many positions, itself included."""
    rope: Rope | None

    @property
    def weights(self) -> int:
        """The number of weights in the layer's projections."""
        return sum(rows * columns for rows, columns in self.shapes.values())


@dataclass(frozen=True)
class Decoder:
    """This describes a pre-norm decoder, whose layers each have a token mixer and a gated MLP.

    The heads are those of its layers of attention.
    """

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
    embedding_scale: float
    logit_scale: float
    specs: tuple[LayerSpec, ...]
    config: dict[str, Any] = field(repr=False)

    @property
    def takes_embeddings(self) -> bool:
        """Whether a vision tower feeds it too, so that its graphs start after the lookup."""
        return IMAGE_INPUT in self.config

    @property
    def deepstack_layers(self) -> range:
        """The layers before which the tower's further rows are added to the residual stream."""
        return range(1, 1 + self.config.get(IMAGE_INPUT, {}).get("deepstack", 0))

    @property
    def heads_per_kv_head(self) -> int:
        """The number of query heads that share a key and value head."""
        return self.heads // self.kv_heads

    @property
    def shapes(self) -> MatrixShapes:
        """The numbers of outputs and inputs of each projection that some layer has."""
        return {name: shape for spec in self.specs for name, shape in spec.shapes.items()}

    @property
    def layer_weights(self) -> int:
        """The number of weights in the projections of the largest layer."""
        return max(spec.weights for spec in self.specs)

    @property
    def all_layer_weights(self) -> int:
        """The number of weights in the projections of all layers."""
        return sum(spec.weights for spec in self.specs)

    @property
    def attention_layers(self) -> int:
        """The number of layers that have a KV cache."""
        return sum(isinstance(spec.mixer, AttentionSpec) for spec in self.specs)

    def count_usable_tokens(self, context: int, prompt_window: int) -> int:
        """Return how many tokens a conversation can hold. A hybrid cannot use the last window."""
        return context if self.attention_layers == self.layers else context - prompt_window

    def slides_within(self, context: int) -> bool:
        """Tell whether some layer's sliding window is shorter than this context."""
        return any(spec.sliding_window and spec.sliding_window < context for spec in self.specs)


def _make_unsupported_error(path: Path, what: str, fix: str) -> BuildError:
    return BuildError(f"{path}: {what} is not supported by `source: local`. {fix}")


def _read_attention(config: Config, family: Family) -> AttentionSpec:
    hidden, heads = read_count(config, "hidden_size"), read_count(config, "num_attention_heads")
    kv_heads = read_count(config, "num_key_value_heads", heads)
    head_size = read_count(config, "head_dim", hidden // heads)
    if heads % kv_heads:
        raise CountError("num_key_value_heads must divide num_attention_heads")
    if head_size % 2:
        raise CountError(f"rotary embeddings need an even head size, not {head_size}")
    return AttentionSpec(heads, kv_heads, head_size, family.gates_attention)


def _read_activation(config: Config, path: Path, family: Family) -> Activation:
    named = config.get(family.activation_key, "silu") if family.activation_key else "silu"
    if named not in tuple(_ACTIVATIONS):
        fix = f"Only {', '.join(_ACTIVATIONS)} are."
        raise _make_unsupported_error(path, f"{family.activation_key} '{named}'", fix)
    return _ACTIVATIONS[named]


def _read_layer_specs(
    config: Config, path: Path, attention: AttentionSpec, multipliers: Multipliers
) -> tuple[LayerSpec, ...]:
    family, window = FAMILIES[config["model_type"]], config.get("sliding_window")
    activation, head_size = _read_activation(config, path, family), attention.head_size
    ropes = read_ropes(config, head_size)
    if ropes[""].size != head_size and not family.partial_rotary:
        factor = ropes[""].settings["partial_rotary_factor"]
        heeding = ", ".join(name for name, other in FAMILIES.items() if other.partial_rotary)
        fix = f"partial_rotary_factor is supported only for {heeding}."
        raise _make_unsupported_error(path, f"partial_rotary_factor {factor}", fix)
    hidden, inner = config["hidden_size"], family.mlp_size(config)
    mlp = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    specs = []
    for index in range(config["num_hidden_layers"]):
        mixer = family.other_mixer(config, index) or attention
        is_sliding = family.uses_sliding_window(config, index)
        if is_sliding and window is not None and (type(window) is not int or window < 1):
            raise ValueError(f"sliding_window is {window!r}")
        rope = ropes.get(SLIDING if is_sliding else "", ropes[""])
        spec = LayerSpec(
            mixer=mixer,
            shapes=mixer.list_matrices(hidden) | mlp,
            activation=activation,
            score_scale=multipliers.scores or head_size**-0.5,
            branch_scale=multipliers.residual_branch,
            sliding_window=window if is_sliding else None,
            rope=rope if mixer is attention and family.uses_rope(config, index) else None,
        )
        specs.append(spec)
    return tuple(specs)


def _describe_decoder(config: dict[str, Any], path: Path) -> Decoder:
    family = FAMILIES[config["model_type"]]
    attention = _read_attention(config, family)
    epsilon = config.get(family.epsilon_key, 1e-6)
    if type(epsilon) not in (int, float) or not 0 < epsilon < 1:
        raise BuildError(f"{path}: {family.epsilon_key} must lie between 0 and 1, not {epsilon!r}.")
    switched = (names for key, names in family.bias_switches.items() if config.get(key))
    if read_count(config, "num_hidden_layers") > _MOST_LAYERS:
        raise _make_unsupported_error(
            path, f"a model of over {_MOST_LAYERS} layers", "Correct the number."
        )
    multipliers = family.multipliers(config)
    if not all(0 < value < math.inf for value in multipliers if value is not None):
        raise ValueError(f"they give {multipliers}")
    return Decoder(
        family=family,
        layers=config["num_hidden_layers"],
        hidden_size=config["hidden_size"],
        intermediate_size=family.mlp_size(config),
        heads=attention.heads,
        kv_heads=attention.kv_heads,
        head_size=attention.head_size,
        vocab_size=read_count(config, "vocab_size"),
        epsilon=epsilon,
        tied_embeddings=bool(next((config[k] for k in family.tie_keys if k in config), False)),
        biased=family.biased + tuple(name for names in switched for name in names),
        embedding_scale=multipliers.embedding,
        logit_scale=multipliers.logits,
        specs=_read_layer_specs(config, path, attention, multipliers),
        config=config,
    )


def read_decoder(checkpoint: Path) -> Decoder:
    """Describe a checkpoint from its config.json alone."""
    path, config = checkpoint / "config.json", read_config(checkpoint)
    if refused := explain_refusal(config):
        raise _make_unsupported_error(path, *refused)
    try:
        decoder = _describe_decoder(config, path)
    except CountError as error:
        raise BuildError(f"{path}: {error}.") from error
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise BuildError(
            f"{path}: its multipliers, windows or lists of layers are not valid ({error})."
            " Get the model's own config.json."
        ) from error
    if not decoder.attention_layers:
        fix = "Both runtimes need a KV cache, so use a model with at least one."
        raise _make_unsupported_error(path, "a model with no layer of attention", fix)
    return decoder
