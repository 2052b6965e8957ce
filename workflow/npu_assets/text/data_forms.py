"""The forms in which fine-tuning tools keep a chat, each turned into a list of messages."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

Record = Mapping[str, Any]
Messages = list[Any]

_CHAT_KEYS = ("messages", "conversations", "conversation")
_QUESTION_KEYS = ("instruction", "prompt", "question", "query", "input")
_DETAIL_KEYS = ("input", "context")
_REPLY_KEYS = ("output", "completion", "response", "chosen", "answer")
_SYSTEM_KEYS = ("system", "system_prompt")
FORM_KEYS = {*_CHAT_KEYS, *_QUESTION_KEYS, *_DETAIL_KEYS, *_REPLY_KEYS, *_SYSTEM_KEYS, "history"}
"""A chat is read from these keys of a record."""

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "observation": "tool",
}


def _say(role: str, content: Any) -> dict[str, Any]:
    return {"role": role, "content": content}


def _parse_if_text(key: str, value: Any) -> Any:
    """Tables keep nested values as JSON in a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError(f'"{key}" is a string that holds no JSON') from None


def _wrap_functions(functions: Any) -> list[Any]:
    listed = functions if isinstance(functions, list) else [functions]
    return [
        {"type": "function", "function": each}
        if isinstance(each, dict) and "name" in each
        else each
        for each in listed
    ]


def _parse_arguments(call: Any) -> Any:
    """OpenAI's files hold a call's arguments as JSON text, and chat templates take an object."""
    with suppress(LookupError, TypeError, ValueError, RecursionError):
        arguments = json.loads(call["function"]["arguments"])
        return call | {"function": call["function"] | {"arguments": arguments}}
    return call


def _convert_sharegpt(message: Record) -> dict[str, Any]:
    speaker = str(message["from"]).lower()
    if speaker == "function_call":
        calls = _wrap_functions(_parse_if_text(speaker, message["value"]))
        return _say("assistant", "") | {"tool_calls": calls}
    return _say(speaker, message["value"])


def convert_message(message: Any) -> Any:
    """Return a message in the form that chat templates take. What is no message stays as it is.

    Raises:
        ValueError: Its tool calls are no list.
    """
    if not isinstance(message, dict):
        return message
    if "from" in message and "value" in message:
        message = _convert_sharegpt(message)
    # A table gives each message every key, and templates ask only whether a key is there.
    plain = {key: value for key, value in message.items() if value is not None}
    if "content" in message:
        plain.setdefault("content", "")
    if isinstance(role := plain.get("role"), str):
        plain["role"] = _ROLES.get(role, role)
    if "tool_calls" in plain:
        calls = _parse_if_text("tool_calls", plain["tool_calls"])
        if not isinstance(calls, list):
            raise ValueError('"tool_calls" must be a list')
        plain["tool_calls"] = list(map(_parse_arguments, calls))
    return plain


def _to_messages(role: str, value: Any) -> Messages:
    """A question or a reply is a text, a message, or a list of messages."""
    if isinstance(value, list):
        return list(map(convert_message, value))
    if isinstance(value, dict):
        return [convert_message(value)]
    return [_say(role, str(value))]


def _is_empty(value: Any) -> bool:
    """An empty cell of a table that pandas has read is NaN."""
    return value in (None, "", []) or (isinstance(value, float) and math.isnan(value))


def _find_key(record: Record, keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if not _is_empty(record.get(key))), None)


def _list_history(history: Any) -> Iterator[Any]:
    if not isinstance(history, list) or any(type(p) is not list or len(p) != 2 for p in history):
        raise ValueError('"history" must list pairs of a question and its reply')
    for question, reply in history:
        yield from (_say("user", question), _say("assistant", reply))


def _read_question(record: Record) -> Messages:
    if key := _find_key(record, _CHAT_KEYS):
        return _to_messages("user", _parse_if_text(key, record[key]))
    if not (key := _find_key(record, _QUESTION_KEYS)):
        return []
    question, detail = record[key], _find_key(record, _DETAIL_KEYS)
    if isinstance(question, str) and detail and detail != key:
        question = f"{question}\n{record[detail]}"
    return [*_list_history(record.get("history") or []), *_to_messages("user", question)]


def _get_role(message: Any) -> Any:
    return message.get("role") if isinstance(message, dict) else None


def _read_reply(record: Record) -> Messages:
    if not (key := _find_key(record, _REPLY_KEYS)):
        is_blank = any(record.get(key) == "" for key in _REPLY_KEYS)  # as in Alpaca's own data
        return [_say("assistant", "")] if is_blank else []
    reply = _to_messages("assistant", record[key])
    if not all(map(_get_role, reply)):
        raise ValueError(f'"{key}" must be a text, or messages with their roles')
    return reply


def read_chat(record: Record) -> Messages:
    """Return a record's messages, which are not yet checked. It may have none.

    Raises:
        ValueError: A key has not the form that its name calls for.
    """
    messages = _read_question(record)
    if not is_finished(messages):
        reply = _read_reply(record)
        if len(reply) > 1:  # a preferred reply often comes with its whole chat
            messages = reply
        elif messages:
            messages += reply
    system_key = _find_key(record, _SYSTEM_KEYS)
    if messages and system_key and _get_role(messages[0]) != "system":
        messages.insert(0, _say("system", record[system_key]))
    return messages


def is_finished(messages: Messages) -> bool:
    """Tell whether a chat ends with the model's reply."""
    return bool(messages) and _get_role(messages[-1]) == "assistant"


def has_chat_key(record: Record) -> bool:
    """Tell whether a record lists its messages, and is no pair of a question and a reply."""
    return _find_key(record, _CHAT_KEYS) is not None


def read_tools(record: Record) -> Any:
    """Return a record's tools. LLaMA-Factory keeps them as bare functions in a string."""
    tools = record.get("tools")
    if not isinstance(tools, str):
        return tools
    functions = _parse_if_text("tools", tools) if tools.strip() else None
    return _wrap_functions(functions) if functions else None
