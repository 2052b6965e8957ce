"""The settings of the sources that bring context binaries, and no weights."""

import re
from collections.abc import Iterable
from pathlib import Path

from npu_assets.base.errors import BuildError
from npu_assets.config.entry import is_hub_id
from npu_assets.config.model_files import NOTICES, SETTINGS, matching
from npu_assets.flow.pinned import Pinned
from npu_assets.flow.recipes.llm import LlmRecipe
from npu_assets.hub.checksums import CHECKSUMS, read_checksums
from npu_assets.hub.delivery import ESSENTIAL, Item, opened
from npu_assets.hub.preflight import too_new
from npu_assets.hub.request import Asset, Request

_NO_TWIN = "Context binaries do not give up their weights, so there is no twin to measure."


class DeliveredRecipe(LlmRecipe):
    ships_unshared = True  # or else the emulator says that it cannot load them
    delivery: Pinned | None = None
    """The user's folder or zip, by its binaries."""
    beside: Pinned | None = None
    """The same, by the config and tokenizer files in it."""
    member = ""
    """The file in the delivery that holds all, if it is not the delivery itself."""

    def read_entry(self) -> None:
        super().read_entry()
        self.skipped["twin"] = _NO_TWIN
        self.emulator_answers = self.validation.answers
        self.chosen_context = self.context_length


class ExportRecipe(DeliveredRecipe):
    def read_entry(self) -> None:
        super().read_entry()
        entry, known = self.entry, self.entry.known
        self.origin, self.asked = {"hub_model": entry.hub_model}, {"precision": entry.precision}
        self.export_mb = 1000 * (known.memory_gb if known and known.memory_gb else 1)
        if entry.hub_jobs:
            self.job_ids = self.origin["hub_jobs"] = sorted(set(entry.hub_jobs))
            if "context_length" not in entry.model_fields_set:
                self.chosen_context = None
        else:
            if not (exporter := entry.export_command):
                # Its release decides an export. The rest of the lock may change without a new one.
                self.environment = known.environment
                exporter = re.findall(r"^qai-hub-models==\S+", self.lock.path.read_text(), re.M)
                self.origin["exporter"] = exporter[0]
            shape = {"context_length", "prompt_window", "qairt_version"}
            self.request = Request(
                hub_model=entry.hub_model,
                device=self.chip.hub_device or "",
                exporter=exporter,
                **entry.model_dump(include=shape) | {"context_length": self.asked_contexts},
            )
            self.asked |= self.request.model_dump(include=shape)
            if fault := too_new(entry.qairt_version or "", self.sdk):
                raise self.refusal(fault)
        self.use_checkpoint(entry.tokenizer_source)
        self.model = entry.hub_model


class PrebuiltRecipe(DeliveredRecipe):
    environment, member = "export-cli", Asset.ARCHIVE

    def read_entry(self) -> None:
        super().read_entry()
        entry, known = self.entry, self.entry.known
        self.asset = Asset(
            hub_model=entry.hub_model,
            chipset=self.chip.hub_chipsets[0],
            release=entry.hub_release,
            runtime=entry.hub_runtime,
        )
        if self.config.locked and self.asset.name not in read_checksums():
            raise BuildError(
                f"{self.name}: {CHECKSUMS} has no checksum for {self.asset.name}, and `locked` is"
                " set. Build it once without `locked`."
            )
        self.origin = entry.model_dump(include={"hub_model", "hub_release"})
        self.asked = {"precision": entry.precision}
        if chosen := entry.checkpoint or (known and known.bare and known.checkpoint):
            self.use_checkpoint(chosen)
        self.model = entry.hub_model


def _paths(items: Iterable[Item]) -> list[Path]:
    return [item.place for item in items if isinstance(item.place, Path)]


class BinariesRecipe(DeliveredRecipe):
    def read_entry(self) -> None:
        super().read_entry()
        path, checkpoint = self.entry.path, self.entry.checkpoint
        if not (path.is_dir() or path.is_file()):
            self.pin("path", path)  # words the fault
        with opened(path) as delivery:
            binaries, own = delivery.binaries(), delivery.model_files()
        missing = [name for name in ESSENTIAL if name not in own]
        if missing and not checkpoint:
            raise self.refusal(
                f"{path} has no {', '.join(missing)}. Set `checkpoint` to the Hugging Face id or"
                " folder of the model that the binaries were made from."
            )
        self.delivery = self.pin("path", path, _paths(binaries.values()), ["**/*.bin"])
        self.origin = {"path": path.resolve().name, "binaries_sha256": self.delivery.sha256}
        self.model = path.resolve().stem
        # A folder is the user's choice of files. An id only names the model, and may be gated.
        if checkpoint and (missing or not is_hub_id(checkpoint)):
            self.use_checkpoint(checkpoint)
            self.beside = self.pins.hashed(
                path, _paths(i for i in own.values() if i.name.suffix == ".json")
            )
        else:
            found = _paths(own.values())
            self._with_notices = {"beside": self.pin("checkpoint", path, found)}
            notices = {notice for file in found for notice in matching(file.parent, NOTICES)}
            self.beside = self.pins.hashed(path, set(found) - notices, SETTINGS)
