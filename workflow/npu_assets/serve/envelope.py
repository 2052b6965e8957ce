"""The fields that surround the choices of a reply, or of each chunk of it."""

import secrets
import time
from collections.abc import Iterator
from typing import Any

from npu_assets.serve.language_model import Usage
from npu_assets.serve.requests import GenerationRequest


class Envelope:
    """An envelope gives all chunks of one reply the same id, and counts its tokens."""

    def __init__(self, request: GenerationRequest, prefix: str, kind: str) -> None:
        self._wants_usage = request.stream_options.include_usage
        self._fields = {
            "id": f"{prefix}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": request.model,
        }
        self.usage = Usage()

    def wrap_chunk(self, choice: dict[str, Any]) -> dict[str, Any]:
        """Return one chunk of a stream."""
        return {**self._fields, "choices": [choice]}

    def wrap_whole(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        """Return a whole reply, with its usage."""
        return {**self._fields, "choices": choices, "usage": self.usage.to_json()}

    def end_stream(self) -> Iterator[dict[str, Any]]:
        """Yield a last chunk with the usage, if the client asked for one."""
        if self._wants_usage:
            yield self.wrap_whole([])
