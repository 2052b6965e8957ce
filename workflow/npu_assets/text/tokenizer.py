"""A folder's tokenizer and chat template, which give the ids that `transformers` gives."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path

import tokenizers

from npu_assets.base import files
from npu_assets.text.chat_template import (
    Conversation,
    Message,
    render_conversation,
)
from npu_assets.text.examples import Example
from npu_assets.text.vocabulary import (
    get_special_tokens,
    load_tokenizer,
    read_opening_ids,
)

ORIGINAL = "original_chat_template"
"""In tokenizer_config.json, beside a template that is not the checkpoint's own. Empty for none."""

_MOST_CHATS_WITH_TOOLS = 64


class Tokenizer:
    """A tokenizer reads a folder's files. Its chat template gets a fixed day unless `dated`."""

    def __init__(self, folder: Path, *, dated: bool = False) -> None:
        self.folder, self.settings = folder, files.read_json(folder / "tokenizer_config.json")
        self._dated = dated
        shipped = self.settings.get("chat_template") or ""
        self.original: str = self.settings.get(ORIGINAL, shipped)

    @cached_property
    def own(self) -> tokenizers.Tokenizer:
        """The same files as `transformers` reads them."""
        tokenizer = load_tokenizer(self.folder)
        # A bundle of an earlier release can have tokens that only tokenizer_config.json lists.
        listed = self.settings.get("added_tokens_decoder") or {}
        contents = (listed[number]["content"] for number in sorted(listed, key=int))
        tokenizer.add_special_tokens(
            [text for text in contents if tokenizer.token_to_id(text) is None]
        )
        return tokenizer

    @cached_property
    def opening(self) -> list[int]:
        """What plain text starts with, such as BOS. GenAI adds nothing; a template has its own."""
        return read_opening_ids(self.folder)

    def encode(self, text: str) -> list[int]:
        """Return the ids that `transformers` gives the text, with no BOS added."""
        return list(self.own.encode(text, add_special_tokens=False).ids)

    @property
    def chat_opening(self) -> list[int]:
        """What comes before a rendered conversation. A template has its own opening."""
        return [] if self.original else self.opening

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Message] | None = None,
        *,
        ask: bool = True,
        may_think: bool = True,
    ) -> str:
        """Return a conversation's text; with `ask`, up to where the model's reply starts."""
        said = Conversation("", messages, tools or None, ask=ask)
        switches = {} if may_think else {"enable_thinking": False}
        variables = {**get_special_tokens(self.settings), **switches}
        return render_conversation(self.original, said, variables, dated=self._dated)

    def chat(self, messages: Sequence[Message], *, ask: bool = True) -> list[int]:
        """Return the tokens of a conversation without tools."""
        return self.chat_opening + self.encode(self.render(messages, ask=ask))

    def text_of(self, example: Example, **switches: bool) -> str:
        """Return an example as the checkpoint's own template renders it."""
        return example.as_text(self.original, {**get_special_tokens(self.settings), **switches})

    def example(self, example: Example, characters: int | None = None) -> list[int]:
        """Return the tokens of an example's first `characters`."""
        text = self.text_of(example)
        is_marked = self.original and not isinstance(example.content, str)
        return ([] if is_marked else self.opening) + self.encode(text[:characters])

    def ask(self, prompt: str) -> list[int]:
        """Return the tokens of a conversation in which the user has said `prompt`."""
        return self.chat([{"role": "user", "content": prompt}])

    def require_tools_rendered(self, examples: Iterable[Example]) -> None:
        """Refuse chats whose tools the template ignores, though a step may read only a sample."""
        chats = (e for e in examples if not isinstance(e.content, str) and e.content.tools)
        for example in islice(chats, _MOST_CHATS_WITH_TOOLS):
            self.text_of(example)
