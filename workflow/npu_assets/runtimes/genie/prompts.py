"""Genie is sent formatted text. It applies no chat template, and feeds a reply's EOS by itself."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import jinja2

from npu_assets.base import files
from npu_assets.text.chat_template import (
    FIXED_DAY,
    WHITE_SPACE,
    Conversation,
    Message,
    find_text_around_turns,
    render_conversation,
    render_or_raise,
)
from npu_assets.text.tokenizer import ORIGINAL
from npu_assets.text.vocabulary import get_special_tokens, load_tokenizer, read_opening_ids

_FIRST = "FIRSTMESSAGE"
_PERCENT = "\ue000"
"""Stands for the percent sign of a date's format until the others have been escaped."""
_OTHER_DAY = datetime(2031, 11, 23, 14, 35, 46)


class Format(NamedTuple):
    """A format is the text that goes around a user's message."""

    first: str
    later: str
    after: str


class Trimmed(NamedTuple):
    """These characters go from the start of a user's message, and from its end."""

    start: list[str]
    end: list[str]


def _make_turns(*texts: str) -> list[Message]:
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


class Prompts:
    """This renders conversations as the text that Genie is sent."""

    def __init__(self, folder: Path, eos: Sequence[int], *, dated: bool = False) -> None:
        """Read the folder's tokenizer and chat template, which gets a fixed day unless `dated`."""
        self._dated = dated
        self.tokenizer = load_tokenizer(folder)
        settings = files.read_json(folder / "tokenizer_config.json")
        self._template = settings.get(ORIGINAL, settings.get("chat_template")) or ""
        self._tokens = get_special_tokens(settings)
        self._opening = "".join(
            str(self.tokenizer.id_to_token(n)) for n in read_opening_ids(folder)
        )
        self._ends = [end for end in map(self.tokenizer.id_to_token, eos) if end]

    def _add_opening(self, text: str) -> str:
        """SentencePiece puts a space before plain text, but not after a BOS that is spelled out."""

        def encode(whole: str) -> list[int]:
            return list(self.tokenizer.encode(whole, add_special_tokens=False).ids)

        spaced = f"{self._opening} {text}"
        if self._opening and encode(spaced) == encode(self._opening) + encode(text):
            return spaced
        return self._opening + text

    def render(self, messages: Sequence[Message], tools: Sequence[Message] | None = None) -> str:
        """Render a whole conversation, up to where the model's reply starts."""
        said = Conversation("", messages, tools)
        text = render_conversation(self._template, said, self._tokens, dated=self._dated)
        return text if self._template else self._add_opening(text)

    def strip_eos(self, text: str) -> str | None:
        """Return `text` without its leading EOS token, or `None` if it starts with none."""
        return next((text.removeprefix(end) for end in self._ends if text.startswith(end)), None)

    def format(self) -> Format:
        """Return the text around a user's messages, on the fixed day."""
        first, after = find_text_around_turns(self.render, 1) or ("", "")
        around = find_text_around_turns(self.render, 3)
        between = around[2] if around else ""
        later = self.strip_eos(between.lstrip(" "))
        return Format(first, between if later is None else later, after)

    def find_dated_opening(self) -> str | None:
        """Return the text before the first message as a format for strftime, if it holds a date."""

        def opening(strftime_now: Callable[[str], str]) -> str:
            def render_turns(turns: list[Message]) -> str:
                said = Conversation("", turns)
                return render_or_raise(self._template, said, self._tokens, strftime_now)

            return next(iter(find_text_around_turns(render_turns, 1)), "")

        with suppress(jinja2.TemplateError):
            marked = opening(lambda pattern: pattern.replace("%", _PERCENT))
            pattern = marked.replace("%", "%%").replace(_PERCENT, "%")
            days = (FIXED_DAY, _OTHER_DAY)
            if _PERCENT in marked and all(d.strftime(pattern) == opening(d.strftime) for d in days):
                return pattern
        return None

    def find_trimmed(self) -> Trimmed:
        """Return the characters that the template removes from the ends of a user's message."""
        arguments = re.findall(r"(?:trim|strip)\s*\(([^)]*)", self._template)
        candidates = dict.fromkeys(WHITE_SPACE + "".join(arguments))
        plain = self.render(_make_turns(_FIRST))
        return Trimmed(
            start=[char for char in candidates if self.render(_make_turns(char + _FIRST)) == plain],
            end=[char for char in candidates if self.render(_make_turns(_FIRST + char)) == plain],
        )
