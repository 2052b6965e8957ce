"""A chat with pictures becomes tokens here, and the tiles whose rows fill the pictures' tokens."""

import hashlib
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.text.chat_template import Conversation, Message, render_conversation
from npu_assets.text.tokenizer import Tokenizer
from npu_assets.text.vocabulary import get_special_tokens
from npu_assets.vision.towers.tower import Tower
from npu_runner.picture_input import (
    PictureError,
    Pixels,
    make_rope_positions,
    open_picture,
    prepare_picture,
)

_DEFAULT_IMAGE_TOKEN_IDS = {"idefics3": 128257, "smolvlm": 128257}
_QWEN_IMAGE_TOKEN_ID = 151655


def read_picture(source: Path | bytes) -> Image:
    """Read a picture from its file, or from that file's bytes."""
    if isinstance(source, Path) and not source.is_file():
        raise BuildError(f"There is no picture {source}. Check the path.")
    try:
        return open_picture(source if isinstance(source, Path) else io.BytesIO(source))
    except PictureError as error:
        raise BuildError(
            f"{source if isinstance(source, Path) else 'A picture'} {error}"
        ) from error


def digest_tile(tile: Pixels) -> str:
    """Identify a tile by its pixels."""
    return hashlib.sha256(str(tile.shape).encode() + tile.tobytes()).hexdigest()


def make_question(text: str, pictures: Sequence[Image | Path]) -> Message:
    """Return a user's message in the form of `transformers`, with the pictures before the text."""
    if not pictures:
        return {"role": "user", "content": text}
    parts = [{"type": "image", "image": picture} for picture in pictures]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def list_pictures(messages: Sequence[Message]) -> list[Image]:
    """Return a chat's pictures, in order."""
    lists = (message["content"] for message in messages if isinstance(message.get("content"), list))
    return [part["image"] for parts in lists for part in parts if part["type"] == "image"]


def make_settings(
    checkpoint: Path, tower: Tower, tokenizer: Tokenizer, context_length: int
) -> dict[str, Any]:
    """Return all that it takes to write a picture into a prompt, as vision.json has it."""
    config = files.read_json(checkpoint / "config.json")
    default = _DEFAULT_IMAGE_TOKEN_IDS.get(config["model_type"], _QWEN_IMAGE_TOKEN_ID)
    token_id = config.get("image_token_id", default)
    token = tokenizer.own.id_to_token(token_id)
    if not token or tokenizer.encode(token * 2) != [token_id] * 2:
        raise BuildError(
            f"The tokenizer has no added token for image_token_id {token_id}. Use the tokenizer"
            " files that were saved with the weights."
        )
    if not tokenizer.original:
        raise BuildError(
            "The checkpoint has no chat template, which says where a picture goes. Add the base"
            " model's chat_template.jinja or chat_template.json."
        )
    own = {"image_token": token, "image_token_id": token_id, "context_length": context_length}
    return {"format_version": 1, **own, **tower.settings}


@dataclass(frozen=True)
class PicturePrompt:
    """This is a tokenised chat. The tower's rows for `tiles`, end to end, belong at `places`."""

    tokens: list[int]
    tiles: list[Pixels]
    places: NDArray[np.intp]
    rope_positions: NDArray[np.int32]
    """Only a decoder with M-RoPE reads these."""


class PictureTokenizer:
    """This tokenises chats whose messages may have parts of the type `image`."""

    def __init__(
        self, tokenizer: Tokenizer, settings: Mapping[str, Any], *, dated: bool = False
    ) -> None:
        self.tokenizer, self.settings, self._dated = tokenizer, settings, dated

    def render(self, said: Conversation) -> str:
        """Return the chat's text, with one image token for each picture."""
        tokens = get_special_tokens(self.tokenizer.settings)
        return render_conversation(self.tokenizer.original, said, tokens, dated=self._dated)

    def encode(self, said: Conversation) -> PicturePrompt:
        """Tokenise a chat, and refuse one that leaves the context no room for a reply."""
        pictures = list_pictures(said.messages)
        return self.encode_text(self.render(said), pictures, len(pictures), said.title)

    def encode_text(
        self, rendered: str, pictures: Iterable[Image], count: int, title: str = ""
    ) -> PicturePrompt:
        """Tokenise a rendered chat with its `count` pictures, which are taken one at a time."""
        settings, place = self.settings, f"{title}: the" if title else "The"
        token, context = settings["image_token"], settings["context_length"]
        text, *rest = rendered.split(token)
        if len(rest) != count:
            raise BuildError(
                f"{place} chat has {count} pictures, but {token} stands in its text {len(rest)}"
                " times. Take that token out of the messages."
            )
        tiles = []
        for picture, following in zip(pictures, rest, strict=True):
            own_tiles, picture_text = prepare_picture(picture, settings)
            tiles += own_tiles
            text += picture_text + following
            if text.count(token) >= context:
                break  # the chat is refused below, with no more pictures decoded
        tokens = self.tokenizer.encode(text)
        places = np.flatnonzero(np.equal(tokens, settings["image_token_id"]))
        if len(tokens) >= context:
            raise ContextFullError(
                f"{place} context is full: the chat has at least {len(tokens)} tokens,"
                f" {len(places)} of them for pictures, and this model holds {context}. Shorten it,"
                " or build with a longer context_length or fewer image_tiles."
            )
        gridded = tiles if "cell_size" in settings else []
        return PicturePrompt(
            tokens, tiles, places, make_rope_positions(places.tolist(), gridded, settings)
        )


class ContextFullError(BuildError):
    """A chat does not fit in the context."""
