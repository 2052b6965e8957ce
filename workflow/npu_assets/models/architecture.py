"""A decoder's shape, layer by layer, as its family reads it from config.json."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from npu_assets.base.errors import BuildError
from npu_assets.models.checkpoint_config import read_config
from npu_assets.models.families import FAMILIES
from npu_assets.models.families.family import Config, Family, Multipliers
from npu_assets.models.refusals import explain_refusal
from npu_assets.models.rope import Rope, read_ropes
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

    activation: Activation
    score_scale: float
    branch_scale: float
    sliding_window: int | None
    """A token sees this many positions, itself included."""
    rope: Rope | None

    def needs_sliding_mask(self, context_length: int) -> bool:
        """Tell whether the sliding window hides any position of a context of this length."""
        return self.sliding_window is not None and self.sliding_window < context_length


@dataclass(frozen=True)
class Decoder:
    """This describes a pre-norm decoder with grouped-query attention and a gated MLP."""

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
    def heads_per_kv_head(self) -> int:
        """The number of query heads that share a key and value head."""
        return self.heads // self.kv_heads

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """The numbers of outputs and inputs of each projection."""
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
        """The number of weights in one layer's projections."""
        return sum(rows * columns for rows, columns in self.shapes.values())


def _make_unsupported_error(path: Path, what: str, fix: str) -> BuildError:
    return BuildError(f"{path}: {what} is not supported by `source: local`. {fix}")


def _read_layer_specs(
    config: Config, path: Path, head_size: int, multipliers: Multipliers
) -> tuple[LayerSpec, ...]:
    family, window = FAMILIES[config["model_type"]], config.get("sliding_window")
    if (named := config.get(family.activation_key, "silu")) not in tuple(_ACTIVATIONS):
        fix = f"Only {', '.join(_ACTIVATIONS)} are."
        raise _make_unsupported_error(path, f"{family.activation_key} '{named}'", fix)
    ropes = read_ropes(config, head_size)
    if ropes[""].size != head_size and not family.partial_rotary:
        factor = ropes[""].settings["partial_rotary_factor"]
        heeding = ", ".join(name for name, other in FAMILIES.items() if other.partial_rotary)
        fix = f"partial_rotary_factor is supported only for {heeding}."
        raise _make_unsupported_error(path, f"partial_rotary_factor {factor}", fix)
    specs = []
    for index in range(config["num_hidden_layers"]):
        is_sliding = family.uses_sliding_window(config, index)
        if is_sliding and window is not None and (type(window) is not int or window < 1):
            raise ValueError(f"sliding_window is {window!r}")
        rope = ropes.get(SLIDING if is_sliding else "", ropes[""])
        spec = LayerSpec(
            activation=_ACTIVATIONS[named],
            score_scale=multipliers.scores or head_size**-0.5,
            branch_scale=multipliers.residual_branch,
            sliding_window=window if is_sliding else None,
            rope=rope if family.uses_rope(config, index) else None,
        )
        specs.append(spec)
    return tuple(specs)


def read_decoder(checkpoint: Path) -> Decoder:
    """Describe a checkpoint from its config.json alone."""
    path, config = checkpoint / "config.json", read_config(checkpoint)
    if refused := explain_refusal(config):
        raise _make_unsupported_error(path, *refused)
    family = FAMILIES[config["model_type"]]

    def count(key: str, default: int | None = None) -> int:
        value = default if config.get(key) is None else config[key]
        if type(value) is not int or value < 1:
            raise BuildError(f"{path}: {key} must be a positive whole number, not {value!r}.")
        return value

    hidden, heads = count("hidden_size"), count("num_attention_heads")
    kv_heads = count("num_key_value_heads", heads)
    head_size = count("head_dim", hidden // heads)
    if heads % kv_heads:
        raise BuildError(f"{path}: num_key_value_heads must divide num_attention_heads.")
    if head_size % 2:
        raise BuildError(f"{path}: rotary embeddings need an even head size, not {head_size}.")
    epsilon = config.get("rms_norm_eps", 1e-6)
    if type(epsilon) not in (int, float) or not 0 < epsilon < 1:
        raise BuildError(f"{path}: rms_norm_eps must lie between 0 and 1, not {epsilon!r}.")
    switched = (names for key, names in family.bias_switches.items() if config.get(key))
    if count("num_hidden_layers") > _MOST_LAYERS:
        raise _make_unsupported_error(
            path, f"a model of over {_MOST_LAYERS} layers", "Correct the number."
        )
    try:
        multipliers = family.multipliers(config)
        if not all(0 < value < math.inf for value in multipliers if value is not None):
            raise ValueError(f"they give {multipliers}")
        specs = _read_layer_specs(config, path, head_size, multipliers)
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise BuildError(
            f"{path}: its multipliers, windows or lists of layers are not valid ({error})."
            " Get the model's own config.json."
        ) from error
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
        embedding_scale=multipliers.embedding,
        logit_scale=multipliers.logits,
        specs=specs,
        config=config,
    )
