"""What is asked of AI Hub: an export, or a published archive."""

from pathlib import Path
from typing import ClassVar

from pydantic import BaseModel, ConfigDict

from npu_assets.base import files
from npu_assets.hub.journal import JOURNALS


class Request(BaseModel):
    """A request holds all that decides an export's result. Equal requests share one export."""

    model_config = ConfigDict(frozen=True)

    hub_model: str
    device: str
    context_length: int | tuple[int, ...]
    """One context is a number, as in the names of all journals that have only one."""
    prompt_window: int
    qairt_version: str | None
    exporter: tuple[str, ...]
    """The user's command, or the locked exporter's name and release."""

    @property
    def contexts(self) -> tuple[int, ...]:
        """The context lengths to compile, as a tuple even if there is one."""
        given = self.context_length
        return (given,) if isinstance(given, int) else given

    @property
    def journal(self) -> Path:
        """The path of this request's journal, which equal requests share."""
        return JOURNALS / f"{self.hub_model}-{files.digest(self.model_dump())}.json"

    def arguments(self, folder: Path) -> list[str]:
        """Return the arguments of `qai-hub-models export` that write the export to `folder`."""
        options = {
            "checkpoint": "DEFAULT_W4A16",  # Llama 3.2 1B would default to float activations
            "runtime": "geniex_qairt",
            "device": self.device,
            "context-lengths": ",".join(map(str, self.contexts)),
            "sequence-lengths": f"{self.prompt_window},1",
            "output-dir": folder,
        }
        words = [word for name, value in options.items() for word in (f"--{name}", str(value))]
        if self.qairt_version:  # the exporter works out inference options even if it runs none
            stages = ("compile", "link", "inference")
            words += [f"--{stage}-options=--qairt_version={self.qairt_version}" for stage in stages]
        return [self.hub_model, *words, "--skip-profiling"]


class Asset(BaseModel):
    """An asset is an archive that Qualcomm publishes."""

    model_config = ConfigDict(frozen=True)

    ARCHIVE: ClassVar[str] = "binaries.zip"
    RECEIPT: ClassVar[str] = "receipt.json"

    hub_model: str
    chipset: str
    release: str
    runtime: str | None

    @property
    def name(self) -> str:
        """The name under which the archive's checksum is recorded."""
        return "/".join(filter(None, (self.hub_model, self.release, self.chipset, self.runtime)))

    @property
    def runtimes(self) -> tuple[str, ...]:
        """The runtime labels to try. Plain context binaries have been published under each."""
        return (self.runtime,) if self.runtime else ("geniex_qairt", "genie", "qnn_context_binary")
