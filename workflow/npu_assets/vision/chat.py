"""A chat with pictures runs on a twin or a bundle, through GenAI or Genie."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from PIL.Image import Image

from npu_assets.base.errors import BuildError
from npu_assets.bundle.manifest import read_manifest
from npu_assets.runtimes.genai.loading import load_model
from npu_assets.runtimes.genai.tokenizer import GenaiTokenizer
from npu_assets.runtimes.genie.chat import open_session, refuse_schema
from npu_assets.text.chat_settings import ChatSettings, make_next_message
from npu_assets.text.chat_template import Conversation
from npu_assets.text.constraints import constrain_to_schema
from npu_assets.text.tokenizer import Tokenizer
from npu_assets.vision.prompts import (
    ContextFullError,
    PicturePrompt,
    PictureTokenizer,
    make_question,
)
from npu_assets.vision.tower_session import Rows, TowerSession
from npu_runner.sessions.genai import Images
from npu_runner.sessions.genie import embed_prompt


class Decoder(Protocol):
    """A decoder is loaded in one runtime, and answers prompts that have a tower's rows."""

    @property
    def is_full(self) -> bool:
        """Whether the context has no room for another token."""

    def generate(self, prompt: PicturePrompt, rows: Rows, max_tokens: int) -> Iterator[str]:
        """Yield the reply to a whole chat."""


class _GenaiDecoder:
    """This reuses the KV cache while the tokens, and the pictures among them, only grow."""

    def __init__(self, folder: Path, settings: ChatSettings) -> None:
        self._session = load_model(folder).start(greedy=False)
        self._tokenizer = GenaiTokenizer(folder)
        self._constraint = None if settings.schema is None else constrain_to_schema(settings.schema)

    @property
    def is_full(self) -> bool:
        return self._session.is_full

    def generate(self, prompt: PicturePrompt, rows: Rows, max_tokens: int) -> Iterator[str]:
        session, images = self._session, Images(prompt.places, rows, prompt.rope_positions)
        session.append(session.prepare_for(prompt.tokens, self._constraint, images))
        return map(self._tokenizer.stream().decode, session.generate(max_tokens))


class _GenieDecoder:
    """Genie gets the whole chat again at each turn, since it cannot rewind embeddings."""

    def __init__(self, folder: Path, settings: ChatSettings) -> None:
        refuse_schema(settings)
        model, self._folder = read_manifest(folder).model, folder
        self._longest_prompt = model["context_length"] - model["prompt_window"] + 1
        self._session = open_session(folder)

    @property
    def is_full(self) -> bool:
        return self._session.is_full

    def generate(self, prompt: PicturePrompt, rows: Rows, max_tokens: int) -> Iterator[str]:
        if len(prompt.tokens) > self._longest_prompt:
            raise ContextFullError(
                f"The context is full: the chat has {len(prompt.tokens)} tokens, and Genie takes"
                f" {self._longest_prompt}. Start a new one, or build with a longer context."
            )
        self._session.reset()
        self._session.append(embed_prompt(self._folder, prompt.tokens, prompt.places, rows))
        try:
            yield from self._session.generate(max_tokens)
        except RuntimeError as error:
            raise BuildError(str(error)) from error


def load_decoder(folder: Path, settings: ChatSettings, runtime: str) -> Decoder:
    """Load the decoder of a twin or a bundle in `genai` or `genie`."""
    return (_GenieDecoder if runtime == "genie" else _GenaiDecoder)(folder, settings)


class PictureChat:
    """This keeps a vision-language twin or bundle loaded, with the messages of one chat.

    `pictures` are shown with the turns of those numbers, which count from 0.
    """

    def __init__(
        self,
        folder: Path,
        settings: ChatSettings,
        runtime: str = "genai",
        pictures: Mapping[int, Sequence[Image]] | None = None,
    ) -> None:
        self._settings, self._pictures = settings, pictures or {}
        self._decoder = load_decoder(folder, settings, runtime)
        self._tower = TowerSession(folder)
        self._tokenizer = PictureTokenizer(Tokenizer(folder), self._tower.settings, dated=True)
        self._messages = settings.start_messages()
        self.capacity: int = self._tower.settings["context_length"]

    @property
    def is_full(self) -> bool:
        """Whether the context has no room for another token."""
        return self._decoder.is_full

    def answer(self, said: Conversation, max_tokens: int) -> Iterator[str]:
        """Yield the reply to any whole chat, whose `image` parts hold what `read_picture` gave."""
        prompt = self._tokenizer.encode(said)
        return self._decoder.generate(prompt, self._tower.run(prompt.tiles), max_tokens)

    def reply(self, prompt: str, max_tokens: int) -> Iterator[str]:
        """Yield the reply to the next turn."""
        turn = sum(message["role"] == "assistant" for message in self._messages)
        content = make_question(prompt, self._pictures.get(turn, ()))["content"]
        messages = [*self._messages, make_next_message(self._messages, content)]
        said = Conversation("", messages, self._settings.tools)
        text = ""
        for piece in self.answer(said, max_tokens):
            piece = piece if text else piece.lstrip(" ")  # the template writes that space itself
            yield piece
            text += piece
        self._messages = [*messages, self._settings.make_reply_message(text)]
