"""/v1/chat/completions answers a chat, with tools and formats."""

import json
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from npu_assets.serve.envelope import Envelope
from npu_assets.serve.errors import ApiError
from npu_assets.serve.language_model import Generation, LanguageModel, Scored
from npu_assets.serve.reply import Work
from npu_assets.serve.requests import ChatRequest
from npu_assets.serve.stop_scanner import StopScanner
from npu_assets.text.constraints import constrain_to_schema, make_tool_call_schema, nest_schema
from npu_runner.constraint import Constraint
from npu_runner.tool_calls import OPENERS, Tool, ToolCall, split_tool_calls


class _CallFilter:
    """This holds back the part of a reply that may be tool calls, until the reply is whole."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools, self._scanner = tools, StopScanner(OPENERS if tools else ())
        self._reply, self._shown = "", 0

    def feed(self, piece: str) -> str:
        self._reply += piece
        if self._tools and self._reply.lstrip()[:1] in ("", "{", "["):
            return ""
        text = self._scanner.feed(self._reply[self._shown + len(self._scanner.held) :])
        self._shown += len(text)
        return text

    def finish(self) -> tuple[str, list[ToolCall]]:
        if not self._tools:
            return "", []
        text, calls = split_tool_calls(self._reply, self._tools)
        return (text[self._shown :].strip() if calls else text[self._shown :]), calls


def _list_tools(request: ChatRequest) -> list[dict[str, Any]]:
    if request.tool_choice == "none":
        return []
    return [tool.model_dump(exclude_none=True) for tool in request.tools]


def _choose_constraint(request: ChatRequest, tools: Sequence[Tool]) -> Constraint | None:
    choice, schema = request.tool_choice, request.response_format.definition
    if not isinstance(choice, str):
        tools = [tool for tool in tools if tool["function"]["name"] == choice.function.name]
    if choice not in ("none", "auto"):
        if not tools:
            raise ApiError("tool_choice asks for a tool that `tools` lacks.", param="tool_choice")
        schema = make_tool_call_schema(tools)
    elif schema is not None and tools:
        schema = {"anyOf": [nest_schema(schema, "reply"), make_tool_call_schema(tools)]}
    return None if schema is None else constrain_to_schema(schema)


def _describe_logprobs(scored: Sequence[Scored]) -> dict[str, Any]:
    def describe(text: str, logprob: float | None) -> dict[str, Any]:
        return {"token": text, "logprob": logprob, "bytes": list(text.encode())}

    return {
        "content": [
            describe(text, logprob) | {"top_logprobs": [describe(*other) for other in best]}
            for text, logprob, best in scored
        ]
    }


def _describe_calls(calls: Sequence[ToolCall]) -> Iterator[dict[str, Any]]:
    """Mistral's templates take only ids of nine letters and digits."""
    for name, arguments in calls:
        function = {"name": name, "arguments": json.dumps(arguments)}
        yield {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}


def answer_chat(model: LanguageModel, request: ChatRequest) -> Work:
    """Answer a chat. A reply that must be JSON or a call is asked for without reasoning."""
    tools = _list_tools(request)
    constraint = _choose_constraint(request, tools)
    urls = [url for message in request.messages for url in message.picture_urls]
    if urls and not model.pictures:
        raise ApiError(f"{request.model} takes no pictures.", param="messages")
    messages = [message.for_template() for message in request.messages]
    text = model.tokenizer.render(messages, tools, may_think=not constraint)
    if model.pictures:
        model.require_plausible_length(text)
        tokens, images = yield from model.pictures.read(text, urls)
    else:
        tokens, images = model.tokenizer.chat_opening + model.encode(text), None
    model.require_fit(tokens)

    kind = "chat.completion.chunk" if request.stream else "chat.completion"
    envelope = Envelope(request, "chatcmpl", kind)
    alternatives = request.top_logprobs if request.logprobs else None
    generation = Generation(model, request, envelope.usage, alternatives)

    def make_choice(
        message: dict[str, Any], scored: Sequence[Scored] = (), finish_reason: str | None = None
    ) -> dict[str, Any]:
        return {
            "index": 0,
            "delta" if request.stream else "message": message,
            "logprobs": _describe_logprobs(scored) if request.logprobs else None,
            "finish_reason": finish_reason,
        }

    if request.stream:
        yield envelope.wrap_chunk(make_choice({"role": "assistant", "content": ""}))
    yield from (None for _ in generation.read_prompt(tokens, constraint, images))
    call_filter, pieces, all_scored = _CallFilter(tools), [], list[Scored]()
    for step in generation.write_reply(request.max_completion_tokens or request.max_tokens):
        piece = call_filter.feed(step.text)
        if request.stream and (piece or step.scored):
            yield envelope.wrap_chunk(make_choice({"content": piece}, step.scored))
        else:
            pieces.append(piece)
            all_scored += step.scored
            yield None

    rest, calls = call_filter.finish()
    content = "".join(pieces) + rest
    described = list(_describe_calls(calls if request.parallel_tool_calls else calls[:1]))
    finish_reason = generation.finish_reason
    if calls and finish_reason == "stop":  # after "length", further calls may have been cut off
        finish_reason = "tool_calls"
    if request.stream:
        numbered = [{"index": index, **call} for index, call in enumerate(described)]
        delta = {key: v for key, v in (("content", content), ("tool_calls", numbered)) if v}
        yield envelope.wrap_chunk(make_choice(delta, (), finish_reason))
        yield from envelope.end_stream()
        return
    message: dict[str, Any] = {"role": "assistant", "content": content}
    if calls:
        message |= {"content": content.strip() or None, "tool_calls": described}
    yield envelope.wrap_whole([make_choice(message, all_scored, finish_reason)])
