"""Throwing out cached results that are not as they were made, so that they are made again."""

from collections.abc import Iterable
from itertools import count
from pathlib import Path

from npu_assets.base import files, progress
from npu_assets.base.seal import hashes_of, read_seal, write_seal
from npu_assets.flow.keys import Result
from npu_assets.flow.runner import result_of
from npu_assets.flow.statcache import StatCache


class Inspector:
    def __init__(self, stats: StatCache) -> None:
        self._stats, self._seen = stats, set[str]()
        self._by_signature: dict[tuple[int, ...], str] = {}
        """Results share their large files by hard links."""

    def _sha256(self, path: Path) -> str:
        signature = tuple(files.signature(path))
        if signature not in self._by_signature:
            self._by_signature[signature] = self._stats.get(path, files.sha256)
        return self._by_signature[signature]

    def _is_whole(self, output: Path) -> bool:
        """What a service gave is costly, so it is trusted at first sight, and may gain files."""
        made = result_of(output)
        try:
            found, sealed = hashes_of(made, self._sha256), read_seal(made)
        except OSError:
            return False
        if made == output:
            return found == sealed
        if sealed is None:
            write_seal(made, found)
        return (sealed or {}).items() <= found.items()

    def discard_damaged(self, wanted: Iterable[Result]) -> list[Result]:
        """Look at all that `wanted` is made from, and return what must be made again."""
        found = [result for last in wanted for result in last.upstream(self._seen)]
        outputs = {output: r for r in found if r.settings.sealed for output in r.outputs()}
        damaged = [output for output in outputs if not self._is_whole(output)]
        for output in damaged:
            made, kept = result_of(output), ""
            if made != output:  # the service may not have it any more
                places = (made.with_name(f"damaged-{number}") for number in count(1))
                kept = f" It stays in {made.rename(next(p for p in places if not p.exists()))}."
            progress.say(f"{made} is damaged, and is made again.{kept}")
            files.discard(output)
        return [outputs[output] for output in damaged]
