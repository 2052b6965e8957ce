"""These settings describe entries for ONNX and LiteRT models."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from npu_assets.config.compilers import CompilerRelease
from npu_assets.config.entry import Entry
from npu_assets.config.fields import (
    AnyCase,
    MayBeExample,
    OneOrMore,
    Settings,
    Text,
    UserPath,
    fault_at,
)
from npu_assets.config.validation import Validation


def _per_channel(value: object) -> object:
    return [value] if isinstance(value, int | float | str) else value


DataPath = Annotated[UserPath, MayBeExample]
PerChannel = BeforeValidator(_per_channel, json_schema_input_type=float | list[float])
Size = Annotated[int, Field(ge=1, le=1 << 24)]
Shapes = dict[Text, Size | tuple[Size, ...]]
Delegate = Literal["xnnpack", "gpu", "qnn-htp", "qnn-gpu", "qnn-dsp"]


class Preprocessing(Settings):
    """An image is resized, and then becomes (pixel / divide_by - mean) / std."""

    resize: Annotated[Literal["crop", "stretch"], AnyCase] = "crop"
    """`crop` keeps the aspect ratio and takes the middle."""
    crop_fraction: float = Field(default=1.0, gt=0, le=1)
    """How much of the largest possible crop to keep; 0.875 is "resize to 256, crop 224"."""
    divide_by: PositiveFloat | None = None
    """By default the value of white: 255, or 65535 for a 16-bit picture."""
    mean: Annotated[tuple[float, ...], PerChannel] = (0.0,)
    """One number, or one for each channel in the model's order."""
    std: Annotated[tuple[PositiveFloat, ...], PerChannel] = (1.0,)
    channels: Annotated[Literal["rgb", "bgr"], AnyCase] = "rgb"
    """An input with one channel gets grey."""
    layout: Annotated[Literal["nchw", "nhwc"], AnyCase] | None = None
    """Needed only where the input's shape fits both."""


class OutputLimits(Settings):
    """An output is held to the limits that are given here, and to no others."""

    min_sqnr_db: PositiveFloat | None = None
    min_slice_sqnr_db: PositiveFloat | None = None
    min_cosine: float | None = Field(default=None, gt=0, le=1)
    min_top1: float | None = Field(default=None, gt=0, le=1)
    min_equal: float | None = Field(default=None, gt=0, le=1)


def _skipped(given: object) -> object:
    if given is False or str(given).lower() == "skip":
        return {}
    if not isinstance(given, dict | OutputLimits):
        raise ValueError("Write `skip`, or limits such as {min_sqnr_db: 25}.")
    return given


_MaySkip = BeforeValidator(_skipped, json_schema_input_type=OutputLimits | Literal["skip"])


class BoardValidation(Validation):
    """These settings choose the evaluation samples and the accuracy limits."""

    data: DataPath | None = None
    """Evaluation samples, in any form that `calibration` takes. By default a quarter of the
    calibration samples is held out."""
    samples: int | None = Field(default=None, ge=1, le=1000)
    """The most samples to run on the emulator and on devices: by default 8, or 32 for a classifier
    that the build does not quantise. The CPU runs them all."""
    min_sqnr_db: PositiveFloat | None = None
    """The least signal-to-noise ratio of any output. The default depends on precision."""
    min_slice_sqnr_db: float | None = Field(default=None, ge=0)
    """The same for each part of an output, against its own spread. By default 10, or half of
    `min_sqnr_db` if that is less; 0 turns it off."""
    min_equal: float | None = Field(default=None, ge=0, le=1)
    """The least share of labels, indices or mask values that are equal; 0.9 by default.
    With 0 they are judged as numbers."""
    outputs: dict[Text, Annotated[OutputLimits, _MaySkip]] = Field(default_factory=dict)
    """By an output's name: limits in place of those here, or `skip` to leave it out."""
    min_cosine: float | None = Field(default=None, gt=0, le=1)
    """The least cosine between any vector along an output's last axis and its reference."""
    min_top1: float | None = Field(default=None, ge=0, le=1)
    """The least top-1 agreement on the first output. It is 0.9 for what looks like a
    classifier; 0 turns it off."""
    padding_mask: Text | None = None
    """An input, such as `attention_mask`, whose zeros mark output positions that do not count."""


class LitertValidation(BoardValidation):
    """These settings add the delegates that devices run a LiteRT model through."""

    delegates: Annotated[tuple[Annotated[Delegate, AnyCase], ...], OneOrMore] = (
        "xnnpack",
        "qnn-htp",
    )
    """What devices run the plain model through."""
    gpu_delegate: Text = "libtensorflowlite_gpu_delegate.so"
    """The GPU delegate's library on the device."""
    qnn_delegate: Text = "libQnnTFLiteDelegate.so"
    """The QNN delegate's library on the device."""
    qnn_options: dict[Text, Text] = Field(default_factory=dict)
    """Further options for the QNN delegate, such as `skel_library_dir`."""


