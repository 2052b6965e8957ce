"""The twin is held to the float model on other scripts, emoji and repeats, each by itself.

Activation ranges are static, so a build can be right on English prose and clip on anything else.
A mean over all texts would hide that.
"""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from npu_assets.base import files
from npu_assets.base.progress import track
from npu_assets.bundle.results import Check, judge
from npu_assets.llm.divergence import kl_divergence
from npu_assets.text.calibration_tokens import encode_repeat
from npu_assets.text.tokenizer import Tokenizer
from npu_assets.validate.clipping import Clipping
from npu_runner.sessions.genai import Model
from npu_runner.sessions.interface import Logits

_TEXT_TOKENS = 96
_REPEAT_TOKENS = 128
_ROLE_TOKENS = 8  # a long system prompt would dilute each text's mean
# A repeat's positions are much alike, so its mean KL varies as widely as a single position's does.
_REPEAT_LIMIT_FACTOR = 3
_FEWEST_FOLLOWED_COPIES = 12  # fewer say too little about a repeat to excuse the rest of it


def _read_kinds() -> dict[str, Any]:
    return files.read_json(Path(__file__).with_suffix(".json"))


def _encode_message_opening(tokenizer: Tokenizer) -> list[int]:
    """Return the last few tokens before a user's first words, after the chat's first token."""
    pairs = zip(tokenizer.ask("Hello."), tokenizer.ask("Why?"), strict=False)
    shared = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
    return shared[:1] + shared[1:][-_ROLE_TOKENS:]


def encode_text_kinds(
    tokenizer: Tokenizer, max_tokens: int, *, only_chats: bool = False
) -> dict[str, list[int]]:
    """Return the tokens of each built-in kind of text. None of them is calibrated on.

    A tokenizer with no byte fallback drops a script that it lacks, and that text is left out.

    For a model that takes `only_chats`, each text is a user's message. Outside a chat SmolVLM is
    chaotic: rounding one activation to 16 bits moves it by KL 0.17.
    """
    opening = _encode_message_opening(tokenizer) if only_chats else tokenizer.opening
    kinds = _read_kinds()
    runs = {name: tokenizer.encode(text)[:_TEXT_TOKENS] for name, text in kinds["texts"].items()}
    for name, repeat in kinds["repeats"].items():
        runs[name] = encode_repeat(tokenizer, **repeat, length=_REPEAT_TOKENS)
    return {name: (opening + run)[:max_tokens] for name, run in runs.items() if run}


def _count_stable_positions(repeat: Sequence[int], float_logits: Logits) -> int:
    """Count the positions before the float model stops predicting the repeated token.

    From there on, copies of the token stand on the edge of becoming attention sinks. Any error tips
    them either way. A model that hardly follows the repeat has not broken off, so all count.
    """
    first_copy = repeat.index(repeat[-1])
    follows = float_logits.argmax(axis=1) == repeat[-1]
    picked_up = first_copy + int(follows[first_copy:].argmax())
    followed = int(np.cumprod(follows[picked_up:]).sum())
    return picked_up + followed if followed >= _FEWEST_FOLLOWED_COPIES else len(repeat)


def check_text_kinds(
    twin: Model,
    texts: Mapping[str, list[int]],
    float_logits: Mapping[str, Logits],
    clipping: Mapping[str, Clipping],
    max_kl: float,
) -> Check:
    """Fail if the twin's mean KL divergence from the float model is too high on any text.

    A repeat that misses its limit only after the float model has broken down gets a warning.
    """
    repeat_limits = dict.fromkeys(_read_kinds()["repeats"], _REPEAT_LIMIT_FACTOR * max_kl)
    kinds: dict[str, dict[str, float]] = {}
    for name in track(list(texts), "Scoring other kinds of text"):
        kl = kl_divergence(float_logits[name], twin.start().score(texts[name]))
        limit = repeat_limits.get(name, max_kl)
        kinds[name] = {
            "positions": len(kl),
            "kl": float(kl.mean()),
            "max_kl": limit,
            "clipped": clipping[name].count,
        }
        if name in repeat_limits and kl.mean() > limit:
            stable = _count_stable_positions(texts[name], float_logits[name])
            kinds[name] |= {"stable_positions": stable, "stable_kl": float(kl[:stable].mean())}

    def describe(name: str) -> str:
        return "{kl:.4f} on {name} (limit {max_kl:.3g})".format(name=name, **kinds[name])

    def excuse(name: str) -> str:
        return (
            "Mean KL is {found}, but the float model itself follows that repeat for only"
            " {stable_positions} of its {positions} positions. On those it is {stable_kl:.4f}."
        ).format(found=describe(name), **kinds[name])

    missed = [name for name, kind in kinds.items() if not kind["kl"] <= kind["max_kl"]]
    excused = [n for n in missed if kinds[n].get("stable_kl", np.inf) <= kinds[n]["max_kl"]]
    over = [describe(name) for name in missed if name not in excused]
    fault = (
        f"Mean KL is {', '.join(over)}. Add such text to `calibration`, or use more bits. If your"
        " users never write it, raise validation.max_text_kind_kl."
    )
    worst = describe(max(kinds, key=lambda name: kinds[name]["kl"]))
    success = (
        f"In {len(kinds)} texts of other scripts, emoji and repeats, mean KL is at most {worst}."
    )
    check = judge("text_kinds", "twin", [fault] if over else [], success, metrics={"kinds": kinds})
    if excused and not over:
        check.status = "warning"
        check.detail = " ".join([*map(excuse, excused), "The other texts are within their limits."])
    return check
