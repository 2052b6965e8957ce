"""Cached results that no longer match their hashes are thrown out, to be made again."""

from collections.abc import Iterable
from itertools import count
from pathlib import Path

from npu_assets.base import files, progress
from npu_assets.base.seal import hash_files, read_seal, write_seal
from npu_assets.flow.keys import Result
from npu_assets.flow.runner import locate_result
from npu_assets.flow.statcache import StatCache


class IntegrityCheck:
    """This compares cached results with their seals, once for each result in a run."""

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
        made = locate_result(output)
        try:
            found, sealed = hash_files(made, self._sha256), read_seal(made)
        except OSError:
            return False
        if made == output:
            return found == sealed
        if sealed is None:
            write_seal(made, found)
        return (sealed or {}).items() <= found.items()

    def discard_damaged(self, wanted: Iterable[Result]) -> list[Result]:
        """Look at all that `wanted` is made from, and return what must be made again."""
        found = [result for last in wanted for result in last.walk_upstream(self._seen)]
        sealed = (result for result in found if result.settings.sealed)
        outputs = {output: result for result in sealed for output in result.list_outputs()}
        damaged = [output for output in outputs if not self._is_whole(output)]
        for output in damaged:
            made, kept = locate_result(output), ""
            if made != output:  # the service may not have it any more
                places = (made.with_name(f"damaged-{number}") for number in count(1))
                aside = next(place for place in places if not place.exists())
                made.rename(aside)
                kept = f" It stays in {aside}."
            progress.say(f"{made} is damaged, and is made again.{kept}")
            files.discard(output)
        return [outputs[output] for output in damaged]
