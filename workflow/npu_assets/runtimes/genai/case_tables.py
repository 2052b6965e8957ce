"""Unicode's rules of case, as strings that a template can search with `split`."""

from collections.abc import Callable
from functools import cache
from itertools import chain

# No other plane has a character that has case, or that the rule for a final sigma skips.
_CODE_POINTS = (range(0xD800), range(0xE000, 0x20000), range(0xE0000, 0xE1000))


def _is_ignorable(char: str) -> bool:
    """Such a character, like an apostrophe, does not decide whether a sigma ends its word."""
    sigma = "a\N{GREEK CAPITAL LETTER SIGMA}"
    return f"{sigma}{char}".lower()[1] != f"{sigma}{char}a".lower()[1]


@cache
def make_case_tables() -> dict[str, str]:
    """Return three mappings, with entries such as `|aA;`, and two sets of characters."""
    chars = list(map(chr, chain(*_CODE_POINTS)))
    cased = [char for char in chars if char.islower() or char.isupper() or char.istitle()]

    def list_changes(change: Callable[[str], str]) -> str:
        return "".join(f"|{char}{change(char)};" for char in cased if change(char) != char)

    return {
        "capital": list_changes(str.upper),
        "small": list_changes(str.lower),
        "initial": list_changes(str.title),
        "cased": "".join(cased),
        "ignorable": "".join(filter(_is_ignorable, chars)),
    }
