"""Naming each result by a key: a digest of all that can change it, read from its own rule."""

import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from glob import escape
from itertools import count, pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from npu_assets.base import files
from npu_assets.bundle.publish import is_stale
from npu_assets.flow.fingerprint import Fingerprints
from npu_assets.flow.pinned import Pinned
from npu_assets.flow.pins import BUILD
from npu_assets.flow.runner import result_of

_PYTHON = shlex.quote(sys.executable).replace("{", "{{").replace("}", "}}")
_LAUNCHER = _PYTHON + " -P -m npu_assets step --output {output:q} --log {log:q} "
KEY = "[0-9a-f]{10}"
KEYED = re.compile(rf"\.?(?P<stem>.+-(?P<key>{KEY}))(?:[.@].*)?")
_WILDCARD = re.compile(r"\{(\w+)\}")


def step(function: str) -> str:
    """Return the command that calls "module:function" with a rule's settings and named inputs."""
    return _LAUNCHER + function + " {params[0]:q}"


def _convert(value: object, pinned: Callable[[Pinned], str]) -> Any:
    if isinstance(value, list):
        return [_convert(item, pinned) for item in value]
    if isinstance(value, dict):
        return {name: _convert(item, pinned) for name, item in value.items()}
    return pinned(value) if isinstance(value, Pinned) else to_jsonable_python(value)


def _values(recipe: Any, names: str, pinned: Callable[[Pinned], str]) -> dict[str, Any]:
    pairs = (word.partition("=")[::2] for word in names.split())
    values = {name: attrgetter(setting or name.lstrip("+"))(recipe) for name, setting in pairs}
    return {name: _convert(value, pinned) for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class Settings:
    names: str = ""
    unkeyed: str = ""
    """Further arguments, which cannot change the result."""
    code: bool = True
    """Off where a new release of the function must not repeat it."""
    first: Callable[["Result"], None] | None = None
    """Called before any job starts."""
    sealed: bool = True
    """Off for a receipt, and for a result that changes by being used."""

    def given(self, recipe: Any) -> tuple[dict[str, Any], list[Pinned]]:
        """The step's arguments, and the files that they name."""
        named: list[Pinned] = []

        def path(pinned: Pinned) -> str:
            named.append(pinned)
            return str(pinned.path)

        values = _values(recipe, f"{self.names} {self.unkeyed}", path)
        arguments = {name: value for name, value in values.items() if name[0] != "+"}
        return arguments, [pinned for pinned in named if pinned.members]

    def identity(self, recipe: Any) -> dict[str, Any]:
        return _values(recipe, self.names, attrgetter("sha256"))


@dataclass(frozen=True, eq=False)
class Result:
    """What one rule makes of one recipe."""

    step: str
    """Its folder under build/, which is named after the rule."""
    key: str
    path: str
    """It still holds `{part}` if the rule makes parts."""
    recipe: Any = field(repr=False)
    settings: Settings = field(repr=False)
    needs: Sequence["Result"] = field(repr=False)
    words: str = ""

    @property
    def label(self) -> str:
        return self.path.split("/")[2].rpartition(f"-{self.key}")[0]

    def outputs(self) -> list[Path]:
        """Those whose result is there."""
        if "{part}" in self.path:
            return sorted(Path().glob(escape(self.path).format(part="[!.]*")))
        return [Path(self.path)] if os.path.lexists(result_of(Path(self.path))) else []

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

    def note(self, source: Any) -> list[str]:
        found = self.keys.find(source, self.recipe)
        self.needs += found
        return [result.key for result in found]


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
    def __init__(self, code: Fingerprints, on_new: Callable[[Result], object] = id) -> None:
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
            asking, step = Asking(self, recipe), pattern.split("/")[1]
            taken = rule.params[0].settings
            inputs = {name: keys for name, need in rule.input.items() if (keys := need(asking))}
            command = rule.rule.shellcmd.removeprefix(_LAUNCHER).split()
            code = taken.code and [command, self._code.digest_step(command[0])]
            key = files.digest([step, code, taken.identity(recipe), inputs])[:10]
            if key not in self.results:
                path, words = self._path(step, pattern, key, recipe), rule.rule.docstring or ""
                self.results[key] = Result(step, key, path, recipe, taken, asking.needs, words)
                self._on_new(self.results[key])
            self._known[pattern, recipe] = self.results[key]
        return self._known[pattern, recipe]

    def _path(self, step: str, pattern: str, key: str, recipe: Any) -> str:
        """The label is for people. A result that lies under another label is taken as it is."""
        label, _, rest = pattern.split("/", 2)[2].partition("{key}")
        stem = _WILDCARD.sub(lambda name: _word(getattr(recipe, name[1])) or "_", label) + key
        path = f"{BUILD}/{step}/{self._stems(step).get(key, stem)}{rest}"
        return _current_edition(path) if "{edition}" in path else path
