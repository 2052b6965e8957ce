"""These are the ways in which a task judges a written reply."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from npu_runner.tool_calls import STRICT_JSON, split_tool_calls


def _fold(text: str) -> str:
    return " ".join(text.casefold().split())


def _parse_float(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


def _canonicalize(value: Any) -> str:
    """The order of keys does not count, and 1 is 1.0 but not true."""
    return json.dumps(json.loads(json.dumps(value), parse_float=_parse_float), sort_keys=True)


def _holds_for_json(reply: str, test: Callable[[Any], bool]) -> bool:
    """An application parses the whole reply, so JSON in a fence or among words is wrong."""
    try:
        value = STRICT_JSON.decode(reply)
    except (ValueError, RecursionError):
        return False
    return test(value)


def _contains(case: Mapping[str, Any], reply: str) -> bool:
    return _fold(case["contains"]) in _fold(reply)


def _equals(case: Mapping[str, Any], reply: str) -> bool:
    wanted = case["equals"]
    if isinstance(wanted, str):
        return _fold(reply) == _fold(wanted)
    return _holds_for_json(reply, lambda value: _canonicalize(value) == _canonicalize(wanted))


def _matches_regex(case: Mapping[str, Any], reply: str) -> bool:
    return bool(re.search(case["regex"], reply.strip()))


def _fits_schema(case: Mapping[str, Any], reply: str) -> bool:
    from jsonschema.validators import validator_for  # a device needs it only for such tasks
    from referencing import Registry

    schema = case["json_schema"]
    validator = validator_for(schema)(schema, registry=Registry())  # which fetches no $ref
    return _holds_for_json(reply, validator.is_valid)


def _calls_tool(case: Mapping[str, Any], reply: str) -> bool:
    wanted = case["tool_call"]
    _, calls = split_tool_calls(reply, case.get("tools", ()))
    if [call.name for call in calls] != [wanted["name"]]:
        return False
    arguments = wanted.get("arguments", calls[0].arguments)
    return _canonicalize(calls[0].arguments) == _canonicalize(arguments)


JUDGES = {
    "contains": _contains,
    "equals": _equals,
    "regex": _matches_regex,
    "json_schema": _fits_schema,
    "tool_call": _calls_tool,
}
"""For each key of a task that judges, this tells whether a reply satisfies it."""


def is_right_reply(case: Mapping[str, Any], reply: str) -> bool:
    """Tell whether a reply satisfies every judging key that the case has."""
    return all(judge(case, reply) for key, judge in JUDGES.items() if key in case)


def describe_expected(case: Mapping[str, Any]) -> str:
    """Say in a few words what a right reply would be."""

    def describe(key: str) -> str:
        value = case[key]
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return text if key in ("contains", "equals") else f"{key} {text}"

    return " and ".join(describe(key) for key in JUDGES if key in case)
