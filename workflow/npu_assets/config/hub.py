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
    """The model's id in qai-hub-models, such as `llama_v3_2_3b_instruct` or `qwen3_4b`."""
    precision: Annotated[Literal["w4a16"], AnyCase] = "w4a16"
    """AI Hub's other precision, w4, has float activations, which GenAI's cache cannot hold."""

    @property
    def known(self) -> HubModel | None:
        return hub_models().get(self.hub_model)


class HubExportEntry(_HubEntry):
    """AI Hub compiles this language model, through Qualcomm's exporter.

    The locked exporter covers the Llama 3 family and Falcon 3. Other models need `export_command`.
    """

    source: Literal["hub_export"]
    context_length: Contexts = (4096,)
    """The number of tokens that a conversation can hold, which is compiled in.

    A graph works through its whole context for every token, so a short context is faster. A list
    compiles up to eight. Genie starts on the shortest and moves up, even in the middle of a reply.
    GenAI takes the longest, so with `runtimes: [genai]` only that is compiled.
    """
    prompt_window: int = Field(default=128, ge=2, le=4096)
    """The number of tokens that a prompt graph takes at once. It can be at most half of the
    shortest context."""
    qairt_version: QairtVersion | None = None
    """The QAIRT release that AI Hub compiles with: a number in quotes, `default` or `latest`. The
    default is the exporter's own, 2.50.

    The device needs this release or a later one. A release that is newer than the runtime here, and
    than the SDK at `qnn_sdk_root`, is refused before any job starts.
    """
    hub_jobs: Annotated[tuple[JobId, ...], OneOrMore] = ()
    """Jobs to adopt in place of a new export: the link job of every part, or all the compile jobs,
    which are then linked.

    A job's URL serves as its id. Adopting needs the token and the checkpoint's tokenizer, but no
    exporter and no large host.
    """
    export_command: Command | None = None
    """A command to run in place of `qai-hub-models export`, with the same arguments. Nothing is
    installed for it."""
    waive: Annotated[
        tuple[Annotated[Literal["memory", "disk", "service"], AnyCase], ...], OneOrMore
    ] = ()
    """The checks to skip before the export.

    - `memory`: RAM and swap must reach the recipe's figure, which is 50 GB for 1B weights, 80 GB
      for 3B, and 150 GB for 7B and 8B.
    - `disk`: 10 GB and 8 bytes a weight must be free here, and 6 bytes a weight under your home
      folder or `$QAIHM_STORE_ROOT`.
    - `service`: AI Hub must take the token and offer the chip and the QAIRT release, and Hugging
      Face must let you read the checkpoint, each within 8 seconds. If you waive this,
      `qairt_version` cannot be `default` or `latest`.
    """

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
    """This language model's context binaries are ones that Qualcomm publishes.

    Qualcomm's `qai-hub-models-cli` finds the archive. A chip that has none gets that of another
    chip with the same NPU, as `x-plus` gets the X Elite's. A download that is cut off goes on from
    its last byte.
    """

    source: Literal["hub_prebuilt"]
    hub_release: Release = "0.65.0"
    """The release of qai-hub-models whose binaries to take. It can be no later than the default."""
    hub_runtime: Annotated[HubRuntime, AnyCase] | None = None
    """The label that they are published under. By default each is tried in turn."""
    context_length: ContextLength | None = None
    """Where the binaries hold several contexts, the one that GenAI takes and that Genie stops at.
    The default is the longest."""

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
    """A folder or zip of context binaries with AI Hub's tensor layout. Its files are copied, and
    never changed.

    A context binary is any `.bin` file with QNN's header. Only the uppermost ones count, so an old
    exporter's `prompt/` and `token/` folders are passed over, as are hidden files and `__MACOSX/`.

    An archive, like a download, may hold 100 GiB unpacked and 100,000 files. Its links are ignored,
    and a path that points outside it is refused.
    """
    context_length: ContextLength | None = None
    """Where the binaries hold several contexts, the one that GenAI takes and that Genie stops at.
    The default is the longest."""
