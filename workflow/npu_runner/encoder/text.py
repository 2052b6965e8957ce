"""Texts become the padded token ids that an encoder's graph takes."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

TOKENIZER = "tokenizer.json"
_SURROGATE = re.compile(r"[\ud800-\udfff]")  # Python keeps bytes that it cannot decode as these


class Tokens(NamedTuple):
    """These are the tokens of one text or pair, cut to the model's length."""

    encoding: Any
    """This is an `Encoding` of the package `tokenizers`."""
    dropped: int
    """The number of tokens that did not fit."""


class TextEncoder:
    """A text encoder tokenises as the checkpoint does. `settings` is `text` of task.json."""

    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        self._path, self._settings = folder / TOKENIZER, settings
        self._whole = self._load_tokenizer()

    def _load_tokenizer(self) -> Any:
        from tokenizers import Tokenizer  # a model for pictures does without it

        return Tokenizer.from_str(self._path.read_text("utf-8"))

    @cached_property
    def _truncating(self) -> Any:
        tokenizer = self._load_tokenizer()
        side = self._settings["truncation_side"]
        tokenizer.enable_truncation(self._settings["length"], direction=side)
        return tokenizer

    def tokenize(self, texts: Sequence[str]) -> Tokens:
        """Tokenise one text or a pair. Of a pair that is too long, the longer text is cut first."""
        if any(_SURROGATE.search(text) for text in texts):
            raise ValueError("The text is not valid UTF-8. Convert it from its own encoding.")
        texts = [self._settings.get("prompt", "") + texts[0], *texts[1:]]
        if self._settings.get("lower_case"):
            texts = [text.lower() for text in texts]
        whole = self._whole.encode(*texts)
        if not len(whole):
            raise ValueError("The text has no tokens. Give one that is not empty.")
        if len(whole) <= self._settings["length"]:
            return Tokens(whole, 0)
        cut = self._truncating.encode(*texts)
        return Tokens(cut, len(whole) - len(cut))

    def pad(self, tokens: Tokens, length: int) -> list[NDArray[np.int32]]:
        """Return the graph's inputs in their order, padded on the right to `length`."""
        encoding, padding = tokens.encoding, length - len(tokens.encoding)
        rows = {
            "input_ids": encoding.ids + [self._settings["pad_id"]] * padding,
            "token_type_ids": encoding.type_ids + [0] * padding,
            "attention_mask": [1] * len(encoding) + [0] * padding,
        }
        return [np.array([rows[name]], np.int32) for name in self._settings["inputs"]]
