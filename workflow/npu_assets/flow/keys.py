"""Naming each result by a key: a digest of all that can change it, read from its own rule."""

from itertools import count, pairwise
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from npu_assets.base import files
from npu_assets.bundle.publish import is_stale
from npu_assets.flow.fingerprint import Fingerprints
from npu_assets.flow.pins import BUILD, Pinned

KEY = "[0-9a-f]{10}"
KEYED = re.compile(rf"\.?(?P<stem>.+-(?P<key>{KEY}))(?:[.@].*)?")
_WILDCARD = re.compile(r"\{(\w+)\}")


def _setting(recipe: Any, name: str) -> Any:
    if "/" in name:
        return _WILDCARD.sub(lambda found: getattr(recipe, found[1]), name)
    return attrgetter(name)(recipe)


def _convert(value: object, pinned: Callable[[Pinned], str]) -> Any:
    if isinstance(value, list):
        return [_convert(item, pinned) for item in value]
    return pinned(value) if isinstance(value, Pinned) else to_jsonable_python(value)


@dataclass(frozen=True)
class Call:
    """A rule's function, and the setting that each of its arguments comes from."""

    function: str
    arguments: Mapping[str, str]
    unkeyed: Mapping[str, str]
    also: Sequence[str]
    code: bool
    before: Callable[["Result"], None] | None

    @staticmethod
    def _values(recipe: Any, names: Mapping[str, str], pinned: Callable[[Pinned], str]) -> Any:
        values = {argument: _setting(recipe, setting) for argument, setting in names.items()}
        return {name: _convert(v, pinned) for name, v in values.items() if v is not None}

    def settings(self, recipe: Any) -> dict[str, Any]:
        names = {**self.arguments, **self.unkeyed}
        return dict(self._values(recipe, names, lambda pinned: str(pinned.path)))

    def identity(self, recipe: Any) -> list[Any]:
        groups = self.arguments, dict(zip(self.also, self.also, strict=True))
        return [self._values(recipe, names, attrgetter("sha256")) for names in groups]


@dataclass(frozen=True, eq=False)
class Result:
    """What one rule makes of one recipe."""

    step: str
    """Its folder under build/, which is named after the rule."""
    key: str
    pattern: str
    path: str
    """It still holds `{part}` if the rule makes parts."""
    recipe: Any = field(repr=False)
    call: Call = field(repr=False)
    needs: Sequence["Result"] = field(repr=False)
    words: str = ""

    @property
    def label(self) -> str:
        return self.path.split("/")[2].rpartition(f"-{self.key}")[0]

    @property
    def wildcards(self) -> dict[str, str]:
        pieces = _WILDCARD.split(self.pattern)
        regex = "".join(f"(?P<{p}>.+)" if i % 2 else re.escape(p) for i, p in enumerate(pieces))
        found = re.fullmatch(regex, self.path)
        assert found
        return found.groupdict()

    def upstream(self, seen: set[str] | None = None) -> Iterator["Result"]:
        """All that it is made from, earliest first, and then itself."""
        seen = set() if seen is None else seen
        if self.key not in seen:
            seen.add(self.key)
            for needed in self.needs:
                yield from needed.upstream(seen)
            yield self


@dataclass
class Asking:
    """Given to a rule's input functions in place of wildcards, to learn which results they name."""

    keys: "Keys"
    recipe: Any
    needs: list[Result] = field(default_factory=list)


def _word(value: Any) -> str:
    return re.sub(r"[^A-Za-z0-9_.+-]+", "_", str(getattr(value, "name", value)))[:60].lstrip(".")


def _stems(step: str) -> dict[str, str]:
    names = os.listdir(BUILD / step) if (BUILD / step).is_dir() else []  # noqa: PTH208
    return {found["key"]: found["stem"] for found in map(KEYED.fullmatch, names) if found}


def _current_edition(path: str) -> str:
    """Publishing again gives a new receipt, so a changed copy shows as a missing file."""
    editions = (Path(path.format(edition=number)) for number in count())
    last, new = next(pair for pair in pairwise(editions) if not pair[1].exists())
    return str(new if is_stale(last) else last)


class Keys:
    def __init__(self, code: Fingerprints, on_new: Callable[[Result], None] | None) -> None:
        self.results: dict[str, Result] = {}
        self._code, self._on_new = code, on_new
        self._stems, self._known = cache(_stems), dict[tuple[str, Any], Result]()

    def find(self, source: Any, recipe: Any) -> list[Result]:
        """`source` is a rule; a function from a recipe to sources; a list of sources; a source
        with another recipe, or with a list of them, as a pair; or nothing."""
        match source:
            case None | False:
                return []
            case list():
                return [result for item in source for result in self.find(item, recipe)]
            case (item, others):
                others = others if isinstance(others, list) else [others]
                return [result for other in others if other for result in self.find(item, other)]
        return self.find(source(recipe), recipe) if callable(source) else [self._of(source, recipe)]

    def _of(self, rule: Any, recipe: Any) -> Result:
        pattern = "".join(rule.output[0])
        if (pattern, recipe) not in self._known:
            asking, call = Asking(self, recipe), rule.params.call.call
            named = {}
            for name, function in rule.input.items():
                first = len(asking.needs)
                function(asking)
                named[name] = [needed.key for needed in asking.needs[first:]]
            step = pattern.split("/")[1]
            code = call.code and [call.function, self._code.of(call.function)]
            inputs = {name: keys for name, keys in named.items() if keys}
            key = files.digest([step, code, call.identity(recipe), inputs])[:10]
            if key not in self.results:
                path, words = self._path(step, pattern, key, recipe), rule.rule.docstring or ""
                result = Result(step, key, pattern, path, recipe, call, asking.needs, words)
                self.results[key] = result
                if self._on_new:
                    self._on_new(result)
            self._known[pattern, recipe] = self.results[key]
        return self._known[pattern, recipe]

    def _path(self, step: str, pattern: str, key: str, recipe: Any) -> str:
        """The label is for people. A result that lies under another label is taken as it is."""
        label, _, rest = pattern.split("/", 2)[2].partition("{key}")
        stem = _WILDCARD.sub(lambda name: _word(getattr(recipe, name[1])) or "_", label) + key
        path = f"{BUILD}/{step}/{self._stems(step).get(key, stem)}{rest}"
        return _current_edition(path) if "{edition}" in path else path
