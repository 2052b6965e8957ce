"""`source: local`: quantise and compile a checkpoint on this host."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.config.checkpoint_tasks import Description, Task, detect_task
from npu_assets.config.chips import OLDEST_SHARING_HEXAGON, Chip
from npu_assets.config.compilers import CompilerRelease, Host, require_windows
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

_Pixels = Annotated[int, Field(ge=32, le=4096)]


ENCODER_SETTINGS = (
    *("image_size", "ranges", "allow_cpu_fallback"),
    *("validation.data", "validation.samples", "validation.min_sqnr_db", "validation.min_cosine"),
    *("validation.min_slice_sqnr_db", "validation.min_agreement", "validation.max_accuracy_drop"),
)
"""These settings of a local entry are for encoders, and not for language models."""
VISION_SETTINGS = ("image_tiles", "validation.data", "validation.emulator_minutes")
"""A vision-language model takes these besides a language model's settings."""


class LocalValidation(LlmValidation):
    """A local build has a twin, so it takes these further settings under `validation`."""

    depth: Annotated[Literal["full", "brief"], AnyCase] = "full"
    """How much of the twin and emulator levels to run. Use `brief` for billions of weights, where
    the emulator takes minutes for each token.

    `brief` plays only the second turn of the `generation` scenarios, and skips `context_limit` and
    the sample reply. It still asks your `answers`. The emulator runs only the first layers, so the
    best verdict without a device is `twin`.
    """
    max_text_kind_kl: PositiveFloat | None = None
    """The limit of the check `text_kinds`: the twin's mean KL divergence from float on each
    built-in text.

    The default is 0.03 at `w8a16` and 0.325 at `w4a16`, and it rises with a higher `max_kl`. A
    repeat is in effect one position, so it gets three times the limit.
    """
    max_overshoot: float = Field(default=1.25, ge=1, allow_inf_nan=False)
    """The limit of the check `clipping`: how many times its range a 16-bit activation may reach.
    Any lesser clipping is a warning."""
    min_part_sqnr_db: float | None = Field(default=None, allow_inf_nan=False)
    """The limit of the check `parts`: each graph's SQNR against float, in dB. The default is 15 at
    `w8a16` and 10 at `w4a16`."""
    min_emulator_sqnr_db: float = Field(default=15, allow_inf_nan=False)
    """The limit of the check `first_layers`: the emulator's SQNR against the twin, in dB."""
    emulator_minutes: float = Field(default=5, ge=0, allow_inf_nan=False)
    """The longest that the emulator should spend on Whisper's encoder, or on a vision tower.

    If the whole would take longer by our estimate, only the first parts run, and the best verdict
    without a device is `twin`. The part with the first layer always runs.
    """
    max_wer_rise: float | None = Field(default=None, ge=0, le=1)
    """For speech: the limit of the check `word_errors`, which is the twin's word error rate less
    the float model's. By default there is no limit."""
    data: UserPath | None = None
    """For an encoder: the samples to judge by, in any form that `calibration` takes. By default
    they are a quarter of `calibration`, or else built-in ones. At most 500 are taken.

    For speech it is [a folder of recordings](../guides/speech.md#judge-it-on-your-own-recordings).
    For a vision-language model it is [pictures, or chats about them](../guides/pictures.md).
    """
    samples: int | None = Field(default=None, ge=1, le=500)
    """For an encoder: how many samples run on the emulator and on devices. The default is 2, since
    the CPU runs them all. At `fp16`, the check `answers` takes 8 by default."""
    min_sqnr_db: PositiveFloat | None = None
    """For an encoder: the least SQNR of its graph's outputs, as for an ONNX model."""
    min_slice_sqnr_db: float | None = Field(default=None, ge=0)
    """For an encoder: the same for each part of an output, as for an ONNX model."""
    min_agreement: float = Field(default=0.9, ge=0, le=1)
    """For an encoder: the least share of its decisions that are the float model's, or near ties."""
    min_cosine: float | None = Field(default=None, gt=0, le=1)
    """For embeddings and image features: the least cosine of any sample to the float model's. The
    default is 0.95 at `w8a8`, and otherwise 0.99."""
    max_accuracy_drop: float | None = Field(default=None, ge=0, le=1)
    """For a classifier with labelled samples: the most by which its share of right labels may lie
    under the float model's. By default there is no limit."""


