"""ONNX and LiteRT entries are planned from one model file and its samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

from npu_assets.base.migrations import EarlierCompile, find_earlier_compiles
from npu_assets.config.boards import BoardEntry, LitertEntry, OnnxEntry
from npu_assets.config.compilers import environment_for
from npu_assets.config.model_files import external_names, sample_files
from npu_assets.config.runtime import Runtime
from npu_assets.config.settings import Variant
from npu_assets.flow.pinned import Pinned
from npu_assets.flow.pins import Pinboard
from npu_assets.flow.plans.common import OPTIMIZATION_LEVEL, Plan
from npu_assets.flow.plans.origin import Origin, Remote, make_entry_error
from npu_assets.flow.plans.tools import Tools
from npu_assets.hub.journal import JOURNALS
from npu_assets.qnn.sdk import compiler_files

E = TypeVar("E", bound=BoardEntry, covariant=True)

CHECK_SCRIPTS = ("check_board.py",)
_GATES = {"min_sqnr_db", "min_slice_sqnr_db", "min_equal", "min_cosine", "min_top1", "padding_mask"}


@dataclass(frozen=True)
class SampleFiles:
    """A model is calibrated and evaluated with these files of the user's."""

    calibration: Pinned | None
    ranges: Pinned | None
    evaluation: Pinned | None

    @property
    def any_samples(self) -> Pinned | None:
        """The calibration samples, or else the evaluation samples."""
        return self.calibration or self.evaluation


