"""These settings describe entries for ONNX and LiteRT models."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from npu_assets.config.compilers import CompilerRelease, Host, require_windows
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
    """These settings turn a picture into a sample.

    The picture is turned upright by its EXIF tag, loses its alpha channel, is resized, and becomes
    (pixel / `divide_by` - `mean`) / `std`. An input of plain integers gets the pixels as they are,
    except that `uint8` gets 16-bit ones scaled to bytes.
    """

    resize: Annotated[Literal["crop", "stretch"], AnyCase] = "crop"
    """`crop` keeps the aspect ratio and takes the middle. `stretch` ignores the aspect ratio."""
    crop_fraction: float = Field(default=1.0, gt=0, le=1)
    """How much of the largest possible crop to keep. "Resize to 256, crop 224" is 0.875."""
    divide_by: PositiveFloat | None = None
    """The divisor of the pixels. The default is the value of white: 255, or 65535 for a 16-bit
    picture.

    Float pictures need it. If it is set, all pictures must have one depth, and 16-bit ones refuse
    255 and 127.5.
    """
    mean: Annotated[tuple[float, ...], PerChannel] = (0.0,)
    """One number, or one for each channel in the model's order."""
    std: Annotated[tuple[PositiveFloat, ...], PerChannel] = (1.0,)
    """One number, or one for each channel in the model's order."""
    channels: Annotated[Literal["rgb", "bgr"], AnyCase] = "rgb"
    """The order of the colours. An input with one channel gets grey."""
    layout: Annotated[Literal["nchw", "nhwc"], AnyCase] | None = None
    """The order of the axes. It is needed only where the input's shape fits both."""


class OutputLimits(Settings):
    """An output is held to the limits that are given here, and to no others."""

    min_sqnr_db: PositiveFloat | None = None
    """The least SQNR of this output, in dB."""
    min_slice_sqnr_db: PositiveFloat | None = None
    """The least SQNR of each of its slices, in dB."""
    min_cosine: float | None = Field(default=None, gt=0, le=1)
    """The least cosine of any vector along its last axis."""
    min_top1: float | None = Field(default=None, gt=0, le=1)
    """Its least top-1 agreement."""
    min_equal: float | None = Field(default=None, gt=0, le=1)
    """The least share of its labels that are equal."""


def _skipped(given: object) -> object:
    if given is False or str(given).lower() == "skip":
        return {}
    if not isinstance(given, dict | OutputLimits):
        raise ValueError("Write `skip`, or limits such as {min_sqnr_db: 25}.")
    return given


_MaySkip = BeforeValidator(_skipped, json_schema_input_type=OutputLimits | Literal["skip"])


class BoardValidation(Validation):
    """An ONNX or LiteRT model takes these further settings under `validation`."""

    data: DataPath | None = None
    """The samples to evaluate on, in any form that `calibration` takes. By default a quarter of the
    distinct calibration samples, up to 1,000, is held out.

    These fresh samples steer neither calibration nor `precision: auto`, and copies of a sample
    count as one. Every reported figure comes from them, unless there is only one sample in all or
    `ranges` may have come from them. The verdict then says so.

    With no samples at all, the inputs are random, and the verdict and the bundle's README say so.
    Float inputs are tried from 0 to 1, from -2.5 to 2.5 and from 0 to 255; where there are several,
    each is also tried from 0 to 255 beside small others. Each range must meet the limits by itself.
    A range in which the source model fails or gives NaN is left out, and with `ranges` only the
    calibrated one is tried.
    """
    samples: int | None = Field(default=None, ge=1, le=1000)
    """The most samples to run on the emulator and on devices, spread evenly over the fresh ones.

    The default is 8, because the CPU runs the quantised model on every sample. It is 32 for a model
    that gives one vector, such as a classifier, and that the build does not quantise. The verdict
    gives the figure of whichever ran more.
    """
    min_sqnr_db: PositiveFloat | None = None
    """The least SQNR of any output over all samples, in dB. The default is 15 at `w8a8`, 30 at
    `fp16`, and otherwise 20."""
    min_slice_sqnr_db: float | None = Field(default=None, ge=0)
    """The same for each part of an output, against that part's own spread. The default is 10, or
    half of `min_sqnr_db` if that is less, and 0 turns it off.

    Along each axis, class scores stand apart and other slices are grouped by size, so a detector's
    scores are judged apart from its boxes. A single slice that is lost counts too, unless it is far
    smaller than its group. A trained model answers all random inputs alike, so on those a part is
    held to its size.
    """
    min_equal: float | None = Field(default=None, ge=0, le=1)
    """The least share of labels that are equal, place by place. The default is 0.9, and with 0 they
    are judged as numbers.

    Labels are whole numbers that come from a choice, such as ArgMax, TopK or a threshold, or that
    span at most 16. In a float output they must also come out whole. These rules go with the share:

    - Where one value fills most of an output, the share must hold apart from it, so an empty mask
      fails.
    - No common label may lose half of its places.
    - A TopK's labels may come in any order, since a near tie only swaps two rows, and both shares
      are reported. A full sort is judged place by place.
    - Other numbers that a choice selects, such as the best box, are compared with the nearest that
      noise at the level of `min_sqnr_db` on the scores would have selected.

    This limit and `min_top1` hold as they stand on all samples together. On a subset with fewer
    than 32 decisions, and on random inputs, a share fails only if a model just at the limit would
    do as badly less than one time in twenty.
    """
    outputs: dict[Text, Annotated[OutputLimits, _MaySkip]] = Field(default_factory=dict)
    """For an output's name, its own limits in place of all others, or `skip` to leave it out."""
    min_cosine: float | None = Field(default=None, gt=0, le=1)
    """The least cosine between any vector along an output's last axis and its reference."""
    min_top1: float | None = Field(default=None, ge=0, le=1)
    """The least top-1 agreement on the first output. The default is 0.9 for a classifier, and 0
    turns it off.

    A model counts as a classifier if its only output has two dimensions and is named like logits or
    classes, has ImageNet's size, or sums to one. Set the limit yourself for any other.
    """
    padding_mask: Text | None = None
    """An input, such as `attention_mask`, whose zeros mark output positions that do not count."""


