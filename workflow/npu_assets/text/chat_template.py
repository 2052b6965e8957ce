"""What a chat template means: Jinja, set up as `transformers` sets it up."""

import json
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cache
from itertools import takewhile
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from npu_assets.base.errors import BuildError

Message = Mapping[str, Any]

FIXED_DAY = datetime(2025, 1, 1)
"""The date in every check and bundle, so that a build does not depend on when it runs."""

WHITE_SPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))
"""All that Jinja's `trim` removes."""

_DATE_DIRECTIVES = "aAbBcdDeFHIjmMpRSTuUwWxXyYzZ"
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_SEARCHED_FOR = re.compile(r"""(["'])([^"'\\\n]{1,40})\1\s+(?:not\s+)?in\s""")
_MOST_SEARCHED = 40
_PROBES = ("Which way is north", "Follow the compass")  # they differ at both ends, in any case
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
_OTHER_TOOL = {
    "type": "function",
    "function": {
        "name": "stand_in_for_any_tool",
        "description": "It takes no arguments.",
        "parameters": {"type": "object", "properties": {}, "required": []},
    },
}


class Conversation(NamedTuple):
    """A conversation is what a chat template renders. Its title names it in messages."""

    title: str
    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] | None = None
    ask: bool = True
    """Whether to go on up to where the model's reply starts."""
    documents: Sequence[Any] | None = None


def freeze_date(template: str) -> str:
    """Put a fixed day in the place of today, for an engine that cannot be told the date."""
    template = _TODAY.sub(lambda call: json.dumps(FIXED_DAY.strftime(call[2])), template)
    if not re.search(r"strftime_now\s*\(", template):
        return template
    # The format is worked out as the template runs, so each directive is replaced then.
    directives = (f"%{flag}{letter}" for flag in ("", "-") for letter in _DATE_DIRECTIVES)
    pairs = json.dumps([[directive, FIXED_DAY.strftime(directive)] for directive in directives])
    return (
        "{% macro strftime_now(format) %}{% set dating = namespace(text=format) %}"
        f"{{% for directive, value in {pairs} %}}"
        "{% set dating.text = dating.text.split(directive) | join(value) %}"
        f"{{% endfor %}}{{{{ dating.text }}}}{{% endmacro %}}{template}"
    )


def without_generation_tags(template: str) -> str:
    """Disable the `generation` tags, which mark text for training and are unknown to Jinja."""
    return _GENERATION.sub(
        lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", template
    )


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys, and escapes for HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
)
ENVIRONMENT.filters["tojson"] = _to_json
ENVIRONMENT.globals["raise_exception"] = _refuse


@cache
def _compile(template: str) -> jinja2.Template:
    return ENVIRONMENT.from_string(without_generation_tags(template))


def render_or_raise(
    template: str,
    said: Conversation,
    variables: Mapping[str, object],
    strftime_now: Callable[[str], str] = FIXED_DAY.strftime,
) -> str:
    """Render a conversation. `variables` has the special tokens, and any switches.

    Raises:
        jinja2.TemplateError: The template does not take such a conversation.
    """
    given: dict[str, object] = {
        "messages": said.messages,
        "tools": said.tools,
        "documents": said.documents,
    }
    given |= {"add_generation_prompt": said.ask, "strftime_now": strftime_now, **variables}
    try:
        return _compile(template).render(given)
    except Exception as error:  # a template is a program, and can fail in any way
        raise jinja2.TemplateError(str(error).rstrip(".")) from error


def render(template: str, said: Conversation, variables: Mapping[str, object]) -> str | None:
    """Render a conversation on the fixed day, or return `None` if the template refuses it."""
    try:
        return render_or_raise(template, said, variables)
    except jinja2.TemplateError:
        return None


def render_chat(
    template: str, said: Conversation, variables: Mapping[str, object], *, dated: bool
) -> str:
    """Render a user's conversation, with today's date if `dated`. A refusal is a `BuildError`."""
    day = datetime.now() if dated else FIXED_DAY
    try:
        return render_or_raise(template, said, variables, day.strftime)
    except jinja2.TemplateError as error:
        place = f"{said.title}: the" if said.title else "The"
        raise BuildError(
            f"{place} model's chat template refuses this chat ({error}). Check its roles and their"
            " order."
        ) from error


def ignores_tools(template: str, said: Conversation, variables: Mapping[str, object]) -> bool:
    """Tell whether the conversation would read the same with other tools than its own."""
    other = said._replace(tools=[_OTHER_TOOL])
    return render(template, said, variables) == render(template, other, variables)


