"""This shows what stock GenAI makes of a folder's tokenizer files and chat template."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import onnxruntime_genai as og

from npu_assets.base.errors import BuildError
from npu_assets.runtimes.genai.template_gaps import list_gaps
from npu_assets.text.chat_template import Conversation, freeze_date, list_basic_conversations
from npu_assets.text.tokenizer import Tokenizer
from npu_assets.text.vocabulary import NORMALIZATION
from npu_runner.normalization import normalize
from npu_runner.sessions.text_stream import TextStream, read_special_tokens, select_call_markers


class GenaiTokenizer(Tokenizer):
    """This `Tokenizer` has GenAI's own beside it. `template` is the one that GenAI is given."""

    def __init__(self, folder: Path, *, dated: bool = False) -> None:
        super().__init__(folder, dated=dated)
        shipped = self.settings.get("chat_template") or ""
        self.template: str = self.original and (shipped if dated else freeze_date(shipped))
        try:
            self._tokenizer = og.Tokenizer(str(folder))
        except RuntimeError as error:
            raise BuildError(
                f"ONNX Runtime GenAI cannot read the tokenizer: {error}. Use a checkpoint with a"
                " whole tokenizer.json of a kind that it supports."
            ) from error

    def encode_in_genai(self, text: str) -> list[int]:
        """Return the ids that GenAI gives the text in a program like the bundle's own."""
        text = normalize(text, self.settings.get(NORMALIZATION))
        return [int(token) for token in self._tokenizer.encode(text)] if text else []

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text that `stream` gives for these tokens."""
        return "".join(map(self.stream().decode, tokens))

    @cached_property
    def _special_tokens(self) -> dict[int, str]:
        return read_special_tokens(self.folder)

    @cached_property
    def _call_markers(self) -> dict[int, str]:
        return select_call_markers(self._special_tokens)

    def stream(self) -> TextStream:
        """Return a decoder that takes one token at a time, and shows the markers of tool calls."""
        return TextStream(self._tokenizer, self._call_markers)

    def spell_prompt(self, tokens: Sequence[int]) -> list[str]:
        """Return the text of each token, special ones included. An opening BOS has none."""
        pieces = list(map(TextStream(self._tokenizer, self._special_tokens).decode, tokens))
        count = len(self.opening)
        if list(tokens[:count]) == self.opening:
            pieces[:count] = [""] * count
        return pieces

    def apply(self, template: str, said: Conversation) -> str:
        """Render a conversation with GenAI's template engine."""
        try:
            text = self._tokenizer.apply_chat_template(
                json.dumps(said.messages),
                template_str=template,
                tools=json.dumps(said.tools) if said.tools is not None else None,
                add_generation_prompt=said.ask,
            )
        except (RuntimeError, UnicodeDecodeError) as error:  # its slices can cut a character
            cause = str(error).strip().partition("\n")[0].rstrip(":.")
            if gaps := list_gaps(template, self._has_filter):
                cause = f"it lacks {' and '.join(gaps)} ({cause})"
            raise BuildError(
                f"ONNX Runtime GenAI cannot render the chat template: {cause}. Put a simpler one"
                " in the checkpoint's chat_template.jinja."
            ) from error
        return str(text)

    def _has_filter(self, name: str) -> bool:
        """GenAI keeps its filters among a template's variables."""
        template = f"{{{{ 'yes' if {name} is defined else 'no' }}}}"
        said = json.dumps(next(list_basic_conversations()).messages)
        return bool(self._tokenizer.apply_chat_template(said, template_str=template) == "yes")

    def require_genai_rendering(self) -> None:
        """Refuse a template with which GenAI cannot render so much as one question."""
        if self.template:
            self.apply(self.template, next(list_basic_conversations()))
