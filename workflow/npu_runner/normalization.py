"""GenAI skips a tokenizer's Unicode normalisation, so a program applies it to each prompt."""

import re
import unicodedata
from collections.abc import Mapping
from typing import Any


def normalize(text: str, normalization: Mapping[str, Any] | None) -> str:
    """Apply the `unicode_normalization` of a bundle's tokenizer_config.json, if it has one."""
    if not normalization:
        return text
    form, verbatim = normalization["form"], normalization["verbatim"]
    parts = re.split(f"({'|'.join(map(re.escape, verbatim))})", text) if verbatim else [text]
    return "".join(p if p in verbatim else unicodedata.normalize(form, p) for p in parts)
