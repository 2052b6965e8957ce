"""The plans of language models share these settings, whatever their source."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self, TypeVar, get_args

from npu_assets.config.entry import LlmEntry, RuntimeName
from npu_assets.config.hub import BinariesEntry, HubExportEntry, HubPrebuiltEntry
from npu_assets.config.local import LocalEntry
from npu_assets.config.model_files import SETTINGS
from npu_assets.config.runtime import Runtime, Sampling
from npu_assets.config.settings import Variant
from npu_assets.flow.pinned import Pinned
from npu_assets.flow.pins import Pinboard
from npu_assets.flow.plans.attachments import pin_samples
from npu_assets.flow.plans.common import Plan
from npu_assets.flow.plans.origin import Origin
from npu_assets.flow.plans.tools import Tools
from npu_assets.qnn.sdk import find_utility

E = TypeVar(
    "E", bound=LocalEntry | HubExportEntry | HubPrebuiltEntry | BinariesEntry, covariant=True
)

_CHECK_SCRIPTS = ("check_llm.py", "check_genie.py")


def find_tools(pins: Pinboard) -> Tools:
    """Return the tools for a language model, or refuse an SDK that has no reader for this host."""
    sdk = pins.config.qnn_sdk_root
    return Tools(pins, _CHECK_SCRIPTS, utility=pins.hash(find_utility(sdk)) if sdk else None)


def pin_tasks(variant: Variant[LlmEntry], pins: Pinboard) -> Pinned | None:
    """Hash the entry's `validation.tasks`, if it has any."""
    return pin_samples(variant, pins, "validation.tasks", variant.entry.validation.tasks)


def choose_contexts(entry: LocalEntry | HubExportEntry) -> list[int]:
    """Return the context lengths to compile. Only Genie has a use for more than the longest."""
    if entry.runtimes and "genie" not in entry.runtimes:
        return [entry.context_length[-1]]
    return list(entry.context_length)


def describe_contexts(entry: LocalEntry | HubExportEntry) -> int | list[int]:
    """Return the context lengths as manifests and exports give them: a lone one is no list."""
    contexts = choose_contexts(entry)
    return contexts if len(contexts) > 1 else contexts[0]


@dataclass(frozen=True, eq=False, kw_only=True)
class LlmPlan(Plan[E]):
    """This is the plan of a language model, whatever its source."""

    checkpoint_files: ClassVar[tuple[str, ...]] = SETTINGS

    adapter: Pinned | None = None
    """The user's folder with an adapter that is not in the checkpoint."""
    adapter_origin: Origin | None = None
    """An adapter on Hugging Face."""
    later_adapters: tuple[Origin, ...] = ()
    """These adapters are merged after that one, in order."""

    @property
    def name(self) -> str:
        """The bundle's name, which tells the emulator's bundle from the one that ships."""
        return f"{super().name}-trial" if self.is_trial else super().name

    @property
    def title(self) -> str:
        """The name in the manifest. All trials have the same, so that entries can share one."""
        return "trial" if self.is_trial else self.name

    @property
    def checkpoint(self) -> Pinned | None:
        """The user's folder, without its README and licences."""
        return self.origin.folder

    @cached_property
    def with_notices(self) -> Self:
        """The plan for the model card, the only result that a README or a licence changes."""
        if self.is_trial or not self.origin.folder_with_notices:
            return self
        return replace(self, origin=replace(self.origin, folder=self.origin.folder_with_notices))

    @cached_property
    def for_adapter(self) -> Self | None:
        """The plan that fetches the adapter, if that is on Hugging Face."""
        return replace(self, origin=self.adapter_origin) if self.adapter_origin else None

    @cached_property
    def for_later_adapters(self) -> list[Self]:
        """The plans that fetch those of the later adapters that are on Hugging Face."""
        return [replace(self, origin=origin) for origin in self.later_adapters if origin.remote]

    @property
    def later_adapter_folders(self) -> list[Pinned | None] | None:
        """The user's folder of each later adapter, with `None` for one that is fetched."""
        return [origin.folder for origin in self.later_adapters] or None

    def resolve_commits(self) -> list[str | None]:
        """Return the commits of the adapters and of the checkpoint."""
        later = [plan.commit for plan in self.for_later_adapters]
        return [self.for_adapter.commit if self.for_adapter else None, *later, self.commit]

    @property
    def context_length(self) -> int | None:
        """The longest context, unless only the binaries can tell."""
        asked = self.entry.context_length
        return asked[-1] if isinstance(asked, tuple) else asked

    @property
    def chosen_context(self) -> int | None:
        """Which context to take where the binaries hold several; by default the longest."""
        return None

    @property
    def runtimes(self) -> tuple[str, ...]:
        """The runtimes to write configs for."""
        return self.entry.runtimes or get_args(RuntimeName)

    @property
    def needs_genie(self) -> bool:
        """Whether a bundle that Genie cannot run is a fault."""
        return "genie" in (self.entry.runtimes or ())

    @property
    def needs_geniex(self) -> bool:
        """Whether a bundle that GenieX cannot run is a fault."""
        return "geniex" in (self.entry.runtimes or ())

    @property
    def has_own_sampling(self) -> bool:
        """Whether the entry sets `runtime.sampling`."""
        return self.runtime.sampling != Sampling()

    @property
    def packages(self) -> tuple[str, ...]:
        """What a device must have, which includes GenAI if the bundle is for it."""
        if "genai" in self.runtimes:
            return (*super().packages, "onnxruntime-genai")
        return super().packages

    def _reduce_for_trial(self, runtime: Runtime) -> Runtime:
        return Runtime(low_memory=runtime.low_memory)

    def _explain_no_twin(self) -> str | None:
        raise NotImplementedError

    @property
    def skipped(self) -> dict[str, str]:
        """The reason for each validation level that does not run, the twin's included."""
        reason = self._explain_no_twin()
        if reason and self.tasks:
            reason = f"{reason.rstrip('.')}. So only devices score validation.tasks."
        return super().skipped | ({"twin": reason} if reason else {})

    @property
    def device_settings(self) -> dict[str, Any]:
        """The limits that the check on a device applies."""
        validation = self.entry.validation
        limits = {"max_kl": validation.max_emulator_kl, "answers": validation.answers}
        return limits | ({"max_task_drop": validation.max_task_drop} if self.tasks else {})

    @property
    def provenance(self) -> dict[str, Any]:
        """Where the model came from, for the manifest."""
        if self.is_trial:
            return {"kind": self.source}
        facts = {"kind": self.source, **self.origin.facts}
        if self.remote:
            facts |= {"checkpoint": self.remote.repository, "revision": self.commit}
        if self.for_adapter:
            facts["adapter_revision"] = self.for_adapter.commit
        for number, origin in enumerate(self.later_adapters, 2):
            facts |= origin.facts
            if origin.remote:
                facts[f"adapter_{number}_revision"] = replace(self, origin=origin).commit
        return facts

    @property
    def settings(self) -> dict[str, Any]:
        """What was asked for, for the manifest. The structure level holds the binaries to it."""
        sharing = {"weight_sharing": self.shared} if "weight_sharing" in self.asked else {}
        return {**self.asked, **sharing, "runtime": self.runtime}
