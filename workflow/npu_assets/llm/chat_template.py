"""What a chat template means: Jinja, set up as `transformers` sets it up."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from functools import cache
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

Message = Mapping[str, Any]

_FIXED_DAY = date(2025, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_SEARCHED_FOR = re.compile(r"""(["'])([^"'\\\n]{1,40})\1\s+(?:not\s+)?in\s""")
_MOST_SEARCHED = 40
_TOOL = {
    "type": "function",
    "function": {
        "name": "tide",
        "description": "The tide's height at a harbour, in métres <above> datum.",
        "parameters": {
            "type": "object",
            "properties": {"harbour": {"type": "string", "description": "Its name."}},
            "required": ["harbour"],
        },
    },
}


class Conversation(NamedTuple):
    title: str
    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] | None = None
    ask: bool = True
    """Whether to go on up to where the model's reply starts."""


def undated(template: str) -> str:
    """With a fixed day in the place of today."""
    return _TODAY.sub(lambda call: json.dumps(_FIXED_DAY.strftime(call[2])), template)


def without_generation_tags(template: str) -> str:
    """They only mark text for training, and are a tag of `transformers`, not of Jinja."""
    return _GENERATION.sub(
        lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", template
    )


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys, and escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
)
ENVIRONMENT.filters["tojson"] = _to_json
ENVIRONMENT.globals |= {"raise_exception": _refuse, "strftime_now": _FIXED_DAY.strftime}


@cache
def _compiled(template: str) -> jinja2.Template:
    return ENVIRONMENT.from_string(without_generation_tags(template))


def render(template: str, said: Conversation, tokens: Mapping[str, object]) -> str | None:
    """`None` where the template does not take such a conversation. `tokens` has bos_token etc."""
    given = {"messages": said.messages, "tools": said.tools, "documents": None, **tokens}
    try:
        return _compiled(template).render(given, add_generation_prompt=said.ask)
    except Exception:  # a template is a program, and can fail in any way
        return None


def _turns(*texts: str, system: str | None = None) -> list[Message]:
    turns = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]
    return [*([{"role": "system", "content": system}] if system else []), *turns]


def basic_conversations() -> Iterator[Conversation]:
    """What every chat application sends."""
    yield Conversation("one question", _turns("Which way is north?"))
    yield Conversation("a system prompt", _turns("Which way is north?", system="Be brief."))
    yield Conversation(
        "several turns", _turns("Hello.", "Good day.", "Who are you?", "A guide.", "Go on.")
    )


def conversations(template: str) -> Iterator[Conversation]:
    yield from basic_conversations()
    yield Conversation(
        "a finished chat", _turns("Hello.", "Good day.", system="Be brief."), ask=False
    )
    yield Conversation("a system prompt alone", _turns(system="Be brief."), ask=False)
    yield Conversation("odd text", _turns(' \n"Où?" \\ {{ 1 }}\t東京 \n', "\n Là. \n\n", "<b>&'"))
    yield Conversation("wide spaces", _turns("\u00a0東京\u3000"))
    thought = "<think>\nThe sun rises in the east.\n</think>\n\nTo your left."
    yield Conversation("reasoning", _turns("Which way is north?", thought, "And south?"))
    yield Conversation("reasoning in the last turn", _turns("Which way?", thought), ask=False)
    asked = _turns("How high is the tide at Brest?", system="Be brief.")
    yield Conversation("tools", asked, [_TOOL])
    call = {"id": "call00001", "function": {"name": "tide", "arguments": {"harbour": "Brest"}}}
    calling = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", **call}]}
    answer = {"role": "tool", "name": "tide", "tool_call_id": "call00001", "content": "4.2"}
    yield Conversation("a tool's call and result", [*asked, calling, answer], [_TOOL])
    for word in list(dict.fromkeys(m[2] for m in _SEARCHED_FOR.finditer(template)))[
        :_MOST_SEARCHED
    ]:
        text = f"Before {word} after."
        yield Conversation(f"messages that hold {word}", _turns(text, text, text, system=text))