@dataclass(frozen=True, eq=False, kw_only=True)
class BoardPlan(Plan[E]):
    """This is the plan of an ONNX or LiteRT model, as opposed to a language model."""

    samples: SampleFiles

    @property
    def ships_unshared(self) -> bool:
        """Whether the published binaries are free of weight sharing, as the emulator needs."""
        return True

    @property
    def folder(self) -> Pinned | None:
        """The user's folder, identified by the model and its external data."""
        return self.origin.folder

    @property
    def file(self) -> str:
        """The model's file name."""
        return self.entry.path.name

    @property
    def precision(self) -> str:
        """The precision to prepare the model in."""
        return self.entry.wanted_precision

    def _describe_samples(self) -> dict[str, Any]:
        return {
            "calibration": self.samples.calibration,
            "preprocessing": self.entry.preprocessing,
            "data": self.samples.evaluation,
        }

    @property
    def calibrating(self) -> dict[str, Any]:
        """Where the activation ranges come from."""
        if self.precision == "fp16":
            return {}
        if self.samples.ranges:
            return {"ranges": self.samples.ranges}
        return self._describe_samples()

    @property
    def evaluating(self) -> dict[str, Any]:
        """Where the evaluation samples come from, and how many to take."""
        limit = self.entry.validation.samples
        return self._describe_samples() | {"limit": limit, "ranges": self.samples.ranges}

    @property
    def gates(self) -> dict[str, Any]:
        """The limits that the outputs are held to."""
        validation = self.entry.validation
        by_name = {
            name: limits.model_dump(exclude_none=True)
            for name, limits in validation.outputs.items()
        }
        is_excerpt = validation.emulator  # that level runs every sample
        return validation.model_dump(include=_GATES) | {
            "is_excerpt": is_excerpt,
            "by_name": by_name,
        }

    @property
    def explaining(self) -> dict[str, Any] | None:
        """What it takes to find the operator behind a failed check, if that can be done."""
        return None

    def _reduce_for_trial(self, runtime: Runtime) -> Runtime:
        """Only the allocator changes what can run on the emulator."""
        shares_memory = runtime.enable_htp_shared_memory_allocator
        return Runtime(enable_htp_shared_memory_allocator=shares_memory)

    @property
    def label(self) -> dict[str, Any]:
        """What the manifest says about the entry."""
        calibration, ranges = self.samples.calibration, self.samples.ranges
        settings = {
            "calibration": calibration.sha256 if calibration else None,
            "ranges": ranges.sha256 if ranges else None,
            "preprocessing": self.entry.preprocessing,
            "random_inputs": None if self.samples.any_samples else True,
            "allow_cpu_fallback": self.entry.allow_cpu_fallback,
            "runtime": self.runtime.provider_options(),
            **self.asked,
        }
        source = dict(self.origin.facts)
        if remote := self.remote:
            source = {"checkpoint": remote.repository, "revision": self.commit, "path": remote.file}
        return {
            "name": self.name,
            "chip": self.chip,
            "source": source,
            "settings": {key: value for key, value in settings.items() if value is not None},
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class OnnxPlan(BoardPlan[OnnxEntry]):
    """This is the plan of an entry with `source: onnx`."""

    toolchain: Pinned | None
    """The SDK's files that `compiler: qairt` runs."""
    earlier_compiles: Sequence[EarlierCompile]
    masks_like: "OnnxPlan | None" = None
    """Set on the `static` plan: the quantised plan whose attention masks it follows."""

    @cached_property
    def for_longest(self) -> Self | None:
        """The plan whose calibration this one takes over, as an encoder's shorter lengths do."""
        return None

    @cached_property
    def static(self) -> Self:
        """The plan of the float model with fixed shapes, which the SDK quantises for itself."""
        return replace(self, masks_like=self)

    @property
    def precision(self) -> str:
        """The precision to prepare the model in, which is fp16 for the SDK."""
        return "fp16" if self.masks_like else self.entry.wanted_precision

    @property
    def per_channel(self) -> bool:
        """Whether each output channel has its own weight scale."""
        return True if self.masks_like else self.entry.per_channel

    @property
    def quantized_io(self) -> bool:
        """Whether the prepared model takes and gives integers."""
        return False if self.masks_like else self.entry.io == "quantized"

    @property
    def is_searched(self) -> bool:
        """Whether the operators that need 16 bits have yet to be found."""
        return self.entry.wanted_precision == "auto" and not self.samples.ranges

    @property
    def onnx_source(self) -> dict[str, Any]:
        """What it takes to open the model with static shapes."""
        samples = self.samples.any_samples
        return {
            "file": self.file,
            "shapes": self.entry.shapes,
            "samples": samples,
            "preprocessing": self.entry.preprocessing if samples else None,
            "keeps_half": self.entry.wanted_precision == "fp16",
        }

    @property
    def explaining(self) -> dict[str, Any]:
        """What it takes to find the operator behind a failed check."""
        return {
            "source": self.onnx_source,
            "per_channel": self.entry.per_channel,
            "chip": self.chip,
            "is_ours": self.entry.compiler != "qairt",
        }

    @property
    def provider_options(self) -> dict[str, str]:
        """The options without the backend, which the examples and the check name by its path."""
        options = self.runtime.provider_options()
        return {name: value for name, value in options.items() if name != "backend_type"}

    @property
    def emulator_settings(self) -> dict[str, Any]:
        """The routes that the emulator runs the model by."""
        return {"routes": ["compiled"]}

    @property
    def device_settings(self) -> dict[str, Any]:
        """The routes that a device runs the model by."""
        return {"routes": ["compiled", "portable", "cpu"]}


@dataclass(frozen=True, eq=False, kw_only=True)
class LitertPlan(BoardPlan[LitertEntry]):
    """This is the plan of an entry with `source: litert`."""

    device_lock = "device-litert"

    @property
    def emulator_settings(self) -> dict[str, Any]:
        """The routes that the emulator runs the model by."""
        return {"routes": ["compiled", "xnnpack"]}

    @property
    def device_settings(self) -> dict[str, Any]:
        """The delegates to run. Devices replay the compiled graphs apart from their libraries."""
        validation = self.entry.validation
        return {
            "routes": list(dict.fromkeys(validation.delegates)),
            **validation.model_dump(include={"gpu_delegate", "qnn_delegate", "qnn_options"}),
        }


def _locate_model(variant: Variant[BoardEntry], pins: Pinboard) -> Origin:
    entry, path = variant.entry, variant.entry.path
    if entry.checkpoint:
        remote = Remote(entry.checkpoint, entry.revision, file=path.as_posix())
        return Origin(entry.checkpoint.partition("/")[2], remote=remote)
    if path.is_dir():
        raise make_entry_error(variant, f"path names the folder {path}. Name the file.")
    facts = {"path": path.name, "sha256": pins.pin(variant.entry_name, "path", path).sha256}
    members = [path]
    for name in dict.fromkeys(external_names(path)):
        data = path.parent / name
        if data.is_file():
            facts[f"sha256 of {name}"] = pins.pin(variant.entry_name, f"path ({name})", data).sha256
            members.append(data)
    return Origin(path.stem, facts, folder=pins.hash(path.parent, members))


def _pin_samples(variant: Variant[BoardEntry], pins: Pinboard) -> SampleFiles:
    def pin(setting: str, path: Path | None) -> Pinned | None:
        if not path:
            return None
        members = sample_files(path) if path.is_dir() else None
        if members == []:
            cause = f"{path} holds no .npy files and no images. Name a folder that does."
            raise make_entry_error(variant, cause)
        return pins.pin(variant.entry_name, setting, path, members, ["**/*"])

    entry = variant.entry
    return SampleFiles(
        calibration=pin("calibration", entry.calibration),
        ranges=pin("ranges", entry.ranges),
        evaluation=pin("validation.data", entry.validation.data),
    )


def describe_compiling(variant: Variant[BoardEntry]) -> dict[str, Any]:
    """Return the compiler's options, as the manifest records them."""
    return {"vtcm_mb": variant.chip.vtcm_mb, "optimization_level": OPTIMIZATION_LEVEL}


def _hash_toolchain(variant: Variant[OnnxEntry], pins: Pinboard) -> Pinned:
    sdk = pins.config.qnn_sdk_root
    if sdk is None:
        raise make_entry_error(
            variant,
            "`compiler: qairt` needs the SDK. Set `qnn_sdk_root` at the top of the config, or"
            " remove `compiler` to use the built-in one.",
        )
    return pins.hash(sdk, compiler_files(sdk, variant.entry.qairt_route))


def plan_onnx(variant: Variant[OnnxEntry], pins: Pinboard) -> OnnxPlan:
    """Plan an entry with `source: onnx`."""
    entry, chip = variant.entry, variant.chip
    origin, samples = _locate_model(variant, pins), _pin_samples(variant, pins)
    asked = entry.model_dump(include={"shapes", "per_channel", "io", "embed", "compiler"})
    toolchain, earlier = None, []
    if entry.compiler == "qairt":
        toolchain = _hash_toolchain(variant, pins)
        asked["qairt_route"] = entry.qairt_route
    elif entry.compiler == "hub":
        if not chip.hub_device:
            raise make_entry_error(
                variant,
                f"AI Hub hosts no device with {chip.name}. Choose a chip that has one from"
                " `npu-assets chips`, or remove `compiler`.",
            )
        asked["hub_options"] = entry.hub_options
        record = chip.model_dump(mode="json")
        earlier = list(find_earlier_compiles(record, entry.hub_options, JOURNALS))
    else:
        asked |= describe_compiling(variant)
    environment = environment_for(entry.qairt_version)
    if environment:
        asked["qairt_version"] = entry.qairt_version
    return OnnxPlan(
        variant=variant,
        tools=Tools(pins, CHECK_SCRIPTS),
        origin=origin,
        samples=samples,
        asked=asked,
        environment=environment,
        toolchain=toolchain,
        earlier_compiles=earlier,
    )


def plan_litert(variant: Variant[LitertEntry], pins: Pinboard) -> LitertPlan:
    """Plan an entry with `source: litert`."""
    return LitertPlan(
        variant=variant,
        tools=Tools(pins, CHECK_SCRIPTS),
        origin=_locate_model(variant, pins),
        samples=_pin_samples(variant, pins),
        asked=describe_compiling(variant),
        environment="litert",
    )
