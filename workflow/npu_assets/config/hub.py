"""Entries whose context binaries come from Qualcomm AI Hub, or from the user."""

import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from npu_assets.base.errors import did_you_mean
from npu_assets.config.entry import ContextLength, Contexts, LlmEntry, require_two_windows
from npu_assets.config.fields import AnyCase, OneOrMore, Text, UserPath, fault_at, host_path
from npu_assets.config.hub_models import HubModel, hub_models


def _require_pattern(pattern: str, what: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"'{text}' is not {what}.")
        return text

    return check


def _job_id(value: object) -> object:
    """A job's page address stands for its id."""
    return value.strip().rstrip("/").rpartition("/")[2] if isinstance(value, str) else value


def _split_command(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


def _program_first(command: tuple[str, ...]) -> tuple[str, ...]:
    program = str(host_path(command[0]))
    return (f"./{program}" if command[0] == f"./{Path(program).name}" else program, *command[1:])


ModelId = Annotated[
    Text,
    AnyCase,
    AfterValidator(_require_pattern(r"[a-z0-9]\w*", "an AI Hub model id, such as qwen3_4b")),
]
JobId = Annotated[
    Text,
    BeforeValidator(_job_id),
    AfterValidator(_require_pattern("j[a-z0-9]+", "an AI Hub job id, such as jabc123de")),
]
QairtVersion = Annotated[
    Text,
    AnyCase,
    AfterValidator(
        _require_pattern(r"\d+\.\d+(\.\d+)*|default|latest", 'like "2.50", default or latest')
    ),
]
Release = Annotated[
    Text, AfterValidator(_require_pattern(r"\d+\.\d+\.\d+", "a release, such as 0.65.0"))
]
Command = Annotated[
    tuple[Text, ...],
    Field(min_length=1),
    BeforeValidator(_split_command, json_schema_input_type=str | list[str]),
    AfterValidator(_program_first),
]
HubRuntime = Literal["geniex_qairt", "genie", "qnn_context_binary"]


class _HubEntry(LlmEntry):
    hub_model: ModelId
    """The model's id in qai-hub-models."""
    precision: Annotated[Literal["w4a16"], AnyCase] = "w4a16"
    """AI Hub's other precision, w4, has float activations, which GenAI's cache cannot hold."""

    @property
    def known(self) -> HubModel | None:
        return hub_models().get(self.hub_model)


class HubExportEntry(_HubEntry):
    """AI Hub compiles this language model, through Qualcomm's exporter."""

    source: Literal["hub_export"]
    context_length: Contexts = (4096,)
    """The context that is compiled in: the tokens that a conversation can hold. Of a list,
    Genie moves up through all, and GenAI takes the longest."""
    prompt_window: int = Field(default=128, ge=2, le=4096)
    """Tokens that the prompt graph takes at once."""
    qairt_version: QairtVersion | None = None
    """The QAIRT release that AI Hub compiles with. The default is the exporter's own."""
    hub_jobs: Annotated[tuple[JobId, ...], OneOrMore] = ()
    """Link jobs, or all the compile jobs, of an export to adopt in place of a new one."""
    export_command: Command | None = None
    """A command to run in place of `qai-hub-models export`. Nothing is installed for it."""
    waive: Annotated[
        tuple[Annotated[Literal["memory", "disk", "service"], AnyCase], ...], OneOrMore
    ] = ()
    """Checks to skip before the export. `service` is the asking of AI Hub and Hugging Face."""

    @property
    def tokenizer_source(self) -> str:
        """The checkpoint that gives the tokenizer and config."""
        return self.checkpoint or (self.known.checkpoint if self.known else "")

    @model_validator(mode="after")
    def _possible(self) -> Self:
        known = self.known
        if not (self.hub_jobs or self.export_command or (known and known.environment)):
            ready = [name for name, model in hub_models().items() if model.environment]
            renamed = re.sub("_chat(_quantized)?$", "_instruct", self.hub_model)  # in older guides
            hint = "" if known else did_you_mean(renamed, hub_models())
            fix = "Use `source: hub_prebuilt`, or set" if known and known.published else "Set"
            raise fault_at(
                "hub_model",
                f"No locked environment exports {self.hub_model}.{hint} {fix} export_command to"
                f" an exporter that you installed. Those with a lock are {', '.join(ready)}.",
            )
        if not self.tokenizer_source:
            raise fault_at("hub_model", f"Set `checkpoint` for {self.hub_model}'s tokenizer.")
        if not self.hub_jobs:
            require_two_windows(self.context_length[0], self.prompt_window)
        if self.hub_jobs and len(self.chips) > 1:
            raise fault_at("hub_jobs", "Jobs are for one chip. Give each chip its own entry.")
        for chip in () if self.hub_jobs else self.chips:
            if not (chip.hub_device and chip.can_share_weights):
                lacks = "weight sharing" if chip.hub_device else "device on AI Hub"
                raise fault_at(
                    "chip", f"An export needs what {chip.name} lacks: {lacks}. Use `source: local`."
                )
        return self


class HubPrebuiltEntry(_HubEntry):
    """This language model's context binaries are ones that Qualcomm publishes."""

    source: Literal["hub_prebuilt"]
    hub_release: Release = "0.65.0"
    """The release of qai-hub-models whose binaries to take."""
    hub_runtime: Annotated[HubRuntime, AnyCase] | None = None
    """The label that they are published under. By default each is tried in turn."""
    context_length: ContextLength | None = None
    """Which context to take where the binaries hold several. The default is the longest."""

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.known and not self.known.published:
            raise fault_at(
                "hub_model",
                f"Qualcomm publishes no binaries of {self.hub_model}. Use `source: hub_export`.",
            )
        for chip in self.chips:
            if not chip.hub_chipsets:
                raise fault_at("chip", f"AI Hub does not list {chip.name}. Use `source: local`.")
        return self


class BinariesEntry(LlmEntry):
    """This language model's context binaries are the user's own."""

    source: Literal["binaries"]
    path: UserPath
    """A folder or zip of context binaries in AI Hub's tensor layout."""
    context_length: ContextLength | None = None
    """Which context to take where the binaries hold several. The default is the longest."""
