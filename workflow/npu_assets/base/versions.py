"""Reading the version numbers that SDKs, devices and services report."""

import re

from packaging.version import VERSION_PATTERN, Version

_LEADING_VERSION = re.compile(VERSION_PATTERN, re.VERBOSE | re.IGNORECASE)


def parse_release(text: str) -> tuple[int, ...]:
    """Return up to three numbers of the version that `text` starts with, or none if it has none.

    Anything may follow the version, as in the SDK build id "v2.45.0.260326154327_18342".
    """
    found = _LEADING_VERSION.match(text)
    return Version(found[0]).release[:3] if found else ()
