"""A checkpoint's own tokenizer, read by the library that `transformers` reads it with."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tokenizers

from npu_assets.base import files
from npu_assets.base.errors import BuildError

ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
NORMALIZATION = "unicode_normalization"
"""In a bundle's tokenizer_config.json: what a program does to a prompt, since GenAI does not.

`form` is the normal form, such as NFC. `verbatim` lists the added tokens that it would change,
which the tokenizer finds before it normalises.
"""

_UNICODE_FORMS = ("NFC", "NFD", "NFKC", "NFKD")


def load_saved_tokenizer(folder: Path) -> tokenizers.Tokenizer:
    """Load tokenizer.json as it is, with any truncation and padding that it was saved with."""
    try:
        return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # the library raises nothing narrower
        raise BuildError(
            f"tokenizer.json is damaged: the library `tokenizers` cannot read it ({error}). Get a"
            " whole copy."
        ) from error


def load_tokenizer(folder: Path) -> tokenizers.Tokenizer:
    """Load a bundle's tokenizer.json, to encode whole texts with."""
    tokenizer = load_saved_tokenizer(folder)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def get_token_text(token: Any) -> Any:
    """Return a token's text, whether a config gives it as a string or as an object."""
    return token.get("content") if isinstance(token, dict) else token


def get_special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the tokens that tokenizer_config.json names, which a chat template gets by name."""
    names = dict.fromkeys([*ROLES, *(key for key in settings if key.endswith("_token"))])
    extra = settings.get("extra_special_tokens")
    found = {name: settings.get(name) for name in names} | (
        extra if isinstance(extra, dict) else {}
    )
    contents = {name: get_token_text(token) for name, token in found.items()}
    return {name: text for name, text in contents.items() if text and isinstance(text, str)}


def _flatten_normalizer(step: Mapping[str, Any] | None) -> Iterator[str]:
    if step and step["type"] == "Sequence":
        for inner in step["normalizers"]:
            yield from _flatten_normalizer(inner)
    elif step:
        yield step["type"]


def find_unicode_form(normalizer: Mapping[str, Any] | None) -> str | None:
    """Return the one Unicode normal form that tokenizer.json's `normalizer` amounts to, if any."""
    forms = [kind for kind in _flatten_normalizer(normalizer) if kind in _UNICODE_FORMS]
    if not forms:
        return None
    family = "NFK" if any("K" in form for form in forms) else "NF"
    return family + forms[-1][-1]


def find_wrapping_ids(tokenizer: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """Return the ids that the tokenizer's post-processor puts before plain text, and after it."""
    marked = tokenizer.encode("a")
    own = [at for at, is_added in enumerate(marked.special_tokens_mask) if not is_added]
    if not own:
        return list(marked.ids), []
    return marked.ids[: own[0]], marked.ids[own[-1] + 1 :]


def read_opening_ids(folder: Path) -> list[int]:
    """Return the ids that the tokenizer puts before plain text."""
    try:
        tokenizer = load_tokenizer(folder)
    except BuildError:  # GenAI may still read it, and the structure level says so
        return []
    if opening := find_wrapping_ids(tokenizer)[0]:
        return opening
    settings = files.read_json(folder / "tokenizer_config.json")
    bos = tokenizer.token_to_id(get_special_tokens(settings).get("bos_token", ""))
    return [bos] if settings.get("add_bos_token") and bos is not None else []
