"""The one exception that reaches users, and helpers for wording it."""

import difflib
import errno
from collections.abc import Iterable

DISK_FULL = "The disk is full. Free some space (`npu-assets prune` can), then run again."


class BuildError(Exception):
    """This is a fault that the user can act on. The message names the cause and the fix."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the closest choice, or "" when none is close."""
    by_folded = {choice.casefold(): choice for choice in choices}
    close = difflib.get_close_matches(word.casefold(), by_folded, n=1)
    return f" Did you mean '{by_folded[close[0]]}'?" if close else ""


def explain(error: BuildError | OSError | MemoryError) -> str:
    """Word an error that is no fault of this program's, for someone who will see no traceback."""
    if isinstance(error, MemoryError):
        return "Out of memory. Close other programs or lower --cores, then run again."
    if isinstance(error, BuildError):
        return str(error)
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return DISK_FULL
    return f"{error.filename}: {error.strerror}." if error.filename else f"{error}."
