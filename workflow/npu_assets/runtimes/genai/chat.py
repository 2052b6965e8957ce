"""`chat` talks to a twin or a bundle through GenAI."""

from collections.abc import Iterator
from pathlib import Path

from npu_assets.base.errors import BuildError
from npu_assets.runtimes.genai.loading import load_model
from npu_assets.runtimes.genai.tokenizer import GenaiTokenizer
from npu_assets.text.chat_settings import ChatSettings, make_next_message
from npu_assets.text.constraints import constrain_to_schema
from npu_runner.sessions.genai import Model


class Chat:
    """A chat keeps its messages, and reuses GenAI's KV cache between turns where it can."""

    def __init__(self, model: Model, settings: ChatSettings) -> None:
        self.model, self.capacity = model, model.capacity
        self._tokenizer = GenaiTokenizer(model.folder, dated=True)
        self._settings, self._messages = settings, settings.start_messages()
        schema = settings.schema
        self._constraint = None if schema is None else constrain_to_schema(schema)
        self._session = model.start(greedy=False)

    @property
    def is_full(self) -> bool:
        """Whether the context has no room for another token."""
        return self._session.is_full

    def reply(self, prompt: str, max_tokens: int) -> Iterator[str]:
        """Yield the reply to `prompt` piece by piece."""
        messages = [*self._messages, make_next_message(self._messages, prompt)]
        whole = self._tokenizer.render(
            messages, self._settings.tools, may_think=not self._constraint
        )
        tokens = self._tokenizer.chat_opening + self._tokenizer.encode(whole)
        if not tokens:
            raise BuildError("The prompt is empty. Write something.")
        if len(tokens) >= self.model.capacity:
            raise BuildError(
                f"The context is full: the conversation has {len(tokens)} tokens, and this model"
                f" holds {self.model.capacity}. Start a new one, or build with a longer context."
            )
        self._session.append(self._session.prepare_for(tokens, self._constraint))
        stream, text = self._tokenizer.stream(), ""
        for token in self._session.generate(max_tokens):
            piece = stream.decode(token)
            yield piece
            text += piece
        self._messages = [*messages, self._settings.make_reply_message(text)]


def start(folder: Path, settings: ChatSettings) -> Chat:
    """Load a twin or a bundle in GenAI, and begin a conversation with it."""
    return Chat(load_model(folder), settings)
