"""RoPE tables from a Hugging Face config.json, for any source of binaries."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npu_assets.base.errors import BuildError
from npu_assets.qnn.tensor_names import SLIDING

Frequencies = NDArray[np.float64]
Settings = Mapping[str, Any]
Scaled = tuple[Frequencies, float]
Tables = tuple[NDArray[np.float32], NDArray[np.float32]]

_ORIGINAL = "original_max_position_embeddings"


def _scale_default(frequencies: Frequencies, rope: Settings, length: int) -> Scaled:
    return frequencies, 1.0


def _scale_linear(frequencies: Frequencies, rope: Settings, length: int) -> Scaled:
    return frequencies / rope["factor"], 1.0


def _scale_llama3(frequencies: Frequencies, rope: Settings, length: int) -> Scaled:
    cycles = frequencies * rope[_ORIGINAL] / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.clip((cycles - low) / (high - low), 0, 1) if high > low else cycles > high
    return frequencies * (kept + (1 - kept) / rope["factor"]), 1.0


def _scale_longrope(frequencies: Frequencies, rope: Settings, length: int) -> Scaled:
    """Cached keys cannot be rotated again, so one set of factors serves the whole context."""
    original = rope.get(_ORIGINAL) or rope["max_position_embeddings"]
    key = "long_factor" if length > original else "short_factor"
    if len(rope[key]) != len(frequencies):
        raise ValueError(f"{key} has {len(rope[key])} entries, not {len(frequencies)}")
    stretch = rope.get("factor") or rope["max_position_embeddings"] / original
    usual = math.sqrt(1 + math.log(stretch) / math.log(original)) if stretch > 1 else 1.0
    return frequencies / np.array(rope[key], np.float64), rope.get("attention_factor") or usual


def _scale_yarn(frequencies: Frequencies, rope: Settings, length: int) -> Scaled:
    """Slow channels are slowed by the factor, fast ones kept, and a ramp lies between."""
    count, original = len(frequencies), rope.get(_ORIGINAL) or rope["max_position_embeddings"]
    factor = rope["factor"] or rope["max_position_embeddings"] / original

    def channel_of(cycles: float) -> float:
        return count * math.log(original / (2 * math.pi * cycles), rope.get("rope_theta", 10000))

    def attention_factor(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = channel_of(rope.get("beta_fast") or 32), channel_of(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * count - 1)
    slowed = np.clip((np.arange(count) - first) / (last - first or 0.001), 0, 1)
    weights = rope.get("mscale"), rope.get("mscale_all_dim")
    usual = attention_factor(1)
    if all(weights):
        usual = attention_factor(rope["mscale"]) / attention_factor(rope["mscale_all_dim"])
    return frequencies * (1 - slowed + slowed / factor), rope.get("attention_factor") or usual


_SCALINGS: dict[str, Callable[[Frequencies, Settings, int], Scaled]] = {
    "default": _scale_default,
    "linear": _scale_linear,
    "llama3": _scale_llama3,
    "longrope": _scale_longrope,
    "yarn": _scale_yarn,
}


def _read_for_layer_type(config: Settings, kind: str) -> dict[str, Any]:
    """Return the RoPE settings of one of `layer_types`, in either of config.json's forms."""
    given, scaling = config.get("rope_parameters") or {}, config.get("rope_scaling") or {}
    if not (isinstance(given, dict) and isinstance(scaling, dict)):
        raise BuildError("config.json: the RoPE settings are not a mapping. Get the model's own.")
    if "rope_local_base_freq" not in config:
        if any(isinstance(value, dict) for value in (scaling or given).values()):
            raise BuildError(
                "config.json: RoPE that differs by layer is supported for Gemma 3 only."
            )
        return scaling or given
    if kind == "sliding_attention":
        return {"rope_theta": config["rope_local_base_freq"], **(given.get(kind) or {})}
    return {**(given.get(kind) or {}), **scaling}


def read_rope_settings(config: Settings, kind: str = "full_attention") -> dict[str, Any]:
    """Return all that config.json says of RoPE, with its kind as `rope_type`."""
    shared = ("rope_theta", "partial_rotary_factor", "max_position_embeddings")
    rope = {key: config[key] for key in shared if config.get(key) is not None}
    rope |= _read_for_layer_type(config, kind)
    if config.get(_ORIGINAL):
        rope[_ORIGINAL] = config[_ORIGINAL]
    named = str(rope.get("rope_type") or rope.get("type") or "default")
    is_long = named == "su" or (named == "yarn" and "long_factor" in rope)  # Phi's earlier names
    return rope | {"rope_type": "longrope" if is_long else named}


@dataclass(frozen=True)
class Rope:
    """This is one rotary position embedding, with any scaling for long contexts."""

    settings: Settings
    size: int
    """RoPE is applied to this many channels of a head, from its first on."""
    prefix: str = ""
    """The graph inputs that take its tables have this prefix."""

    def tables(self, length: int) -> Tables:
        """Return the cosines and sines, each [length, size / 2], times any attention factor."""
        return _compute_tables(self.settings, self.size, length)


def read_ropes(config: Settings, head_size: int) -> dict[str, Rope]:
    """Return the model's RoPE, and that of its sliding-window layers if it differs, by prefix."""
    found: dict[str, Rope] = {}
    for prefix, kind in (("", "full_attention"), (SLIDING, "sliding_attention")):
        settings = read_rope_settings(config, kind)
        share = settings.get("partial_rotary_factor", 1)
        if type(share) not in (int, float) or not 0 < share <= 1 or int(head_size * share) % 2:
            raise BuildError(
                f"config.json: partial_rotary_factor {share!r} gives no whole pairs of channels."
            )
        if not found or settings != found[""].settings:
            found[prefix] = Rope(settings, int(head_size * share), prefix)
    return found


def rope_tables(config: Settings, head_size: int, length: int) -> Tables:
    """Return the tables of the layers that attend to the whole context."""
    return read_ropes(config, head_size)[""].tables(length)


def _compute_tables(rope: Settings, head_size: int, length: int) -> Tables:
    kind = rope["rope_type"]
    if kind not in _SCALINGS:
        raise BuildError(
            f"config.json: RoPE scaling '{kind}' is not supported. "
            f"Use a checkpoint with one of: {', '.join(_SCALINGS)}."
        )
    try:
        with np.errstate(divide="raise", invalid="raise", over="raise"):
            theta = float(rope.get("rope_theta", 10000))
            if not 0 < theta < math.inf:
                raise ValueError(f"rope_theta is {theta}")
            plain = np.array([math.pow(theta, -i / head_size) for i in range(0, head_size, 2)])
            frequencies, factor = _SCALINGS[kind](plain, rope, length)
            # NumPy has no vector kernel for a complex exponential, so every CPU gives the same.
            phases = np.exp(1j * np.outer(np.arange(length), frequencies))
            cos, sin = phases.real * factor, phases.imag * factor
            return cos.astype(np.float32), sin.astype(np.float32)
    except KeyError as error:
        raise BuildError(f"config.json: RoPE scaling '{kind}' needs the key {error}.") from error
    except (TypeError, ValueError, ArithmeticError) as error:
        raise BuildError(f"config.json: the RoPE settings are not valid ({error}).") from error