def render_conversation(
    template: str, said: Conversation, variables: Mapping[str, object], *, dated: bool
) -> str:
    """Render a conversation, and refuse it if its tools would not be shown.

    With no template, a conversation is its messages' text.
    """
    if template:
        text = render_chat(template, said, variables, dated=dated)
    else:
        text = "\n".join(message["content"] or "" for message in said.messages)
    if said.tools and (not template or ignores_tools(template, said, variables)):
        subject = f"{said.title}: this" if said.title else "This"
        cause = "'s chat template ignores them" if template else " has no chat template"
        raise BuildError(
            f"{subject} chat has tools, but the model{cause}, so the model would never hear of"
            " them. Put a template that renders `tools` in the checkpoint's chat_template.jinja, or"
            " describe the tools in a system message instead."
        )
    return text


def _make_turns(*texts: str, system: str | None = None) -> list[Message]:
    turns = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]
    return [*([{"role": "system", "content": system}] if system else []), *turns]


def _count_shared_start(text: str, other: str) -> int:
    return sum(1 for _ in takewhile(bool, map(operator.eq, text, other)))


def _find_difference(text: str, other: str) -> tuple[int, int]:
    """Return the start and the end of the part of `text` in which the two differ."""
    shared_end = _count_shared_start(text[::-1], other[::-1])
    return _count_shared_start(text, other), len(text) - shared_end


def find_text_around_turns(render_turns: Callable[[list[Message]], str], turns: int) -> list[str]:
    """Return what a template puts before, between and after the messages of a chat.

    A template may change a message's text, so that is found as what changes along with the message.
    There is no such text if the template drops a message, and then the result is empty.
    """
    texts = [_PROBES[0]] * turns
    whole, edges = render_turns(_make_turns(*texts)), [0]
    for turn in range(turns):
        other = render_turns(_make_turns(*texts[:turn], _PROBES[1], *texts[turn + 1 :]))
        if other == whole:
            return []
        edges += _find_difference(whole, other)
    return [whole[start:end] for start, end in zip(edges[::2], [*edges[1::2], None], strict=True)]


def list_basic_conversations() -> Iterator[Conversation]:
    """Yield the kinds of conversation that every chat application sends."""
    yield Conversation("one question", _make_turns("Which way is north?"))
    yield Conversation("a system prompt", _make_turns("Which way is north?", system="Be brief."))
    yield Conversation(
        "several turns", _make_turns("Hello.", "Good day.", "Who are you?", "A guide.", "Go on.")
    )


def list_conversations(template: str) -> Iterator[Conversation]:
    """Yield varied test conversations, and one for each word that the template searches for."""
    yield from list_basic_conversations()
    yield Conversation(
        "a finished chat", _make_turns("Hello.", "Good day.", system="Be brief."), ask=False
    )
    yield Conversation("a system prompt alone", _make_turns(system="Be brief."), ask=False)
    yield Conversation(
        "odd text", _make_turns(' \n"Où?" \\ {{ 1 }}\t東京 \n', "\n Là. \n\n", "<b>&'")
    )
    yield Conversation("wide spaces", _make_turns(*["\u00a0 東京。\u3000\f"] * 3))
    thought = "<think>\nThe sun rises in the east.\n</think>\n\nTo your left."
    yield Conversation("reasoning", _make_turns("Which way is north?", thought, "And south?"))
    yield Conversation("reasoning in the last turn", _make_turns("Which way?", thought), ask=False)
    asked = _make_turns("How high is the tide at Brest?", system="Be brief.")
    yield Conversation("tools", asked, [_TOOL])
    yield Conversation("several tools", asked[1:], [_TOOL, _OTHER_TOOL])
    call = {"id": "call00001", "function": {"name": "tide", "arguments": {"harbour": "Brest"}}}
    calling = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", **call}]}
    answer = {"role": "tool", "name": "tide", "tool_call_id": "call00001", "content": "4.2"}
    yield Conversation("a tool's call and result", [*asked, calling, answer], [_TOOL])
    searched_for = dict.fromkeys(match[2] for match in _SEARCHED_FOR.finditer(template))
    for word in list(searched_for)[:_MOST_SEARCHED]:
        text = f"Before {word} after."
        yield Conversation(f"messages that hold {word}", _make_turns(text, text, text, system=text))
