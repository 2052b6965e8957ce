"""Tool calls are read from a model's reply, in the forms that the common chat templates teach."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Tool = Mapping[str, Any]
"""A tool is as OpenAI's API gives it, or only the object under its `function`."""

OPENERS = ("<tool_call>", "<|tool_call|>", "<|tool_call_start|>", "[TOOL_CALLS]", "<|python_tag|>")
"""A reply's calls follow one of these, unless the whole reply is their JSON."""

_CLOSERS = ("</tool_call>", "<|/tool_call|>", "<|tool_call_end|>")
MARKERS = (*OPENERS, *_CLOSERS, "[ARGS]")
"""A reply's text must keep these, even where the tokenizer has them as special tokens."""

_OPENER = re.compile("|".join(map(re.escape, OPENERS)))
_BETWEEN = re.compile(r"(?:[\s;]|" + "|".join(map(re.escape, OPENERS + _CLOSERS)) + ")*")
_NAME_THEN_JSON = re.compile(r"([\w.-]+)\[ARGS\]")
_XML_CALL = re.compile(r"<function=([^>]+)>(.*?)</function>", re.DOTALL)
_XML_PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_PYTHON_CALLS = re.compile(r"\[[\w.]+\(.*\)\]", re.DOTALL)


class ToolCall(NamedTuple):
    """A call names a tool, and gives its arguments."""

    name: str
    arguments: dict[str, Any]


def _refuse_constant(word: str) -> None:
    raise ValueError(f"{word} is not JSON")


STRICT_JSON = json.JSONDecoder(parse_constant=_refuse_constant)
"""Python's own decoder also takes NaN and Infinity, which applications' do not."""


def list_functions(tools: Sequence[Tool]) -> dict[str, Mapping[str, Any]]:
    """Return the JSON schema of each tool's arguments, by the tool's name."""
    functions = (tool.get("function", tool) for tool in tools)
    return {str(each.get("name")): each.get("parameters") or {} for each in functions}


def _convert_json_call(value: Any) -> ToolCall:
    call = value.get("function", value)
    arguments = call.get("arguments", call.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = STRICT_JSON.decode(arguments)
    if not (isinstance(call["name"], str) and isinstance(arguments, dict)):
        raise ValueError("it is no call")
    return ToolCall(call["name"], arguments)


def _convert_xml_call(found: re.Match[str], tools: Sequence[Tool]) -> ToolCall:
    """The values are bare, so only the tool's schema tells the text 42 from the number."""
    properties = list_functions(tools).get(found[1], {}).get("properties", {})

    def convert(name: str, text: str) -> Any:
        if properties.get(name, {}).get("type") == "string":
            return text
        try:
            return STRICT_JSON.decode({"True": "true", "False": "false"}.get(text, text))
        except ValueError:
            return text

    return ToolCall(found[1], {n: convert(n, text) for n, text in _XML_PARAMETER.findall(found[2])})


def _convert_python_call(node: ast.expr) -> ToolCall:
    """Only literals are read. Nothing is run."""
    if not isinstance(node, ast.Call) or node.args:
        raise ValueError("it is no call by keywords")
    arguments = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in node.keywords}
    return ToolCall(ast.unparse(node.func), STRICT_JSON.decode(json.dumps(arguments)))


def _read_calls(reply: str, start: int, tools: Sequence[Tool]) -> tuple[list[ToolCall], int]:
    """Return the call or the list of calls that begins at `start`, and where it ends."""
    if found := _XML_CALL.match(reply, start):
        return [_convert_xml_call(found, tools)], found.end()
    if found := _PYTHON_CALLS.match(reply, start):
        listed: Any = ast.parse(found[0], mode="eval").body
        return [_convert_python_call(node) for node in listed.elts], found.end()
    if found := _NAME_THEN_JSON.match(reply, start):
        arguments, end = STRICT_JSON.raw_decode(reply, found.end())
        return [_convert_json_call({"name": found[1], "arguments": arguments})], end
    value, end = STRICT_JSON.raw_decode(reply, start)
    return list(map(_convert_json_call, value if isinstance(value, list) else [value])), end


def _skip_markers(reply: str, start: int) -> int:
    found = _BETWEEN.match(reply, start)
    return found.end() if found else start


def split_tool_calls(reply: str, tools: Sequence[Tool] = ()) -> tuple[str, list[ToolCall]]:
    """Return a reply's text and its calls. Whatever cannot be read as a call stays text.

    JSON with no opener counts as a call only if it is the whole reply, and names offered tools.
    """
    opener = _OPENER.search(reply)
    start = end = opener.start() if opener else 0
    calls: list[ToolCall] = []
    while (place := _skip_markers(reply, end)) < len(reply):
        try:
            more, end = _read_calls(reply, place, tools)
        except (ValueError, SyntaxError, LookupError, TypeError, AttributeError, RecursionError):
            break
        calls += more
    rest = reply[place:]
    is_unknown = bool(tools) and any(call.name not in list_functions(tools) for call in calls)
    if not calls or (not opener and (rest or is_unknown)):
        return reply, []
    return reply[:start] + rest, calls
