"""Throwing out cached results that are not as they were made, so that they are made again."""

from collections.abc import Iterable
from pathlib import Path

from npu_assets.base import files, progress
from npu_assets.base.seal import hashes_of, read_seal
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

    def _is_whole(self, made: Path) -> bool:
        try:
            return hashes_of(made, self._sha256) == read_seal(made)
        except OSError:
            return False

    def discard_damaged(self, wanted: Iterable[Result]) -> None:
        """Look at all that `wanted` is made from."""
        found = [result for last in wanted for result in last.upstream(self._seen)]
        outputs = [output for r in found if r.settings.sealed for output in r.outputs()]
        for output in [o for o in outputs if not self._is_whole(result_of(o))]:
            progress.say(f"{result_of(output)} is damaged, and is made again.")
            files.discard(result_of(output))
            files.discard(output)
