"""The settings of ONNX and LiteRT entries."""

from functools import cached_property
from pathlib import Path
from typing import Any, Self

from npu_assets.config.compilers import environment_for
from npu_assets.config.model_files import external_names, sample_files
from npu_assets.config.runtime import Runtime
from npu_assets.flow.pinned import Pinned
from npu_assets.flow.recipes.common import Recipe
from npu_assets.flow.upgrade import earlier_compiles
from npu_assets.qnn.sdk import compiler_files

_OPTIMIZATION_LEVEL = 3
_GATES = {"min_sqnr_db", "min_slice_sqnr_db", "min_equal", "min_cosine", "min_top1", "padding_mask"}


class BoardRecipe(Recipe):
    check_scripts = ("check_board.py", "board_scores.py")
    folder: Pinned | None = None
    """The user's folder, by the model and its external data."""
    explaining: dict[str, Any] | None = None
    """What it takes to find the operator behind a failed check."""

    def read_entry(self) -> None:
        entry = self.entry
        self.file, self.model = entry.path.name, entry.path.stem
        self.precision = entry.wanted_precision
        if entry.checkpoint:
            self.repository, self.remote_file = entry.checkpoint, entry.path.as_posix()
            self.model = entry.checkpoint.partition("/")[2]
        else:
            self._own(entry.path)
        self.calibration = self._samples("calibration", entry.calibration)
        self.ranges = self._samples("ranges", entry.ranges)
        data = self._samples("validation.data", entry.validation.data)
        read = {"calibration": self.calibration, "preprocessing": entry.preprocessing, "data": data}
        self.calibrating: dict[str, Any] = {}
        if self.precision != "fp16":
            self.calibrating = {"ranges": self.ranges} if self.ranges else read
        self.has_samples = bool(self.calibration or data)
        self.evaluating = read | {"limit": self.samples, "ranges": self.ranges}
        self.gates = entry.validation.model_dump(include=_GATES)
        self.gates["is_excerpt"] = entry.validation.emulator  # that level runs every sample
        limits = entry.validation.outputs.items()
        self.gates["by_name"] = {name: own.model_dump(exclude_none=True) for name, own in limits}
        self.asked = {"vtcm_mb": self.chip.vtcm_mb, "optimization_level": _OPTIMIZATION_LEVEL}

    def _samples(self, setting: str, path: Path | None) -> Pinned | None:
        members = sample_files(path) if path and path.is_dir() else None
        if members == []:
            raise self.refusal(
                f"{path} holds no .npy files and no images. Name a folder that does."
            )
        return self.pin(setting, path, members, ["**/*"]) if path else None

    def _own(self, path: Path) -> None:
        if path.is_dir():
            raise self.refusal(f"path names the folder {path}. Name the file.")
        self.origin = {"path": path.name, "sha256": self.pin("path", path).sha256}
        data = {n: path.parent / n for n in external_names(path) if (path.parent / n).is_file()}
        for name, file in data.items():
            self.origin[f"sha256 of {name}"] = self.pin(f"path ({name})", file).sha256
        self.folder = self.pins.hashed(path.parent, [path, *data.values()])

    @cached_property
    def trial(self) -> Self:
        """The bundle for the emulator. Only the allocator changes what can run there."""
        shared = self.runtime.enable_htp_shared_memory_allocator
        return self.but(runtime=Runtime(enable_htp_shared_memory_allocator=shared))

    @property
    def label(self) -> dict[str, Any]:
        """What the manifest says of the entry."""
        given = {
            "calibration": self.calibration and self.calibration.sha256,
            "ranges": self.ranges and self.ranges.sha256,
            "preprocessing": self.preprocessing,
            "random_inputs": None if self.has_samples else True,
            "allow_cpu_fallback": self.allow_cpu_fallback,
            "runtime": self.runtime.provider_options(),
            **self.asked,
        }
        fetched = {"checkpoint": self.repository, "revision": self.commit, "path": self.remote_file}
        return {
            "name": self.name,
            "chip": self.chip,
            "source": fetched if self.repository else self.origin,
            "settings": {key: value for key, value in given.items() if value is not None},
        }


class OnnxRecipe(BoardRecipe):
    quantized: "OnnxRecipe | None" = None
    """For `static`: the recipe whose masks it follows."""

    def read_entry(self) -> None:
        super().read_entry()
        entry = self.entry
        samples = self.calibration or self.evaluating.get("data")
        self.onnx_source = {"file": self.file, "shapes": entry.shapes, "samples": samples}
        self.onnx_source |= {"preprocessing": entry.preprocessing if samples else None}
        self.onnx_source |= {"keeps_half": self.precision == "fp16"}
        self.is_searched = self.precision == "auto" and not self.ranges
        self.explaining = {"source": self.onnx_source, "per_channel": entry.per_channel}
        self.explaining |= {"chip": self.chip, "is_ours": entry.compiler != "qairt"}
        self.quantized_io = entry.io == "quantized"
        self.emulator_settings = {"routes": ["compiled"]}
        self.device_settings = {"routes": ["compiled", "portable", "cpu"]}
        if entry.compiler == "qairt":
            if self.sdk is None:
                raise self.refusal(
                    "`compiler: qairt` needs the SDK. Set `qnn_sdk_root` at the top of the config,"
                    " or remove `compiler` to use the built-in one."
                )
            self.toolchain = self.pins.hashed(self.sdk, compiler_files(self.sdk, entry.qairt_route))
            self.asked = {"qairt_route": entry.qairt_route}
        elif entry.compiler == "hub":
            if not self.chip.hub_device:
                raise self.refusal(
                    f"AI Hub hosts no device with {self.chip.name}. Choose a chip that has one"
                    " from `npu-assets chips`, or remove `compiler`."
                )
            self.asked = {"hub_options": entry.hub_options}
            self.earlier_compiles = earlier_compiles(self.chip.name, entry.hub_options)
        if environment := environment_for(entry.qairt_version):
            self.environment, self.asked["qairt_version"] = environment, entry.qairt_version
        form = entry.model_dump(include={"shapes", "per_channel", "io", "embed", "compiler"})
        self.asked = form | self.asked

    @cached_property
    def static(self) -> Self:
        """The float model with fixed shapes, since the SDK quantises for itself."""
        plain = {"per_channel": True, "quantized_io": False, "calibrating": {}}
        return self.but(precision="fp16", quantized=self, **plain)

    @property
    def provider_options(self) -> dict[str, str]:
        """The examples and the check name the backend by its path."""
        return {k: v for k, v in self.runtime.provider_options().items() if k != "backend_type"}


class LitertRecipe(BoardRecipe):
    environment, device_lock = "litert", "device-litert"

    def read_entry(self) -> None:
        super().read_entry()
        self.emulator_settings = {"routes": ["compiled", "xnnpack"]}
        # Devices run the compiled graphs by replay, in a process with no delegate's libraries.
        self.device_settings = {
            "routes": list(dict.fromkeys(self.validation.delegates)),
            **self.validation.model_dump(include={"gpu_delegate", "qnn_delegate", "qnn_options"}),
        }
