"""A bundle's tokenizer: text as `transformers` makes it, beside what stock GenAI makes of it."""

import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path

import onnxruntime_genai as og
import tokenizers

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.llm.chat_template import (
    Conversation,
    Message,
    basic_conversations,
    render_chat,
    undated,
)
from npu_assets.llm.examples import Example
from npu_assets.llm.vocabulary import (
    NORMALIZATION,
    normalize,
    opening_ids,
    own_tokenizer,
    special_tokens,
)

ORIGINAL = "original_chat_template"
"""In tokenizer_config.json, beside a template that is not the checkpoint's own. Empty for none."""

_MOST_CHATS_WITH_TOOLS = 64


class Tokenizer:
    """Reads a folder's tokenizer files. Its chat template gets a fixed day unless `dated`."""

    def __init__(self, folder: Path, *, dated: bool = False) -> None:
        self.folder, self.settings = folder, files.read_json(folder / "tokenizer_config.json")
        self._dated = dated
        shipped = self.settings.get("chat_template") or ""
        self.original: str = self.settings.get(ORIGINAL, shipped)
        self.template: str = self.original and (shipped if dated else undated(shipped))
        try:
            self._tokenizer = og.Tokenizer(str(folder))
        except RuntimeError as error:
            raise BuildError(
                f"ONNX Runtime GenAI cannot read the tokenizer: {error}. Use a checkpoint with a"
                " whole tokenizer.json of a kind that it supports."
            ) from error

    @cached_property
    def own(self) -> tokenizers.Tokenizer:
        """The same files as `transformers` reads them."""
        tokenizer = own_tokenizer(self.folder)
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
        return opening_ids(self.folder)

    def encode(self, text: str) -> list[int]:
        """Return the ids that `transformers` gives the text, with no BOS added."""
        return list(self.own.encode(text, add_special_tokens=False).ids)

    def encode_in_genai(self, text: str) -> list[int]:
        """Return the ids that GenAI gives the text in a program like the bundle's own."""
        text = normalize(text, self.settings.get(NORMALIZATION))
        return [int(token) for token in self._tokenizer.encode(text)] if text else []

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(map(self.stream().decode, tokens))

    def stream(self) -> og.TokenizerStream:
        return self._tokenizer.create_stream()

    def apply(self, template: str, said: Conversation) -> str:
        """Render a conversation with GenAI's template engine."""
        try:
            text = self._tokenizer.apply_chat_template(
                json.dumps(said.messages),
                template_str=template,
                tools=json.dumps(said.tools) if said.tools is not None else None,
                add_generation_prompt=said.ask,
            )
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0].rstrip(":.")
            raise BuildError(
                f"ONNX Runtime GenAI cannot render the chat template: {cause}. Put a simpler one"
                " in the checkpoint's chat_template.jinja."
            ) from error
        return str(text)

    def chat(self, messages: Sequence[Message], *, ask: bool = True) -> list[int]:
        """A conversation's tokens; with `ask`, up to where the model's reply starts."""
        if self.original:
            said, tokens = Conversation("", messages, ask=ask), special_tokens(self.settings)
            return self.encode(render_chat(self.original, said, tokens, dated=self._dated))
        return self.opening + self.encode("\n".join(message["content"] for message in messages))

    def text_of(self, example: Example, **switches: bool) -> str:
        """A chat as Jinja renders the original template."""
        return example.as_text(self.original, {**special_tokens(self.settings), **switches})

    def example(self, example: Example, characters: int | None = None) -> list[int]:
        """The tokens of its first `characters`."""
        text = self.text_of(example)
        is_marked = self.original and not isinstance(example.content, str)
        return ([] if is_marked else self.opening) + self.encode(text[:characters])

    def ask(self, prompt: str) -> list[int]:
        """The tokens of a conversation in which the user has said `prompt`."""
        return self.chat([{"role": "user", "content": prompt}])

    def require_tools_rendered(self, examples: Iterable[Example]) -> None:
        """Refuse chats whose tools the template ignores, though a step may read only a sample."""
        chats = (e for e in examples if not isinstance(e.content, str) and e.content.tools)
        for example in islice(chats, _MOST_CHATS_WITH_TOOLS):
            self.text_of(example)

    def require_genai_rendering(self) -> None:
        """Refuse a template with which GenAI cannot render so much as one question."""
        if self.template:
            self.apply(self.template, next(basic_conversations()))
