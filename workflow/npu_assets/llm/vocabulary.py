"""A checkpoint's own tokenizer, read by the library that `transformers` reads it with."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from npu_assets.base import files
from npu_assets.base.errors import BuildError

ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")


def own_tokenizer(folder: Path) -> tokenizers.Tokenizer:
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # the library raises nothing narrower
        raise BuildError(
            f"The library `tokenizers` cannot read tokenizer.json: {error}."
        ) from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def content_of(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """Those that tokenizer_config.json names, such as bos_token."""
    return {role: content_of(settings[role]) for role in ROLES if settings.get(role)}


def opening_ids(folder: Path) -> list[int]:
    """The ids that the tokenizer puts before plain text."""
    try:
        tokenizer = own_tokenizer(folder)
    except BuildError:  # GenAI may still read it, and the structure level says so
        return []
    marked = tokenizer.encode("a")
    if opening := marked.ids[: [*marked.special_tokens_mask, 0].index(0)]:
        return list(opening)
    settings = files.read_json(folder / "tokenizer_config.json")
    bos = tokenizer.token_to_id(special_tokens(settings).get("bos_token", ""))
    return [bos] if settings.get("add_bos_token") and bos is not None else []
