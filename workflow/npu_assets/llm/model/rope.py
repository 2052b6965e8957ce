"""Rotary position tables from a Hugging Face config.json, for any source of binaries."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npu_assets.base.errors import BuildError

Frequencies = NDArray[np.float64]
Settings = Mapping[str, Any]
Scaled = tuple[Frequencies, float]

_ORIGINAL = "original_max_position_embeddings"


def _default(frequencies: Frequencies, rope: Settings, length: int) -> Scaled:
    return frequencies, 1.0


def _linear(frequencies: Frequencies, rope: Settings, length: int) -> Scaled:
    return frequencies / rope["factor"], 1.0


def _llama3(frequencies: Frequencies, rope: Settings, length: int) -> Scaled:
    turns = frequencies * rope[_ORIGINAL] / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns > high
    return frequencies * (kept + (1 - kept) / rope["factor"]), 1.0


def _longrope(frequencies: Frequencies, rope: Settings, length: int) -> Scaled:
    """Cached keys cannot be turned again, so one set of factors serves the whole context."""
    original = rope.get(_ORIGINAL) or rope["max_position_embeddings"]
    key = "long_factor" if length > original else "short_factor"
    if len(rope[key]) != len(frequencies):
        raise ValueError(f"{key} has {len(rope[key])} entries, not {len(frequencies)}")
    stretch = rope.get("factor") or rope["max_position_embeddings"] / original
    usual = math.sqrt(1 + math.log(stretch) / math.log(original)) if stretch > 1 else 1.0
    return frequencies / np.array(rope[key], np.float64), rope.get("attention_factor") or usual


_SCALINGS: dict[str, Callable[[Frequencies, Settings, int], Scaled]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "longrope": _longrope,
}


def rope_settings(config: Settings) -> dict[str, Any]:
    """All that config.json says of RoPE, in either of its forms, with the kind as `rope_type`."""
    shared = ("rope_theta", "partial_rotary_factor", "max_position_embeddings", _ORIGINAL)
    own = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if not isinstance(own, dict) or any(isinstance(value, dict) for value in own.values()):
        raise BuildError("config.json: RoPE settings that differ by layer are not supported.")
    rope = {**{key: config[key] for key in shared if config.get(key) is not None}, **own}
    if rope.get("partial_rotary_factor", 1) != 1:
        raise BuildError(
            f"config.json: partial_rotary_factor {rope['partial_rotary_factor']} is not supported. "
            "Use a model that rotates the whole of each head."
        )
    kind = str(rope.get("rope_type") or rope.get("type") or "default")
    return rope | {"rope_type": "longrope" if kind == "su" else kind}


def rope_tables(
    config: Settings, head_size: int, length: int
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Cosines and sines, each [length, head_size / 2], times any attention factor."""
    rope = rope_settings(config)
    kind = rope["rope_type"]
    if kind not in _SCALINGS:
        raise BuildError(
            f"config.json: RoPE scaling '{kind}' is not supported. "
            f"Use a checkpoint with one of: {', '.join(_SCALINGS)}."
        )
    try:
        with np.errstate(divide="raise", invalid="raise", over="raise"):
            theta = float(rope.get("rope_theta", 10000))
            plain = np.array([math.pow(theta, -i / head_size) for i in range(0, head_size, 2)])
            frequencies, gain = _SCALINGS[kind](plain, rope, length)
            # NumPy has no vector kernel for a complex exponential, so every CPU gives the same.
            turned = np.exp(1j * np.outer(np.arange(length), frequencies))
            return (turned.real * gain).astype(np.float32), (turned.imag * gain).astype(np.float32)
    except KeyError as error:
        raise BuildError(f"config.json: RoPE scaling '{kind}' needs the key {error}.") from error
    except (TypeError, ValueError, ArithmeticError) as error:
        raise BuildError(f"config.json: the RoPE settings are not valid ({error}).") from error
