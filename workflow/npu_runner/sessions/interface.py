"""A language model runs behind this interface, whatever the runtime."""

from collections.abc import Iterator, Sequence
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]

Prompt = TypeVar("Prompt", contravariant=True)
Piece = TypeVar("Piece", covariant=True)


class Session(Protocol[Prompt, Piece]):
    """A session is one conversation with a model, which holds it in its KV cache.

    Every runtime takes token ids as a `Prompt`, and Genie takes text too. A `Piece` of a reply is
    a token id from GenAI, and text from Genie.
    """

    @property
    def is_full(self) -> bool:
        """Whether the context has no room for another token."""

    def append(self, prompt: Prompt, /) -> None:
        """Add a prompt to the conversation. It goes through the prompt graphs."""

    def logits(self) -> Logits:
        """Return the logits of the next token."""

    def generate(self, max_tokens: int) -> Iterator[Piece]:
        """Yield the model's reply, up to an EOS, `max_tokens` or the end of the context."""

    def force_reply(self, tokens: Sequence[int]) -> Logits:
        """Have the model reply with `tokens`, which go through the token graphs.

        The result has a row of logits before the first of them, and a row after each.
        """

    def reset(self) -> None:
        """Start a new conversation."""

    def close(self) -> None:
        """Free what the session holds. It cannot be used afterwards."""


def score_reply(
    session: Session[Sequence[int], object], prompt: Sequence[int], reply: Sequence[int]
) -> Logits:
    """In a new conversation, return the logits after `prompt` and after each token of `reply`."""
    session.reset()
    session.append(prompt)
    return session.force_reply(reply)
