"""GenAI's own tokenizer, which is the one that the device uses."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path

import onnxruntime_genai as og

from npu_assets.base import files
from npu_assets.base.errors import BuildError

Message = Mapping[str, str]

_FIXED_DAY = date(2025, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


class Tokenizer:
    """Reads a folder's tokenizer files. Its chat template gets a fixed day unless `dated`."""

    def __init__(self, folder: Path, *, dated: bool = False) -> None:
        template = files.read_json(folder / "tokenizer_config.json").get("chat_template") or ""
        self.template: str = template if dated else _TODAY.sub(_fixed_day, template)
        try:
            self._tokenizer = og.Tokenizer(str(folder))
        except RuntimeError as error:
            raise BuildError(
                f"ONNX Runtime GenAI cannot read the tokenizer: {error}. Use a checkpoint with a"
                " whole tokenizer.json of a kind that it supports."
            ) from error

    def encode(self, text: str) -> list[int]:
        return [int(token) for token in self._tokenizer.encode(text)] if text else []

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(map(self.stream().decode, tokens))

    def stream(self) -> og.TokenizerStream:
        return self._tokenizer.create_stream()

    def render(self, messages: Sequence[Message], *, ask: bool = True) -> str:
        """A conversation as text; with `ask`, up to where the model's reply starts."""
        if not self.template:
            return "\n".join(message["content"] for message in messages)
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    json.dumps(messages), template_str=self.template, add_generation_prompt=ask
                )
            )
        except RuntimeError as error:
            raise BuildError(
                f"ONNX Runtime GenAI cannot render the chat template: {str(error).strip()}."
                " Put a simpler one in the checkpoint's chat_template.jinja."
            ) from error

    def ask(self, prompt: str) -> list[int]:
        """The tokens of a conversation in which the user has said `prompt`."""
        return self.encode(self.render([{"role": "user", "content": prompt}]))


def _fixed_day(call: re.Match[str]) -> str:
    return json.dumps(_FIXED_DAY.strftime(call[2]))
