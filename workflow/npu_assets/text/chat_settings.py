"""What a user of `chat` sets for a whole conversation: a system message, tools and a schema."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.text.chat_template import Message
from npu_runner.tool_calls import Tool, split_tool_calls

_TOOLS = TypeAdapter[list[dict[str, Any]]](list[dict[str, Any]])


@dataclass(frozen=True)
class ChatSettings:
    """These settings hold for every turn, under any runtime."""

    system: str | None = None
    tools: Sequence[Tool] | None = None
    schema: dict[str, Any] | None = None

    def start_messages(self) -> list[Message]:
        """Return the messages with which a conversation starts."""
        return [{"role": "system", "content": self.system}] if self.system else []

    def make_reply_message(self, reply: str) -> Message:
        """Return the model's reply as a message, with any tool calls in the template's own form."""
        text, calls = split_tool_calls(reply, self.tools) if self.tools else (reply, [])
        if not calls:
            return {"role": "assistant", "content": reply}
        listed = [
            {"id": f"call{number:05}", "type": "function", "function": call._asdict()}
            for number, call in enumerate(calls)
        ]
        return {"role": "assistant", "content": text.strip(), "tool_calls": listed}


def make_next_message(messages: Sequence[Message], content: Any) -> Message:
    """Return the user's next turn. After a tool call, that is the tool's result."""
    if messages and (calls := messages[-1].get("tool_calls")):
        call = calls[-1]
        name = call["function"]["name"]
        return {"role": "tool", "name": name, "tool_call_id": call["id"], "content": content}
    return {"role": "user", "content": content}


def read_tools(path: Path) -> list[dict[str, Any]]:
    """Read a JSON file with a list of tools, with one tool, or with an object that has `tools`."""
    try:
        value = json.loads(files.read_text(path, files.MAX_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise BuildError(f"{path} is not valid JSON ({error}). Correct it.") from error
    try:
        tools = _TOOLS.validate_python(
            value.get("tools", [value]) if type(value) is dict else value
        )
    except ValidationError:
        tools = []
    functions = [tool.get("function", tool) for tool in tools]
    if not functions or not all(isinstance(each, dict) and "name" in each for each in functions):
        raise BuildError(
            f'{path} holds no list of tools. Give [{{"type": "function", "function": {{"name": …,'
            ' "description": …, "parameters": …}}, …].'
        )
    return [{"type": "function", "function": function} for function in functions]
