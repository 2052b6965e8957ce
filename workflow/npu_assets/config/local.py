"""`source: local`: quantise and compile a checkpoint on this host."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.config.chips import OLDEST_SHARING_HEXAGON, Chip
from npu_assets.config.compilers import WITHOUT_BLOCK_SCALES, CompilerRelease
from npu_assets.config.entry import (
    Checkpoint,
    Contexts,
    LlmEntry,
    is_hub_id,
    require_two_windows,
)
from npu_assets.config.fields import AnyCase, Text, UserPath, Whole, fault_at
from npu_assets.config.model_files import ADAPTER_CONFIG
from npu_assets.config.validation import LlmValidation

_OLDEST_BLOCK_SCALES_HEXAGON = 69


class LocalValidation(LlmValidation):
    """A local build has a twin, which these further thresholds apply to."""

    depth: Annotated[Literal["full", "brief"], AnyCase] = "full"
    """`brief` cuts the twin and emulator levels down, for models of billions of weights."""
    max_text_kind_kl: PositiveFloat | None = None
    """Twin against float: mean KL divergence on each built-in text of other scripts and emoji.
    A repeat may have three times as much. The default rises with `max_kl`."""
    max_overshoot: float = Field(default=1.25, ge=1, allow_inf_nan=False)
    """How many times its range an activation may reach. Any lesser clipping gets a warning."""
    min_part_sqnr_db: float | None = Field(default=None, allow_inf_nan=False)
    """Each part against float: signal to noise in dB. The default depends on precision."""
    min_emulator_sqnr_db: float = Field(default=15, allow_inf_nan=False)
    """At depth `brief`, the emulator against the twin: signal to noise in dB."""


class LocalEntry(LlmEntry):
    """This language model is quantised and compiled on this host, from its checkpoint."""

    source: Literal["local"]
    checkpoint: Checkpoint
    """A Hugging Face id or a folder. An adapter's folder finds its base model."""
    adapter: Checkpoint | None = None
    """A PEFT LoRA, as a Hugging Face id or a folder. It is merged as the weights are read."""
    adapter_revision: Text | None = None
    """A branch, tag or commit of the Hugging Face adapter."""
    precision: Annotated[Literal["w8a16", "w4a16"], AnyCase] = "w8a16"
    """Bits for weights and for activations."""
    bits: float | None = Field(default=None, gt=4, le=9)
    """For `w4a16`: the most bits a weight over the decoder layers, scales included. The most
    sensitive matrices get 8 bits while it lasts. The default is 4.9."""
    head_bits: Annotated[Literal[4, 8], Whole] = 8
    """For `w4a16`: the bits of the output head, which is read whole for each token."""
    context_length: Contexts = (1024,)
    """The context that is compiled in: the tokens that a conversation can hold. Of a list,
    Genie moves up through all, and GenAI takes the longest."""
    prompt_window: int = Field(default=64, ge=2, le=4096)
    """Tokens that the prompt graph takes at once."""
    weight_sharing: bool | None = None
    """Store weights once for the prompt and token graphs. The default is on where possible."""
    calibration: UserPath | None = None
    """A text file, or a .jsonl file of chats and texts, in place of the built-in text."""
    calibration_tokens: int = Field(default=4096, ge=256, le=1 << 20)
    """The most tokens of text and chats to calibrate on. Time grows with it; memory does not."""
    layers_per_part: int | None = Field(default=None, ge=1)
    """The most layers in one context binary. Fewer compile in less memory."""
    qairt_version: CompilerRelease | None = None
    """An older compiler's release, for an older runtime. The default is the installed one."""
    validation: LocalValidation = LocalValidation()

    def shares_weights(self, chip: Chip) -> bool:
        """Tell whether the prompt and token graphs share their weights on this chip."""
        return chip.can_share_weights if self.weight_sharing is None else self.weight_sharing

    def has_block_scales(self, chip: Chip) -> bool:
        """Tell whether 4-bit weights get a scale for each block on this chip."""
        return self.precision == "w4a16" and chip.hexagon >= _OLDEST_BLOCK_SCALES_HEXAGON

    @model_validator(mode="after")
    def _possible(self) -> Self:
        require_two_windows(self.context_length[0], self.prompt_window)
        if self.precision != "w4a16" and (self.bits or self.head_bits == 4):
            key = "bits" if self.bits else "head_bits"
            raise fault_at(key, f"Set `precision: w4a16` too, or remove {key}.")
        if not (self.validation.max_task_drop is None or self.validation.twin or self.devices):
            fault = "With `twin: false` and no devices, nothing scores the tasks."
            raise fault_at(("validation", "max_task_drop"), f"{fault} Remove the one or the other.")
        for chip in self.chips:
            if self.has_block_scales(chip) and self.qairt_version in WITHOUT_BLOCK_SCALES:
                raise fault_at(
                    "qairt_version",
                    f"QAIRT {self.qairt_version} compiles the block scales of w4a16 wrongly. Use a"
                    " later release, or `precision: w8a16`.",
                )
            if self.weight_sharing and not chip.can_share_weights:
                raise fault_at(
                    "weight_sharing",
                    f"{chip.name} (Hexagon v{chip.hexagon}) has no weight sharing, which needs"
                    f" v{OLDEST_SHARING_HEXAGON} or later. Remove weight_sharing or set it false.",
                )
        return self


def base_of(adapter: Path, workdir: Path = Path()) -> tuple[str, str | None]:
    """Return the base checkpoint that an adapter's folder names, and its revision."""
    settings = files.read_json(adapter / ADAPTER_CONFIG)
    named, revision = str(settings.get("base_model_name_or_path") or ""), settings.get("revision")
    for folder in (workdir / named, adapter / named) if named else ():
        if (folder / "config.json").is_file():
            return str(folder), revision
    if not is_hub_id(named):
        raise BuildError(
            f"{adapter} is an adapter, and its base model '{named}' is not here. Name it as"
            " `adapter`, and the base as `checkpoint`."
        )
    return named, revision
