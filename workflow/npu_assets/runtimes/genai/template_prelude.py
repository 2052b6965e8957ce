"""A prelude defines the variables and functions that a chat template needs and GenAI lacks.

The macros work in Jinja too. They tell the engines apart by the length of "é": in GenAI a string is
a row of UTF-8 bytes.
"""

import re
from collections.abc import Mapping
from pathlib import Path

from npu_assets.text.chat_template import WHITE_SPACE

_GIVEN_BY_GENAI = ("bos_token", "eos_token")
_LEAD_BYTES = (
    [lead << 6 for lead in range(2, 32)],
    [0x800, *(lead << 12 for lead in range(1, 16))],
    [0x10000, *(lead << 18 for lead in range(1, 5))],
)
"""For characters of two, three and four bytes: one character for each first byte, in order."""


def quote(text: str) -> str:
    """Write `text` as a string literal that both engines read alike."""
    escaped = re.sub(r'[\\"]', r"\\\g<0>", text).replace("\n", "\\n").replace("\r", "\\r")
    return f'"{escaped}"'


def _read_macros(group: str) -> str:
    source = Path(__file__).with_suffix(f".{group}.j2").read_text("utf-8")
    leads = ", ".join(quote("".join(map(chr, codes))) for codes in _LEAD_BYTES)
    source = re.sub(r"([%}#]\})\s+(?=\{[%{#]|\Z)", r"\1", source)
    source = source.replace("WHITE_SPACE", quote(WHITE_SPACE)).replace("LEAD_BYTES", f"[{leads}]")
    return source.replace("TRAIL_BYTES", quote("".join(map(chr, range(0x80, 0xC0)))))


def write_prelude(body: str, tokens: Mapping[str, str]) -> str:
    """Return the definitions that the rewritten template `body` needs. It may need none."""
    words = set(re.findall(r"\w+", body))
    parts = [
        f"{{% if {name} is not defined %}}{{% set {name} = none %}}{{% endif %}}"
        for name in ("tools", "documents")
        if name in words
    ]
    for name, text in tokens.items():
        if name in words and name not in _GIVEN_BY_GENAI:
            parts.append(f"{{% set {name} = {quote(text)} %}}")
    for name in _GIVEN_BY_GENAI:
        if name in words and name not in tokens:  # GenAI would give an empty string
            parts.append(f"{{% set {name} = no_such_token %}}")
    if words & {"trim", "strip_text"}:
        parts.append(_read_macros("strip"))
    if "to_json" in words:
        parts.append(_read_macros("json"))
    return "".join(parts)
