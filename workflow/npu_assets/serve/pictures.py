"""A chat's pictures come within its request, and become rows for the decoder."""

import base64
import re
from collections.abc import Generator, Sequence
from pathlib import Path

import numpy as np

from npu_assets.serve.errors import ApiError
from npu_assets.text.tokenizer import Tokenizer
from npu_assets.vision.prompts import ContextFullError, PictureTokenizer, read_picture
from npu_assets.vision.tower_session import TowerSession
from npu_runner.sessions.genai import Images

_DATA_URL = re.compile(r"data:[^,]*;base64,(.*)", re.DOTALL | re.IGNORECASE)
_FORM = "Send the picture itself, as data:image/jpeg;base64,…"


def _decode_url(url: str) -> bytes:
    if not (found := _DATA_URL.fullmatch(url)):
        raise ApiError(f"The server fetches no URL and reads no path. {_FORM}", param="messages")
    try:
        return base64.b64decode("".join(found[1].split()), validate=True)
    except ValueError:
        raise ApiError(f"A picture's URL is not valid base64. {_FORM}", param="messages") from None


class PictureReader:
    """This is the tower of a vision-language twin or bundle."""

    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self._tower = TowerSession(folder)
        self._tokenizer = PictureTokenizer(tokenizer, self._tower.settings)

    def read(
        self, text: str, urls: Sequence[str]
    ) -> Generator[None, None, tuple[list[int], Images]]:
        """Return a rendered chat's tokens and images. It yields after each run of the tower."""
        contents = list(map(_decode_url, urls))
        try:
            prompt = self._tokenizer.encode_text(text, map(read_picture, contents), len(contents))
        except ContextFullError as error:
            raise ApiError(str(error), code="context_length_exceeded") from None
        rows = [self._tower.run([])]
        for tile in prompt.tiles:
            rows.append(self._tower.run([tile]))
            yield None
        return prompt.tokens, Images(prompt.places, np.concatenate(rows), prompt.rope_positions)
