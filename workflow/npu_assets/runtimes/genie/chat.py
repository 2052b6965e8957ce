"""`chat` talks to a bundle through Genie."""

import platform
from collections.abc import Iterator
from pathlib import Path

from npu_assets.base.errors import BuildError
from npu_assets.bundle.manifest import read_manifest
from npu_assets.runtimes.genie.prompts import Prompts
from npu_assets.text.chat_settings import ChatSettings, make_next_message
from npu_runner.sessions import genie


def open_session(folder: Path) -> genie.GenieSession:
    """Load a bundle in Genie, which on x86-64 uses the emulator."""
    emulator = platform.machine() == "x86_64"
    if emulator and read_manifest(folder).model["weight_sharing"]:
        raise BuildError(
            f"{folder} shares weights between graphs, which the x86 emulator cannot load."
            " Build it with `weight_sharing: false`."
        )
    try:
        return genie.GenieSession(folder, genie.read_config(folder, emulator=emulator))
    except (RuntimeError, OSError) as error:
        raise BuildError(f"{folder} does not load. {error} Try `npu-assets verify`.") from error


def refuse_schema(settings: ChatSettings) -> None:
    """Refuse a conversation with a schema, which Genie cannot hold a reply to."""
    if settings.schema is not None:
        raise BuildError("Only GenAI takes --schema. Use the twin, or a bundle that is for it.")


class Chat:
    """A chat keeps its messages, and sends Genie only the text that its KV cache lacks."""

    def __init__(self, folder: Path, settings: ChatSettings) -> None:
        refuse_schema(settings)
        model = read_manifest(folder).model
        self.capacity: int = model["context_length"]
        self._longest_prompt: int = self.capacity - model["prompt_window"] + 1
        self._prompts = Prompts(folder, model["eos_token_ids"], dated=True)
        self._settings, self._messages = settings, settings.start_messages()
        self._known: str | None = None
        """What Genie holds, if its last reply came to an end."""
        self._session = open_session(folder)

    @property
    def is_full(self) -> bool:
        """Whether the context has no room for another token."""
        return self._session.is_full

    def reply(self, prompt: str, max_tokens: int) -> Iterator[str]:
        """Yield the reply to `prompt` piece by piece."""
        messages = [*self._messages, make_next_message(self._messages, prompt)]
        whole = self._prompts.render(messages, self._settings.tools)
        count = len(self._prompts.tokenizer.encode(whole, add_special_tokens=False))
        if not count:
            raise BuildError("The prompt is empty. Write something.")
        if count > self._longest_prompt:
            raise BuildError(
                f"The context is full: the conversation has {count} tokens, and Genie takes"
                f" {self._longest_prompt}. Start a new one, or build with a longer context."
            )
        goes_on = self._known and whole.startswith(self._known)
        rest = self._prompts.strip_eos(whole[len(self._known or "") :]) if goes_on else None
        if not rest:
            self._session.reset()
        self._session.append(rest or whole)
        said = []
        try:
            for piece in self._session.generate(max_tokens):
                said.append(piece)
                yield piece
        except RuntimeError as error:
            raise BuildError(str(error)) from error
        self._known = whole + "".join(said) if len(said) < max_tokens else None
        self._messages = [*messages, self._settings.make_reply_message("".join(said))]
