"""What was computed from a file is remembered for as long as the file is untouched."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from npu_assets.base import files
from npu_assets.base.errors import BuildError

T = TypeVar("T")

_CLOCK_TICK_NS = 2_000_000_000  # the coarsest file times in use; a younger file could change unseen


class StatCache:
    """This cache lies on disk, and is keyed by each file's size, times and inode."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._changed = False
        self._known: dict[str, Any] = {}
        self._young: dict[str, Any] = {}
        """Trusted for this run only."""
        with suppress(BuildError):
            self._known = files.read_json(path)

    def get(self, path: Path, compute: Callable[[Path], T]) -> T:
        """Return `compute(path)`, which must give JSON data."""
        name = f"{compute.__name__}:{path.absolute()}"
        signature = files.signature(path)
        match self._young.get(name) or self._known.get(name):
            case [known, value] if known == signature:
                return cast(T, value)
        settled = time.time_ns() - path.stat().st_ctime_ns > _CLOCK_TICK_NS
        result = compute(path)
        if settled:
            self._known[name] = [signature, result]
            self._changed = True
        else:
            self._young[name] = [signature, result]
        return result

    def save(self) -> None:
        """Write the cache back if it has changed. A failure to do so costs only time."""
        if self._changed:
            with suppress(OSError):
                files.write_json(self._path, self._known)
            self._changed = False
