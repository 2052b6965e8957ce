"""The text that Genie is sent. It applies no chat template, and feeds a reply's EOS by itself."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.genai.tokenizer import ORIGINAL
from npu_assets.llm.chat_template import Conversation, Message, render
from npu_assets.llm.vocabulary import opening_ids, own_tokenizer, special_tokens

_FIRST, _REPLY, _NEXT = "FIRSTMESSAGE", "MODELREPLY", "NEXTMESSAGE"


class Format(NamedTuple):
    """What goes around a user's message."""

    first: str
    later: str
    after: str


class Prompts:
    def __init__(self, folder: Path, eos: Sequence[int]) -> None:
        self.tokenizer = own_tokenizer(folder)
        settings = files.read_json(folder / "tokenizer_config.json")
        self._template = settings.get(ORIGINAL, settings.get("chat_template"))
        self._tokens = special_tokens(settings)
        self._opening = "".join(str(self.tokenizer.id_to_token(n)) for n in opening_ids(folder))
        self._ends = [end for end in map(self.tokenizer.id_to_token, eos) if end]

    def whole(self, messages: Sequence[Message]) -> str:
        if not self._template:
            return self._opening + "\n".join(message["content"] for message in messages)
        if (text := render(self._template, Conversation("", messages), self._tokens)) is None:
            raise BuildError(
                "The chat template refuses this conversation. Try it without --system."
            )
        return text

    def after_eos(self, text: str) -> str | None:
        return next((text.removeprefix(end) for end in self._ends if text.startswith(end)), None)

    def format(self) -> Format:
        said = zip(("user", "assistant", "user"), (_FIRST, _REPLY, _NEXT), strict=True)
        turns = [{"role": role, "content": content} for role, content in said]
        first, _, after = self.whole(turns[:1]).partition(_FIRST)
        between = self.whole(turns).partition(_REPLY)[2].partition(_NEXT)[0]
        later = self.after_eos(between.lstrip(" "))
        return Format(first, between if later is None else later, after)
