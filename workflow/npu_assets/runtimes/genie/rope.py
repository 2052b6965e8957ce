"""Genie computes the RoPE tables itself, so a checkpoint's settings are put into its words."""

import math
from collections.abc import Mapping
from typing import Any

from npu_assets.base.errors import BuildError
from npu_assets.models.rope import Rope, read_rope_settings
from npu_assets.models.tensors import Floats

NO_ROPE = {"type": "none"}
"""With no `positional-encoding` at all, Genie would look for the inputs of RoPE."""

_ORIGINAL = "original_max_position_embeddings"
_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL),
}


def _convert_longrope(
    rope: Mapping[str, Any], attention_factor: float, context: int
) -> dict[str, Any]:
    """Return LongRoPE's settings in Genie's form.

    One list of factors serves every context. Genie works the attention factor out from `factor`.
    """
    original = rope.get(_ORIGINAL) or rope["max_position_embeddings"]
    if attention_factor < 1:
        raise BuildError("Genie cannot scale long RoPE by an attention_factor under 1.")
    factors = rope["long_factor" if context > original else "short_factor"]
    stretch = float(f"{math.exp((attention_factor**2 - 1) * math.log(original)):.5g}")
    return {"factor": stretch, _ORIGINAL: original, "short_factor": factors, "long_factor": factors}


def _convert_yarn(rope: Mapping[str, Any], attention_factor: float, size: int) -> dict[str, Any]:
    """Genie multiplies `attn-factor` by YaRN's usual attention factor."""
    original = rope.get(_ORIGINAL) or rope["max_position_embeddings"]
    factor = rope["factor"] or rope["max_position_embeddings"] / original
    if factor <= 1 or not rope.get("truncate", True):
        raise BuildError("Genie's YaRN needs a factor over 1, and truncates its ramp.")
    ramp = {"beta_fast": rope.get("beta_fast") or 32, "beta_slow": rope.get("beta_slow") or 1}
    own = {
        "dim": size,
        "extrapolation_factor": 1.0,
        "attn_factor": round(attention_factor / _compute_yarn_attention_factor(factor), 6),
    }
    return {"factor": factor, _ORIGINAL: original, **ramp, **own}


def _compute_yarn_attention_factor(factor: float) -> float:
    return 1 + 0.1 * math.log(factor)


def to_genie(rope: Rope, context: int) -> dict[str, Any]:
    """Return RoPE settings as Genie's `positional-encoding`, or refuse what it cannot express."""
    encoding = _make_encoding(rope.settings, rope.tables(1)[0], context)
    return {"prefix": rope.prefix, **encoding} if rope.prefix else encoding


def _make_encoding(rope: Mapping[str, Any], cos: Floats, context: int) -> dict[str, Any]:
    kind = rope["rope_type"]
    if kind == "longrope":
        scaling = _convert_longrope(rope, float(cos[0, 0]), context)
    elif kind == "yarn":
        scaling = _convert_yarn(rope, float(cos[0, 0]), 2 * cos.shape[1])
    elif kind in _KEYS:
        scaling = {key: rope[key] for key in _KEYS[kind]}
    else:
        raise BuildError(
            f"Genie does not compute the RoPE scaling '{kind}' as the checkpoint does."
        )
    encoding = {"type": "rope", "rope-dim": cos.shape[1], "rope-theta": rope.get("rope_theta", 1e4)}
    worded = {key.replace("_", "-"): value for key, value in scaling.items()}
    kind = "yarnrope" if kind == "yarn" else kind
    return encoding | ({"rope-scaling": {"rope-type": kind, **worded}} if worded else {})


def from_genie(encoding: Mapping[str, Any]) -> Rope:
    """Return the RoPE settings that one of Genie's `positional-encoding` blocks stands for."""
    given = {"rope-theta": encoding["rope-theta"], **encoding.get("rope-scaling", {})}
    if given.get("rope-type") == "yarnrope":
        attention_factor = given["attn-factor"] * _compute_yarn_attention_factor(given["factor"])
        given |= {"rope-type": "yarn", "attention-factor": attention_factor}
    worded = {key.replace("-", "_"): value for key, value in given.items()}
    settings = read_rope_settings({"rope_parameters": worded})
    return Rope(settings, 2 * encoding["rope-dim"], encoding.get("prefix", ""))
