"""What the entries under `models:` have in common."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from npu_assets.config.chips import Chip, find_chip
from npu_assets.config.fields import (
    AnyCase,
    ChipName,
    Name,
    OneOrMore,
    Settings,
    Text,
    fault_at,
    host_path,
)
from npu_assets.config.runtime import Runtime
from npu_assets.config.validation import LlmValidation, Validation

MAX_CONTEXT = 131_072

Checkpoint = Annotated[Text, AfterValidator(lambda text: str(host_path(text)))]
ContextLength = Annotated[int, Field(ge=8, le=MAX_CONTEXT)]
RuntimeName = Literal["genai", "genie", "geniex"]
_MOST_CONTEXTS = 8


def _as_list(value: object) -> object:
    """A list may also be typed as 512, 1024."""
    if isinstance(value, str) and ", " in value:
        return value.split(", ")
    return value if isinstance(value, list | tuple) else [value]


def _complete_runtimes(names: tuple[str, ...]) -> tuple[str, ...]:
    """GenieX reads Genie's config, so it brings Genie with it."""
    needed = ("genie",) if "geniex" in names else ()
    return tuple(dict.fromkeys((*names, *needed)))


Contexts = Annotated[
    tuple[ContextLength, ...],
    Field(min_length=1, max_length=_MOST_CONTEXTS),
    BeforeValidator(_as_list, json_schema_input_type=ContextLength | list[ContextLength]),
    AfterValidator(lambda contexts: tuple(sorted(set(contexts)))),
]
_Runtimes = Annotated[
    tuple[Annotated[RuntimeName, AnyCase], ...],
    Field(min_length=1),
    OneOrMore,
    AfterValidator(_complete_runtimes),
]


def is_hub_id(checkpoint: str) -> bool:
    """Tell whether `checkpoint` is a Hugging Face id. A folder of that name wins over the id."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", checkpoint)) and not Path(checkpoint).exists()


def require_two_windows(context_length: int, prompt_window: int) -> None:
    """Refuse a context that is shorter than two prompt windows."""
    if context_length < 2 * prompt_window:
        fault = f"context_length must be at least twice prompt_window ({prompt_window})."
        raise fault_at("context_length", f"{fault} Raise the one or lower the other.")


class Entry(Settings):
    """Every entry has these settings, whatever its source."""

    source: str
    """Where the model comes from: `local`, `hub_export`, `hub_prebuilt`, `binaries`, `onnx` or
    `litert`."""
    chip: ChipName | Annotated[tuple[ChipName, ...], Field(min_length=1)]
    """The chip to compile for, from `npu-assets chips`.

    A list makes one bundle, `<name>-<chip>`, for each chip, and `assets/<name>` builds them all. A
    request that a chip cannot meet is refused before any job starts.
    """
    devices: Annotated[tuple[Name, ...], OneOrMore] = ()
    """Names from the top-level `devices`. Each device must pass before the bundle is published."""
    runtime: Runtime = Runtime()
    """How the bundle runs on the device."""
    validation: Validation = Validation()
    """The checks that gate publishing, and their limits."""

    @property
    def chips(self) -> list[Chip]:
        """The entry's rows of the chip table, each once."""
        names = [self.chip] if isinstance(self.chip, str) else self.chip
        return [find_chip(name) for name in dict.fromkeys(names)]


class LlmEntry(Entry):
    """Every language model has these settings, whatever its source."""

    checkpoint: Checkpoint | None = None
    """The Hugging Face id or the folder that gives the tokenizer and `config.json`.

    It never changes the weights of an export or of delivered binaries. `hub_export` defaults to the
    checkpoint of Qualcomm's recipe. `hub_prebuilt` and `binaries` default to the files that come
    with the binaries, and need a checkpoint if `config.json`, `tokenizer.json` or
    `tokenizer_config.json` is missing. A folder always wins over those files, but a Hugging Face id
    is fetched only if one is missing.
    """
    revision: Text | None = None
    """A branch, tag or commit of the Hugging Face checkpoint."""
    runtimes: _Runtimes | None = None
    """The runtimes that must be able to run the bundle. The files of any other are left out.

    By default a bundle gets the files of each runtime that can run it, and its README and report
    say why one is missing. `geniex` brings `genie` with it, since it reads that one's config.
    """
    validation: LlmValidation = LlmValidation()
