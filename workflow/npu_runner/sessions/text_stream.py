"""GenAI's decoder hides every special token. Some of them are needed, such as a tool call's."""

import json
from collections.abc import Mapping
from pathlib import Path

import onnxruntime_genai as og

from npu_runner.tool_calls import MARKERS


def read_special_tokens(folder: Path) -> dict[int, str]:
    """Return the text of each special token of a folder's tokenizer, by its id."""
    added = json.loads((folder / "tokenizer.json").read_bytes()).get("added_tokens") or []
    return {token["id"]: token["content"] for token in added if token.get("special")}


def select_call_markers(tokens: Mapping[int, str]) -> dict[int, str]:
    """Return those of the tokens that mark a tool call."""
    return {token: text for token, text in tokens.items() if text in MARKERS}


class TextStream:
    """A stream decodes one token at a time, and spells out the special tokens that are `shown`."""

    def __init__(self, tokenizer: og.Tokenizer, shown: Mapping[int, str]) -> None:
        self._stream, self._shown = tokenizer.create_stream(), shown

    def decode(self, token: int) -> str:
        """Return the text that this token completes."""
        text: str = self._stream.decode(token)
        return self._shown.get(token, text)