class LocalEntry(LlmEntry):
    """This model is quantised and compiled on this host, from its checkpoint.

    It may be a language model, [one that takes pictures](../guides/pictures.md),
    [an encoder](../guides/encoders.md) or [Whisper](../guides/speech.md). A setting that does not
    apply to its task is refused.
    """

    source: Literal["local"]
    checkpoint: Checkpoint
    """A Hugging Face id or a folder. It may be an adapter's folder, if its `adapter_config.json`
    names a base model that can be found. Of a Trainer's output folder with no weights of its own,
    the last `checkpoint-N` is taken."""
    task: Annotated[Task, AnyCase] | None = None
    """What the model does. By default the checkpoint's files tell.

    Set it to take embeddings from a checkpoint that was saved with another head, such as a masked
    language model. Set it too for a dry run of an id that has never been fetched, which otherwise
    shows a language model's steps.
    """
    adapter: Checkpoint | Annotated[tuple[Checkpoint, ...], Field(min_length=1)] | None = None
    """A PEFT LoRA, as a Hugging Face id or a folder. A language model also takes a list of them,
    which are merged in order.

    It is merged into each tensor as that is read, so no second copy of the model is written. Its
    tokenizer and chat template win over the base model's. The lock file and the manifest record it.
    """
    adapter_revision: Text | tuple[Text | None, ...] | None = None
    """A branch, tag or commit of the Hugging Face adapter. A list of adapters takes a list, with
    `null` where there is none."""
    precision: Annotated[Literal["w8a16", "w4a16", "w8a8", "fp16", "auto"], AnyCase] = "w8a16"
    """The bits for weights and for activations. A language model takes `w8a16` or `w4a16`, and its
    KV cache always has 8. An encoder takes the precisions of an ONNX model.

    Whisper takes `fp16` or `w8a16`, and its default is `fp16` on every chip that has that.
    """
    bits: float | None = Field(default=None, gt=4, le=9)
    """For `w4a16`: the most bits a weight over the decoder layers, scales included. The default is
    4.5, or a little more for a model so narrow that its scales take much of that.

    A matrix takes from 4 to 6 bits, by the size of its [frame](quantization.md#frames), or 8. Each
    added bit goes where it removes the most KL divergence, and half a bit roughly halves the
    weights' share of that. A budget that plain 4-bit weights could exceed is refused.

    The check `traffic` gives the bits reached.
    """
    head_bits: Annotated[Literal[4, 8], Whole] = 8
    """For `w4a16`: the bits of the output head. Every token reads the whole head, and 4 halves it.
    """
    context_length: Contexts = (1024,)
    """The number of tokens that a conversation can hold, which is compiled in. A
    [hybrid](models.md#hybrids) holds one `prompt_window` less under GenAI.

    A graph works through its whole context for every token, so a short context is faster. A list
    compiles up to eight. Genie starts on the shortest and moves up, even in the middle of a reply.
    GenAI takes the longest, so with `runtimes: [genai]` only that is compiled. The model is
    quantised once, for the longest.

    For a text encoder it is the most tokens of a text, and the default is the checkpoint's own
    limit, up to 512. With a list, each text takes the shortest graph that it fits in.
    """
    prompt_window: int = Field(default=64, ge=2, le=4096)
    """The number of tokens that a prompt graph takes at once. It can be at most half of the
    shortest context."""
    weight_sharing: bool | None = None
    """Store the weights once for all graphs of a part. It is on by default where the chip has it,
    which takes Hexagon v73 or later.

    The emulator cannot load shared weights, so set `false` to run the bundle itself on an x86-64
    host. The weights are then stored twice for each context.
    """
    calibration: UserPath | None = None
    """A text file, or a [JSON file of chats and texts](models.md#data-files), to calibrate on in
    place of the built-in prose and code.

    Up to four built-in chats and the stress texts are always added. Use text like your users',
    above all at `w4a16`.

    An encoder takes [texts or a folder of pictures](../guides/encoders.md#use-your-own-samples).
    Whisper takes a folder of recordings, of which it hears twelve windows; `fp16` needs none. A
    vision-language model also takes a folder of pictures, or chats about them, and sees twelve.
    """
    image_tiles: int = Field(default=1, ge=1, le=36)
    """For a vision-language model: how much detail it sees of a picture.

    From 4 on, SmolVLM and Idefics3 see a grid of up to so many tiles besides the whole picture, and
    each tile takes a run of the tower. Qwen's tower is compiled for 256 tokens times this number.
    The checkpoint's image processor sets an upper limit.
    """
    image_size: tuple[_Pixels, ...] | None = Field(default=None, min_length=2, max_length=2)
    """For a detector: the height and width that pictures are stretched to. The default is the
    checkpoint's own if that is fixed, and otherwise `[480, 480]`."""
    ranges: UserPath | None = None
    """For an encoder: the `ranges.json` of an earlier bundle, to use in place of calibrating."""
    allow_cpu_fallback: bool = False
    """For an encoder: leave operators that the NPU refuses on the CPU."""
    calibration_tokens: int = Field(default=4096, ge=256, le=1 << 20)
    """The most tokens of text and chats to calibrate on, in runs of 256 that are spread over the
    text.

    Time grows with it, but memory does not. The built-in text has about 11,000 tokens, so more
    needs a file of your own.
    """
    layers_per_part: int | None = Field(default=None, ge=1)
    """The most layers in one context binary. Fewer layers compile in less memory.

    By default a part has at most 8 layers and 420 million weights, far below the compiler's limit
    of 2 GiB for a graph. A model that would then have over 12 parts of layers, as a 7B one does,
    gets parts of up to 1.65 billion weights, and is refused if it needs over 32 binaries. The
    division never depends on the host.
    """
    runs_in: Host | None = None
    """Say `windows-ml` or `foundry-local` if the bundle will run there. Their QNN provider refuses
    binaries of a newer compiler, so `qairt_version` is then "2.48" by default."""
    qairt_version: CompilerRelease = None
    """An older compiler for an application that ships an older runtime: "2.47", "2.48", "2.49" or
    "2.50". The default is 2.51.

    The first such build installs that release, with ONNX Runtime 1.26, from a hashed lock. The
    bundle is checked with those two under each runtime, and needs no newer ones.
    """
    validation: LocalValidation = LocalValidation()

    def choose_task(self, checkpoint: Description) -> Task:
        """Return the task that the entry names, or else the one that its checkpoint shows."""
        return self.task or detect_task(checkpoint)

    def list_given_settings(self) -> list[str]:
        """Name the settings that the config gives, such as `bits` and `validation.max_kl`."""
        nested = (f"validation.{key}" for key in self.validation.model_fields_set)
        return sorted({*self.model_fields_set, *nested} - {"validation"})

    def require_language_model_settings(self, allowed: Collection[str] = ()) -> None:
        """Refuse what a language model cannot take. A config is read before its task is known."""
        others = {*ENCODER_SETTINGS, *VISION_SETTINGS, "validation.max_wer_rise"}.difference(
            allowed
        )
        given = [name for name in self.list_given_settings() if name in others]
        if self.precision not in ("w8a16", "w4a16"):
            given.append(f"precision: {self.precision}")
        if given:
            raise BuildError(
                f"`{given[0]}` is not for language models, and {self.checkpoint} is taken for one."
                " Remove it, or set `task`."
            )
        try:
            require_two_windows(self.context_length[0], self.prompt_window)
        except ValueError as error:
            raise BuildError(str(error)) from None

    def choose_speech_precision(self, chip: Chip) -> str:
        """Return a Whisper's precision, which by default is fp16 where the chip has that."""
        if "precision" not in self.model_fields_set:
            return "fp16" if chip.fp16 else "w8a16"
        if self.precision not in ("fp16", "w8a16"):
            raise BuildError(f"Whisper has no {self.precision}. Use fp16 or w8a16.")
        if self.precision == "fp16" and not chip.fp16:
            raise BuildError(f"the NPU of {chip.name} has no fp16. Use `precision: w8a16`.")
        return self.precision

    @property
    def adapters(self) -> tuple[str, ...]:
        """The adapters that `adapter` names, in order."""
        return (self.adapter,) if isinstance(self.adapter, str) else self.adapter or ()

    @property
    def first_adapter(self) -> str | None:
        """The adapter that is merged first, if there is one."""
        return next(iter(self.adapters), None)

    @property
    def adapter_revisions(self) -> tuple[str | None, ...]:
        """The revision of each adapter. There is always a first, which may be `None`."""
        given = self.adapter_revision
        return (given,) if isinstance(given, str) else given or (None,) * max(len(self.adapters), 1)

    def shares_weights(self, chip: Chip) -> bool:
        """Tell whether the prompt and token graphs share their weights on this chip."""
        return chip.can_share_weights if self.weight_sharing is None else self.weight_sharing

    @model_validator(mode="after")
    def _adapters_fit(self) -> Self:
        if self.adapters and len(self.adapter_revisions) != len(self.adapters):
            raise fault_at("adapter_revision", "Give one for each adapter, or null in its place.")
        return self

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if "prompt_window" in self.model_fields_set:  # which shows a language model
            require_two_windows(self.context_length[0], self.prompt_window)
        if self.precision != "w4a16" and (self.bits or self.head_bits == 4):
            key = "bits" if self.bits else "head_bits"
            raise fault_at(key, f"Set `precision: w4a16` too, or remove {key}.")
        if not (self.validation.max_task_drop is None or self.validation.twin or self.devices):
            fault = "With `twin: false` and no devices, nothing scores the tasks."
            raise fault_at(("validation", "max_task_drop"), f"{fault} Remove the one or the other.")
        require_windows(self.chips, self.runs_in)
        if self.runs_in and "genai" not in (self.runtimes or ["genai"]):
            raise fault_at("runtimes", f"{self.runs_in} runs bundles through GenAI. Add genai.")
        for chip in self.chips:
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
