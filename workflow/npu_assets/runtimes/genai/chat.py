"""`chat` talks to a twin or a bundle through GenAI."""

from collections.abc import Iterator
from pathlib import Path

from npu_assets.base.errors import BuildError
from npu_assets.runtimes.genai.loading import load_model
from npu_assets.runtimes.genai.tokenizer import GenaiTokenizer
from npu_assets.text.chat_template import Message
from npu_runner.sessions.genai import Model


class Chat:
    """A chat keeps its messages, and reuses GenAI's KV cache between turns where it can."""

    def __init__(self, model: Model, system: str | None = None) -> None:
        self.model, self.capacity = model, model.capacity
        self._tokenizer = GenaiTokenizer(model.folder, dated=True)
        self._messages: list[Message] = [{"role": "system", "content": system}] if system else []
        self._session = model.start(greedy=False)

    @property
    def is_full(self) -> bool:
        """Whether the context has no room for another token."""
        return self._session.is_full

    def reply(self, prompt: str, max_tokens: int) -> Iterator[str]:
        """Yield the reply to `prompt` piece by piece."""
        messages = [*self._messages, {"role": "user", "content": prompt}]
        tokens = self._tokenizer.chat(messages)
        if not tokens:
            raise BuildError("The prompt is empty. Write something.")
        if len(tokens) >= self.model.capacity:
            raise BuildError(
                f"The context is full: the conversation has {len(tokens)} tokens, and this model"
                f" holds {self.model.capacity}. Start a new one, or build with a longer context."
            )
        known = self._session.tokens
        is_rewritten = len(known) >= len(tokens) or tokens[: len(known)] != known  # by the template
        if is_rewritten or (known and self.model.has_one_turn):
            self._session.reset()
        self._session.append(tokens[len(self._session.tokens) :])
        stream, text = self._tokenizer.stream(), ""
        for token in self._session.generate(max_tokens):
            piece = stream.decode(token)
            yield piece
            text += piece
        self._messages = [*messages, {"role": "assistant", "content": text}]


def start(folder: Path, system: str | None) -> Chat:
    """Load a twin or a bundle in GenAI, and begin a conversation with it."""
    return Chat(load_model(folder), system)
