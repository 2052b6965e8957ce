"""A prelude defines the variables and functions that a chat template needs and GenAI lacks.

The macros work in Jinja too. They tell the engines apart by the length of "é": in GenAI a string is
a row of UTF-8 bytes.
"""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from npu_assets.runtimes.genai.case_tables import make_case_tables
from npu_assets.text.chat_template import WHITE_SPACE

CASE_METHODS = ("upper", "lower", "capitalize", "title")
AFFIX_METHODS = ("replace", "removeprefix", "removesuffix", "join")
"""Each method of these two groups has a macro, `<method>_text`, that takes the string first."""
FILTERS = {
    "upper": ("", "upper_text(SUBJECT)"),
    "lower": ("", "lower_text(SUBJECT)"),
    "capitalize": ("", "capitalize_text(SUBJECT)"),
    "title": ("", "case_walk(SUBJECT, 'capital', 'small', 'spaced')"),
    "replace": (", old, new, count=none", "replace_text(SUBJECT, old ~ '', new ~ '', count)"),
}
"""GenAI looks a filter up among the variables, so a macro can stand in. Jinja keeps its own."""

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


def _define_filter(name: str) -> str:
    parameters, body = FILTERS[name]
    body = body.replace("SUBJECT", "('None' if filtered is none else filtered ~ '')")
    return f"{{% macro {name}(filtered{parameters}) %}}{{{{ {body} }}}}{{% endmacro %}}"


def _write_string_macros(body: str) -> Iterator[str]:
    used = re.findall(r"""(?:\|\s*|\bmap\("|%- filter )(?=(\w+))""", body)
    filters = [_define_filter(name) for name in FILTERS if name in used]
    words = set(re.findall(r"\w+", " ".join([body, *filters])))
    if words & {"case_walk", *(f"{method}_text" for method in CASE_METHODS)}:
        tables = ", ".join(f"'{name}': {quote(text)}" for name, text in make_case_tables().items())
        yield f"{{% set case_tables = {{{tables}}} %}}"
        yield _read_macros("case")
    if words & {f"{method}_text" for method in AFFIX_METHODS}:
        yield _read_macros("affixes")
    yield from filters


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
    # The tables of case come first: GenAI parses a tag the slower, the more text follows it.
    return "".join([*_write_string_macros(body), *parts])
