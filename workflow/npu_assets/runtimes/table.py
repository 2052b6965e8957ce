"""The runtimes that can run a language model's bundle."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from npu_assets.bundle.manifest import Manifest
from npu_assets.bundle.results import Check
from npu_assets.genai import chat as genai_chat
from npu_assets.genai import genai_config
from npu_assets.genai.structure import genai_checks
from npu_assets.genie import chat as genie_chat
from npu_assets.genie import genie_config
from npu_assets.genie.structure import genie_checks
from npu_assets.llm.decoder_network import DecoderNetwork
from npu_assets.qnn.readback import Binaries


class Chat(Protocol):
    capacity: int

    @property
    def is_full(self) -> bool: ...

    def reply(self, prompt: str, max_tokens: int) -> Iterator[str]: ...


@dataclass(frozen=True)
class LlmRuntime:
    config: str
    """The file by which a folder is known to be for it."""
    structure: Callable[[Path, Manifest, DecoderNetwork, Binaries], Iterable[Check]]
    chat: Callable[[Path, str | None], Chat]


RUNTIMES = {
    "genai": LlmRuntime(genai_config.CONFIG, genai_checks, genai_chat.start),
    "genie": LlmRuntime(genie_config.CONFIG, genie_checks, genie_chat.Chat),
}