class BoardEntry(Entry):
    """ONNX and LiteRT entries share these settings."""

    path: UserPath
    """The model file: on this host, or within `checkpoint`."""
    checkpoint: Annotated[Text, Field(pattern=r"^\w[\w.-]*/\w[\w.-]*$")] | None = None
    """A Hugging Face id, to take `path` from that repository."""
    revision: Text | None = None
    """A branch, tag or commit of `checkpoint`."""
    precision: Annotated[Literal["w8a8", "w8a16", "fp16", "auto"], AnyCase] | None = None
    """The default is w8a16 with `calibration` or `ranges`, and fp16 without. A model that is
    already quantised is taken as it is. For ONNX, `auto` starts at w8a8 and raises the operators
    that need more."""
    calibration: DataPath | None = None
    """A .npz file, a folder of .npy files, or a folder of images."""
    preprocessing: Preprocessing | None = None
    """Required for images."""
    ranges: UserPath | None = None
    """The ranges.json of an earlier bundle, to use in place of calibrating."""
    allow_cpu_fallback: bool = False
    """Leave operators that the NPU refuses on the CPU, instead of failing."""
    validation: BoardValidation = BoardValidation()

    @property
    def wanted_precision(self) -> str:
        """This is the entry's precision, or the default that its calibration implies."""
        return self.precision or ("w8a16" if self.calibration or self.ranges else "fp16")

    @model_validator(mode="after")
    def _possible(self) -> Self:
        self.runtime.refuse_genai_settings()
        if self.revision and not self.checkpoint:
            raise fault_at("revision", "`revision` needs `checkpoint`. Add that, or remove this.")
        if self.checkpoint and (self.path.is_absolute() or ".." in self.path.parts):
            raise fault_at("path", "With `checkpoint`, give a path within it: onnx/model.onnx.")
        for chip in self.chips:
            if self.precision == "fp16" and not chip.fp16:
                raise fault_at(
                    "precision",
                    f"The NPU of {chip.name} has no fp16. Use w8a8 or w8a16, with `calibration`.",
                )
        return self


class OnnxEntry(BoardEntry):
    """This entry builds a bundle from an ONNX model."""

    source: Literal["onnx"]
    shapes: Shapes = Field(default_factory=dict)
    """Sizes for dynamic axes: a number by an axis's name, or a whole shape by an input's name."""
    per_channel: bool = True
    """Give each output channel of a convolution or linear layer its own weight scale."""
    io: Annotated[Literal["float", "quantized"], AnyCase] | None = None
    """The types of model_ctx.onnx's inputs and outputs. By default they are the model's own."""
    embed: bool = False
    """Put the context binary inside model_ctx.onnx too, so that it needs no other file."""
    compiler: Annotated[Literal["builtin", "qairt", "hub"], AnyCase] = "builtin"
    """`qairt` runs the SDK at `qnn_sdk_root`; `hub` compiles on Qualcomm AI Hub."""
    qairt_version: CompilerRelease | None = None
    """An older release of the built-in compiler, for an older runtime."""
    qairt_route: Annotated[Literal["dlc", "library"], AnyCase] = "dlc"
    """What the SDK makes the context binary from: a DLC file, or a model library."""
    qairt_python: UserPath | None = None
    """The Python that has the SDK's dependencies. By default, `python3` on the PATH."""
    hub_options: Text = ""
    """Further options for both AI Hub jobs, such as `--qairt_version 2.50`."""

    @model_validator(mode="after")
    def _compiler_can(self) -> Self:
        if self.compiler != "builtin" and self.allow_cpu_fallback:
            raise fault_at(
                "allow_cpu_fallback",
                f"`compiler: {self.compiler}` compiles whole models only. Use `compiler: builtin`.",
            )
        if self.compiler != "builtin" and self.qairt_version:
            raise fault_at(
                "qairt_version",
                "`qairt_version` is for the built-in compiler. An SDK has its own release, and AI"
                " Hub takes one in `hub_options`.",
            )
        if self.compiler == "qairt" and self.precision == "auto":
            raise fault_at("precision", "The SDK quantises by itself. Use w8a8, w8a16 or fp16.")
        if self.compiler == "qairt" and self.ranges:
            raise fault_at("ranges", "The SDK calibrates by itself. Give it `calibration` instead.")
        for key in ("qairt_route", "qairt_python", "hub_options"):
            if key in self.model_fields_set and not key.startswith(self.compiler):
                raise fault_at(key, f"`{key}` needs `compiler: {key.partition('_')[0]}`.")
        return self


class LitertEntry(BoardEntry):
    """This entry builds a bundle from a LiteRT model."""

    source: Literal["litert"]
    validation: LitertValidation = LitertValidation()

    @model_validator(mode="after")
    def _litert_can(self) -> Self:
        if self.precision == "auto":
            raise fault_at("precision", "`auto` is for ONNX models. Use w8a8, w8a16 or fp16.")
        for chip in self.chips:
            if not chip.litert_soc:
                raise fault_at(
                    "chip",
                    f"No name is known for {chip.name} in LiteRT's compiler. Choose a chip with"
                    " the same NPU from `npu-assets chips`, or use `source: onnx`.",
                )
        return self