class LitertValidation(BoardValidation):
    """These settings add the delegates that devices run a LiteRT model through."""

    delegates: Annotated[tuple[Annotated[Delegate, AnyCase], ...], OneOrMore] = (
        "xnnpack",
        "qnn-htp",
    )
    """The delegates that devices run the plain model through. Their libraries come from the
    device's own system.

    A delegate fails if it does not load, takes no operator, or misses a limit. `qnn-htp` also fails
    if it leaves operators on the CPU without `allow_cpu_fallback`. On a device that is marked as an
    emulator, an absent delegate counts as not run.
    """
    gpu_delegate: Text = "libtensorflowlite_gpu_delegate.so"
    """The GPU delegate's library on the device."""
    qnn_delegate: Text = "libQnnTFLiteDelegate.so"
    """The QNN delegate's library on the device."""
    qnn_options: dict[Text, Text] = Field(default_factory=dict)
    """Further options for the QNN delegate, such as `skel_library_dir`."""


class BoardEntry(Entry):
    """ONNX and LiteRT entries share these settings."""

    path: UserPath
    """The model file, on this host or within `checkpoint`. An ONNX model's external data is found
    beside it."""
    checkpoint: Annotated[Text, Field(pattern=r"^\w[\w.-]*/\w[\w.-]*$")] | None = None
    """A Hugging Face id, to take `path` from that repository."""
    revision: Text | None = None
    """A branch, tag or commit of `checkpoint`."""
    precision: Annotated[Literal["w8a8", "w8a16", "fp16", "auto"], AnyCase] | None = None
    """The bits for weights and for activations. The default is `w8a16` with `calibration` or
    `ranges`, and otherwise `fp16`, which the chip must have. A model that is already quantised is
    taken as it is, and its manifest says `as-is`.

    `auto` is for ONNX models, with the built-in compiler or AI Hub. It starts at `w8a8`, and raises
    operators until the limits hold: to 16 bits, then to fp16 if the chip has it, then to the CPU if
    `allow_cpu_fallback` is set. The manifest lists them in `model.raised`, and counts each level in
    `model.operators`.
    """
    calibration: DataPath | None = None
    """The samples to calibrate on, which are read one at a time. `example:NAME` is a file in
    `config/examples`.

    - A `.npz` file has an array named after each input, with samples stacked along the first axis.
      A LiteRT model's names are those of its signature, or of its tensors if it has none.
    - A folder of `.npy` files has one sample or a stack in each. With several inputs, it has a
      subfolder or a file named after each.
    - A folder of pictures suits a model with one NCHW or NHWC input, and needs `preprocessing`.
      They may be AVIF, BMP, GIF, JPEG, Netpbm, PNG, TGA, TIFF or WebP, and each page or frame is a
      sample. 16-bit and float pictures keep their depth.

    A folder is read with all its subfolders, linked ones too. Hidden files are ignored. The build
    names other files that it leaves out, such as labels and a trainer's caches. Where there are
    both pictures and arrays, `preprocessing` chooses the pictures. It stops at a dangling link, and
    at HEIC, DICOM and camera raw files, which may be further samples.
    """
    preprocessing: Preprocessing | None = None
    """How pictures become samples. A folder of pictures needs it."""
    ranges: UserPath | None = None
    """The `ranges.json` of an earlier bundle, to use in place of calibrating. It also says which
    operators were raised and how the weights were rounded, so it makes the bundle independent of
    the host's CPU."""
    allow_cpu_fallback: bool = False
    """Leave operators that the NPU refuses on the CPU. Without it they fail the build, which lists
    them. The manifest, the bundle's README and the report count them."""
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
    """The sizes of dynamic axes: a number for an axis's name, as in `batch: 1`, or a whole shape
    for an input's name, as in `image: [1, 3, 224, 224]`."""
    per_channel: bool = True
    """Give each output channel of a convolution or linear layer its own weight scale. Without
    that, weights are rounded to nearest, and not by GPTQ."""
    io: Annotated[Literal["float", "quantized"], AnyCase] | None = None
    """The types of the inputs and outputs of `model_ctx.onnx`. By default they are the model's own.

    Tensors keep the source's names and order, except that a tensor `x` that is quantised in the
    binary and float in `model_ctx.onnx` is called `x_dq`.
    """
    embed: bool = False
    """Put the context binary inside `model_ctx.onnx` too, so that it needs no other file."""
    compiler: Annotated[Literal["builtin", "qairt", "hub"], AnyCase] = "builtin"
    """What compiles the model. Only `builtin` can leave operators on the CPU.

    `qairt` runs the SDK at `qnn_sdk_root`. Each of its programs is a rule, whose log starts with
    the command line. The SDK quantises for itself, so the binary does not come from the bundle's
    `model.qdq.onnx`, though devices check both. A binary from a QAIRT that is newer than the
    emulator's is not emulated.

    `hub` uploads the QDQ or fp16 model to Qualcomm AI Hub, compiles it to a DLC and links that. Job
    ids go into `journals/`, so a rerun takes up submitted jobs.
    """
    runs_in: Host | None = None
    """Say `windows-ml` or `foundry-local` if the bundle will run there. Their QNN provider refuses
    binaries of a newer compiler, so `qairt_version` is then "2.48" by default."""
    qairt_version: CompilerRelease = None
    """An older release of the built-in compiler: "2.47", "2.48", "2.49" or "2.50". The default is
    2.51.

    The first such build installs that release, with ONNX Runtime 1.26, from a hashed lock. The
    bundle is checked with those two, and needs no newer ones.
    """
    qairt_route: Annotated[Literal["dlc", "library"], AnyCase] = "dlc"
    """What the SDK makes the context binary from, with `qnn-context-binary-generator`.

    `dlc` runs `qairt-converter`, and then `qairt-quantizer` unless the model is fp16 or QDQ.
    `library` runs `qnn-onnx-converter`, which quantises too, and then `qnn-model-lib-generator`.
    """
    qairt_python: UserPath | None = None
    """The Python that has the SDK's dependencies. The default is the `python3` on the PATH, outside
    the workflow's own environment."""
    hub_options: Text = ""
    """Further options for both AI Hub jobs, such as `--qairt_version 2.50`."""

    @model_validator(mode="after")
    def _compiler_can(self) -> Self:
        if self.compiler != "builtin" and self.allow_cpu_fallback:
            raise fault_at(
                "allow_cpu_fallback",
                f"`compiler: {self.compiler}` compiles whole models only. Use `compiler: builtin`.",
            )
        require_windows(self.chips, self.runs_in)
        if self.compiler != "builtin" and self.qairt_version:
            key = "runs_in" if self.runs_in else "qairt_version"
            raise fault_at(
                key,
                f"`{key}` is for the built-in compiler. An SDK has its own release, and AI Hub"
                " takes one in `hub_options`.",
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
    """This entry builds a bundle from a LiteRT model, with LiteRT's Qualcomm plugin.

    It needs no SDK. The first such build installs ai-edge-litert and ai-edge-quantizer from
    `envs/litert.txt` into `build/`.
    """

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
