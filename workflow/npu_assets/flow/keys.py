"""Each result is named by a key: a digest of all that can change it, read from its own rule."""

import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from glob import escape
from pathlib import Path
from typing import Any

from npu_assets.base import files
from npu_assets.bundle.publish import is_stale
from npu_assets.flow.fingerprint import Fingerprints
from npu_assets.flow.pins import BUILD
from npu_assets.flow.runner import locate_result
from npu_assets.flow.settings import AnyPlan, Settings

KEY = "[0-9a-f]{10}"
KEYED = re.compile(rf"\.?(?P<stem>.+-(?P<key>{KEY}))(?:[.@].*)?")
_PYTHON = shlex.quote(sys.executable).replace("{", "{{").replace("}", "}}")
_LAUNCHER = _PYTHON + " -P -m npu_assets step --output {output:q} --log {log:q} "
_WILDCARD = re.compile(r"\{(\w+)\}")
_MAX_LABEL_WORD = 60


def step(function: str) -> str:
    """Return the command that calls "module:function" with a rule's settings and named inputs."""
    return _LAUNCHER + function + " {params[0]:q}"


@dataclass(frozen=True, eq=False)
class Result:
    """A result is what one rule makes for one plan."""

    step: str
    """The result's folder under build/, which is named after the rule."""
    key: str
    path: str
    """The output's path. It still holds `{part}` if the rule makes parts."""
    plan: Any = field(repr=False)
    settings: Settings = field(repr=False)
    needs: Sequence["Result"] = field(repr=False)
    description: str = ""
    """The rule's docstring."""

    @property
    def label(self) -> str:
        """The part of the file's name that is there for people to read."""
        return self.path.split("/")[2].rpartition(f"-{self.key}")[0]

    def list_outputs(self) -> list[Path]:
        """Return the outputs that have been made."""
        if "{part}" in self.path:
            return sorted(Path().glob(escape(self.path).format(part="[!.]*")))
        return [Path(self.path)] if os.path.lexists(locate_result(Path(self.path))) else []

    def walk_upstream(self, seen: set[str] | None = None) -> Iterator["Result"]:
        """Yield all results that this one is made from, earliest first, and then itself."""
        seen = set() if seen is None else seen
        if self.key not in seen:
            seen.add(self.key)
            for needed in self.needs:
                yield from needed.walk_upstream(seen)
            yield self


@dataclass
class InputProbe:
    """A rule's input functions get this in place of wildcards, to tell which results they name."""

    keys: "Keys"
    plan: AnyPlan
    needs: list[Result] = field(default_factory=list)

    def record(self, source: Any) -> list[str]:
        """Add the results of `source` to `needs`, and return their keys."""
        found = self.keys.find(source, self.plan)
        self.needs += found
        return [result.key for result in found]


def _format_label_word(value: Any) -> str:
    word = re.sub(r"[^A-Za-z0-9_.+-]+", "_", str(getattr(value, "name", value)))
    return word[:_MAX_LABEL_WORD].lstrip(".") or "_"


def _list_stems(folder: str) -> dict[str, str]:
    """Map each key in a folder of build/ to the name that it lies under."""
    names = os.listdir(BUILD / folder) if (BUILD / folder).is_dir() else []  # noqa: PTH208
    return {found["key"]: found["stem"] for found in map(KEYED.fullmatch, names) if found}


def _choose_edition(path: str) -> str:
    """Publishing again gives a new receipt, so a changed copy shows as a missing file."""
    latest = 0
    while Path(path.format(edition=latest + 1)).exists():
        latest += 1
    is_outdated = is_stale(Path(path.format(edition=latest)))
    return path.format(edition=latest + 1 if is_outdated else latest)


class Keys:
    """This finds the results that rules make for plans, and calls `on_new` once for each."""

    def __init__(self, code: Fingerprints, on_new: Callable[[Result], None] | None = None) -> None:
        self.results: dict[str, Result] = {}
        self._code, self._on_new = code, on_new
        self._list_stems = cache(_list_stems)
        self._by_rule: dict[tuple[str, AnyPlan], Result] = {}

    def find(self, source: Any, plan: AnyPlan) -> list[Result]:
        """Return the results that `source` names for `plan`.

        A source is a rule, a list of sources, a function from a plan to a source, or None. As a
        pair `(source, plans)`, it applies to another plan, to a list of plans, or to None.
        """
        match source:
            case None:
                return []
            case list():
                return [result for item in source for result in self.find(item, plan)]
            case (item, others):
                others = others if isinstance(others, list) else [others]
                return [result for other in others if other for result in self.find(item, other)]
        if callable(source):
            return self.find(source(plan), plan)
        pattern = "".join(source.output[0])
        if (pattern, plan) not in self._by_rule:
            self._by_rule[pattern, plan] = self._derive_result(source, pattern, plan)
        return [self._by_rule[pattern, plan]]

    def _derive_result(self, rule: Any, pattern: str, plan: AnyPlan) -> Result:
        folder, settings = pattern.split("/")[1], rule.params[0].settings
        probe = InputProbe(self, plan)
        inputs = {name: need(probe) for name, need in rule.input.items()}
        inputs = {name: keys for name, keys in inputs.items() if keys}
        code: object = False
        if settings.code:
            command = rule.rule.shellcmd.removeprefix(_LAUNCHER).split()
            code = [command, self._code.digest_step(command[0])]
        key = files.digest([folder, code, settings.identify(plan), inputs])[:10]
        if key not in self.results:
            path, description = self._choose_path(pattern, key, plan), rule.rule.docstring or ""
            self.results[key] = Result(folder, key, path, plan, settings, probe.needs, description)
            if self._on_new:
                self._on_new(self.results[key])
        return self.results[key]

    def _choose_path(self, pattern: str, key: str, plan: AnyPlan) -> str:
        """The label is for people. A result that lies under another label is taken as it is."""
        _, folder, name = pattern.split("/", 2)
        label, _, suffix = name.partition("{key}")
        stem = _WILDCARD.sub(lambda found: _format_label_word(getattr(plan, found[1])), label) + key
        path = f"{BUILD}/{folder}/{self._list_stems(folder).get(key, stem)}{suffix}"
        return _choose_edition(path) if "{edition}" in path else path
