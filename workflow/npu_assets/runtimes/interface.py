"""Every runtime of a language model provides this interface."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from npu_assets.bundle.manifest import Manifest
from npu_assets.bundle.results import Check
from npu_assets.llm.decoder_network import DecoderNetwork
from npu_assets.qnn.readback import Binaries
from npu_assets.text.chat_settings import ChatSettings


class Chat(Protocol):
    """A chat is a conversation in text with a twin or a bundle, on top of a runtime's `Session`."""

    capacity: int

    @property
    def is_full(self) -> bool:
        """Whether the context has no room for another token."""

    def reply(self, prompt: str, max_tokens: int) -> Iterator[str]:
        """Yield the reply to `prompt` piece by piece."""


@dataclass(frozen=True)
class LlmRuntime:
    """This describes one runtime. Its own rules, in rules/assemble.smk, write its files."""

    config: str
    """A folder that has this file is for the runtime."""
    check_structure: Callable[[Path, Manifest, DecoderNetwork, Binaries], Iterable[Check]]
    start_chat: Callable[[Path, ChatSettings], Chat] | None
    """A runtime that this project cannot drive has none."""
