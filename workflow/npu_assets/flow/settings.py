"""A rule declares which of a plan's settings its step takes, and how its result is treated."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal

from pydantic_core import to_jsonable_python

from npu_assets.flow.pinned import Pinned
from npu_assets.flow.plans.common import Plan

AnyPlan = Plan[Any]


@cache
def _parse_names(names: str) -> dict[str, Callable[[AnyPlan], Any]]:
    """Map each argument's name, with its `+` if it has one, to what reads it from a plan."""
    readers: dict[str, Callable[[AnyPlan], Any]] = {}
    for word in names.split():
        argument, _, path = word.rpartition("=")
        if not argument:
            prefix = "+" if path.startswith("+") else ""
            path = path.removeprefix("+")
            argument = prefix + path.rpartition(".")[2]
        readers[argument] = attrgetter(path)
    return readers


def _to_json(value: object, describe_file: Callable[[Pinned], str]) -> Any:
    if isinstance(value, list):
        return [_to_json(item, describe_file) for item in value]
    if isinstance(value, dict):
        return {name: _to_json(item, describe_file) for name, item in value.items()}
    return describe_file(value) if isinstance(value, Pinned) else to_jsonable_python(value)


def _read_values(
    plan: AnyPlan, names: str, describe_file: Callable[[Pinned], str]
) -> dict[str, Any]:
    values = {name: read(plan) for name, read in _parse_names(names).items()}
    return {
        name: _to_json(value, describe_file) for name, value in values.items() if value is not None
    }


@dataclass(frozen=True)
class Settings:
    """A rule says these things in `settings(…)`. The Snakefile explains the syntax of `names`."""

    names: str = ""
    unkeyed: str = ""
    """Further arguments, which cannot change the result."""
    code: bool = True
    """Whether the step's fingerprint is in the key. It is off where a rerun is too costly."""
    sealed: bool = True
    """Whether the result's hashes are kept. A receipt has none, nor has what changes with use."""
    kind: Literal["work", "check", "gate", "copy"] = "work"
    """A check that failed is run again. Gates and published copies are summed up at the end."""
    precondition: Callable[[Any], None] | None = None
    """This is called with the `Result` before any job starts, except in a dry run."""
    check_inputs: bool | Callable[[Any], object] = False
    """Whether the entry's inputs are checked first if the result is missing. A function decides
    that from the plan."""
    earlier: Callable[[Any], Iterable[Path]] | None = None
    """Given the `Result`, this names earlier releases' work that it needs, for `prune` to keep."""

    def resolve_arguments(self, plan: AnyPlan) -> tuple[dict[str, Any], list[Pinned]]:
        """Return the step's arguments as JSON data, and the user's files that they name."""
        named: list[Pinned] = []

        def record_path(pinned: Pinned) -> str:
            named.append(pinned)
            return str(pinned.path)

        values = _read_values(plan, f"{self.names} {self.unkeyed}", record_path)
        arguments = {name: value for name, value in values.items() if not name.startswith("+")}
        return arguments, [pinned for pinned in named if pinned.members]

    def identify(self, plan: AnyPlan) -> dict[str, Any]:
        """Return the values that go into the key, with each file as its hash."""
        return _read_values(plan, self.names, attrgetter("sha256"))

    def wants_inputs_checked(self, plan: AnyPlan) -> bool:
        """Apply `check_inputs` to a plan."""
        return bool(self.check_inputs(plan)) if callable(self.check_inputs) else self.check_inputs
