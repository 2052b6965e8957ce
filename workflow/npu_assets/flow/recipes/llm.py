"""The settings that language models of every source have."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, get_args

from npu_assets.config.entry import RuntimeName, is_hub_id
from npu_assets.config.model_files import (
    ADAPTER,
    DESCRIPTIVE,
    GGUF,
    NOTICES,
    SETTINGS,
    WEIGHTS,
    matching,
    require_weights,
)
from npu_assets.config.runtime import Runtime, Sampling
from npu_assets.flow.pinned import Pinned
from npu_assets.flow.recipes.common import Recipe
from npu_assets.qnn.sdk import find_utility


class LlmRecipe(Recipe):
    check_scripts = ("check_llm.py", "check_genie.py", "genie_dialog.py", "task_scoring.py")
    packages = (*Recipe.packages, "onnxruntime-genai")
    checkpoint_files = SETTINGS
    checkpoint: Pinned | None = None
    """The user's folder, without its README and licences."""
    lora: Pinned | None = None
    hub_lora: "LlmRecipe | None" = None
    """An adapter that is not in the checkpoint: the user's folder, or what fetches it."""
    chosen_context: int | None = None
    """Which context to take where the binaries hold several; by default the longest."""

    def read_entry(self) -> None:
        self.title, self.required = self.name, self.entry.runtimes or ()
        self.runtimes = self.required or get_args(RuntimeName)
        self.has_own_sampling = self.runtime.sampling != Sampling()
        self.needs_genie = "genie" in self.required
        if "genai" not in self.runtimes:
            self.packages = Recipe.packages
        if isinstance(contexts := self.entry.context_length, tuple):
            self.context_length = contexts[-1]
            self.contexts = list(contexts if "genie" in self.runtimes else contexts[-1:])
            self.asked_contexts = self.contexts if self.contexts[1:] else self.context_length
        self.asked: dict[str, Any] = {}
        self.utility = self.sdk and self.pins.hashed(find_utility(self.sdk))
        self._with_notices: dict[str, Pinned] = {}
        self.device_settings = {
            "max_kl": self.validation.max_emulator_kl,
            "answers": self.validation.answers,
        }
        self.tasks = self.validation.tasks and self.pin("validation.tasks", self.validation.tasks)
        if self.tasks:
            self.device_settings["max_task_drop"] = self.validation.max_task_drop

    def settle(self) -> None:
        _ = self.hub_lora and self.hub_lora.commit
        super().settle()

    def use_checkpoint(self, checkpoint: str, *, weights: bool = False) -> None:
        if checkpoint.lower().endswith(".gguf"):
            raise self.refusal(f"{checkpoint} {GGUF}")
        if is_hub_id(checkpoint):
            self.repository, self.weights = checkpoint, weights
            self.model = checkpoint.partition("/")[2]
            return
        folder = Path(checkpoint)
        if not (folder / "config.json").is_file():
            if ggufs := folder.is_dir() and matching(folder, ["*.gguf"]):
                raise self.refusal(f"{ggufs[0]} {GGUF}")
            raise self.refusal(
                f"the checkpoint '{checkpoint}' is neither a folder that holds config.json nor a"
                " Hugging Face id such as owner/model. Correct `checkpoint`."
            )
        shards = require_weights(folder) if weights else ()  # or the lock would take their absence
        read = {*matching(folder, (*SETTINGS, *(ADAPTER if weights else ()))), *shards}
        listed = matching(folder, (*NOTICES, *(WEIGHTS if weights else ())))
        whole = self.pin("checkpoint", folder, read.union(listed))
        self.checkpoint = self.pins.hashed(folder, read, (*SETTINGS, *(WEIGHTS if weights else ())))
        described = self.pins.hashed(folder, matching(folder, DESCRIPTIVE), DESCRIPTIVE)
        self._with_notices = {"checkpoint": replace(described, sha256=whole.sha256)}
        self.model = folder.absolute().name
        self.origin |= {"checkpoint": self.model, "sha256": whole.sha256}

    @cached_property
    def with_notices(self) -> Self:
        """The checkpoint's README and licences count only where they are read."""
        return self.but(**self._with_notices)

    @cached_property
    def trial(self) -> Self:
        """The bundle for the emulator: the same graphs, without all that cannot change a number."""
        runtime = Runtime(low_memory=self.runtime.low_memory)
        name = f"{self.name}-trial"
        return self.but(name=name, title="trial", runtime=runtime, _with_notices={}, shared=False)

    @property
    def provenance(self) -> dict[str, Any]:
        """For the manifest: where the model came from."""
        if self.title != self.name:
            return {"kind": self.source}
        fetched = {"checkpoint": self.repository, "revision": self.commit}
        lora = {"adapter_revision": self.hub_lora.commit} if self.hub_lora else {}
        return {"kind": self.source, **self.origin, **(fetched if self.repository else {}), **lora}

    @property
    def settings(self) -> dict[str, Any]:
        """For the manifest: what was asked for. The structure level holds the binaries to it."""
        sharing = {"weight_sharing": self.shared} if "weight_sharing" in self.asked else {}
        return {**self.asked, **sharing, "runtime": self.runtime}
