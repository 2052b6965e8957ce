"""Constrained decoding holds a reply to a JSON schema, a regular expression or a tool call.

GenAI does that with llguidance. The same library checks each constraint here before GenAI sees it,
and applies it to the float model.
"""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, grammar_from, regex_to_lark

from npu_assets.base.errors import BuildError
from npu_assets.models.tensors import Floats
from npu_assets.text.vocabulary import load_tokenizer
from npu_runner.constraint import Constraint
from npu_runner.tool_calls import Tool, list_functions

# Left free, a small model can write white space until its tokens run out.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_WRAPPER_KEYS = {"type", "name", "description", "strict", "schema"}
_ANCHORS = re.compile(r"\A\^|(?<!\\)\$\Z")
_BEYOND_ASCII = re.compile(r"[^\0-\x7f]|\\[uUx]")


def _convert_for_matcher(constraint: Constraint) -> str:
    kind, grammar = constraint
    return grammar_from("lark" if kind == "lark_grammar" else kind, grammar)


def _require_supported(constraint: Constraint) -> Constraint:
    is_error, messages = LLMatcher.validate_grammar_with_warnings(_convert_for_matcher(constraint))
    if is_error:
        cause = " ".join(messages[0].split())[:200].rstrip(".")
        raise BuildError(f"Decoding cannot be held to this {constraint.kind}: {cause}.")
    return constraint


def _avoid_forced_text(constraint: Constraint) -> Constraint:
    """Let the model spell a grammar's fixed text itself, if that can have multi-byte characters.

    GenAI tokenises such text for the model, and fails where a token ends within a character.
    """
    kind, grammar = constraint
    if not _BEYOND_ASCII.search(grammar):
        return constraint
    start = f"/{regex_to_lark(grammar, '')}/" if kind == "regex" else f"%json {grammar}"
    lark = f'%llguidance {{"no_forcing": true}}\nstart: {start}'
    return _require_supported(Constraint("lark_grammar", lark))


def unwrap_schema(given: dict[str, Any]) -> dict[str, Any]:
    """Return the schema within OpenAI's `response_format` or its `json_schema`, or else `given`.

    Taken as a schema itself, {"name": …, "schema": …} has no known keyword, and any JSON fits it.
    """
    if given.get("type") == "json_schema" and isinstance(given.get("json_schema"), dict):
        given = given["json_schema"]
    if given.keys() <= _WRAPPER_KEYS and isinstance(given.get("schema"), dict):
        given = given["schema"]
    return given


def constrain_to_schema(schema: Mapping[str, Any]) -> Constraint:
    """Return the constraint that makes a reply fit a JSON schema, or refuse the schema."""
    grammar = json.dumps({"x-guidance": _SPACING, **schema})
    return _avoid_forced_text(_require_supported(Constraint("json_schema", grammar)))


def constrain_to_regex(pattern: str) -> Constraint:
    """Return the constraint that makes a whole reply match a pattern, or refuse the pattern."""
    return _avoid_forced_text(_require_supported(Constraint("regex", _ANCHORS.sub("", pattern))))


def nest_schema(schema: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return a schema that can stand inside another. An id keeps its own `$ref`s pointing at it."""
    return {"$id": f"https://npu-assets.invalid/{name}", **schema}


def make_tool_call_schema(tools: Sequence[Tool]) -> dict[str, Any]:
    """Return the schema of one call of any of these tools, as {"name": …, "arguments": …}."""
    calls = [
        {
            "type": "object",
            "properties": {
                "name": {"const": name},
                "arguments": nest_schema(
                    {"type": "object", "additionalProperties": False, **parameters}, str(number)
                ),
            },
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for number, (name, parameters) in enumerate(list_functions(tools).items())
    ]
    return {"anyOf": calls}


def load_vocabulary(tokenizer: Path, eos: int) -> LLTokenizer:
    """Read a folder's tokens for `ConstrainedChoice`. A finished reply ends in `eos`."""
    return LLTokenizer(load_tokenizer(tokenizer).to_str(), eos_token=eos)


class ConstrainedChoice:
    """This chooses the tokens of one reply greedily, among those that a constraint allows."""

    def __init__(self, vocabulary: LLTokenizer, constraint: Constraint) -> None:
        self._matcher = LLMatcher(vocabulary, _convert_for_matcher(constraint), log_level=0)

    def __call__(self, logits: Floats) -> int:
        """Return the next token."""
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        is_allowed = np.unpackbits(mask, count=len(logits), bitorder="little")
        token = int(np.where(is_allowed, logits, -np.inf).argmax())
        self._matcher.consume_token(token)
        return token
