"""An ONNX or LiteRT bundle can run by several routes.

The routes are `compiled` (the shipped binaries), `portable` (the QDQ model, which the QNN provider
compiles on the spot), `cpu`, and LiteRT's delegates: `xnnpack`, `gpu`, `qnn-htp`, `qnn-gpu` and
`qnn-dsp`.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from npu_runner.checks.harness import Job
from npu_runner.scoring.outputs import Json
from npu_runner.scoring.recorded import Recorded, Run
from npu_runner.sessions import litert, qnn

LABELS = {
    "compiled": "NPU, compiled ahead",
    "portable": "NPU, compiled on the device",
    "cpu": "CPU",
    "xnnpack": "CPU (XNNPACK)",
    "gpu": "GPU delegate",
    "qnn-htp": "QNN delegate, HTP",
    "qnn-gpu": "QNN delegate, GPU",
    "qnn-dsp": "QNN delegate, DSP",
}
ON_NPU = ("compiled", "portable", "qnn-htp")

# The QNN delegate takes a mode by its place in this list.
_DELEGATE_MODES = (
    *("default", "sustained_high_performance", "burst", "high_performance", "power_saver"),
    *("low_power_saver", "high_power_saver", "low_balanced", "balanced", "extreme_power_saver"),
)


class Loaded(NamedTuple):
    """This is a model that is ready to run by one route."""

    run: Run
    placement: str = ""
    """A sentence, after a space, about any operators that a delegate did not take."""


def bind_session(session: Any, model: Json) -> Run:
    """Return a function that runs one sample in an ONNX Runtime session of `model`."""
    inputs = [tensor["name"] for tensor in model["inputs"]]
    outputs = [tensor["name"] for tensor in model["outputs"]]
    return lambda sample: list(session.run(outputs, dict(zip(inputs, sample, strict=True))))


class Board:
    """This is a job's ONNX or LiteRT bundle, with its recorded samples."""

    def __init__(self, job: Job, scratch: Path) -> None:
        if not job.recorded:
            raise ValueError("Name the folder of recorded results with --recorded.")
        self.job, self.scratch = job, scratch
        self.manifest = json.loads((job.bundle / "manifest.json").read_bytes())
        self.recorded = Recorded(job.recorded)
        self.is_onnx: bool = self.manifest["kind"] == "onnx"
        self._may_fall_back: bool = self.manifest["settings"]["allow_cpu_fallback"]

    def get_model(self, route: str) -> Json:
        """Return the manifest's description of the model file that a route runs."""
        found: Json = self.manifest["model"]["compiled" if route == "compiled" else "portable"]
        return found

    def _make_provider_options(self, route: str, mode: str) -> dict[str, str]:
        settings, chip = self.manifest["settings"], self.manifest["chip"]
        options = {**settings["runtime"], "htp_performance_mode": mode}
        del options["backend_type"]
        if self.job.emulator:
            for name in qnn.NPU_ONLY_OPTIONS:
                options.pop(name, None)
        if route == "portable":
            options["soc_model"] = str(chip["soc_model"])
            options["vtcm_mb"] = str(chip.get("vtcm_mb") or 0)
            options["offload_graph_io_quantization"] = "0"
            if "fp16" in (settings["precision"], *self.manifest["model"].get("raised", ())):
                options["enable_htp_fp16_precision"] = "1"
        return options

    def open_session(self, route: str, model: Json, mode: str, *, profile: bool = False) -> Any:
        """Open an ONNX Runtime session for a route, in a performance mode."""
        import onnxruntime

        if route == "cpu":
            options = onnxruntime.SessionOptions()
        else:
            provider_options = self._make_provider_options(route, mode)
            options = qnn.make_session_options(provider_options, emulator=self.job.emulator)
        has_casts = "cast_ends" in self.manifest["model"]
        if route == "portable" and not (self._may_fall_back or has_casts):
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        options.log_severity_level = 3
        options.enable_profiling = profile
        options.profile_file_prefix = str(self.scratch / "profile")
        source = self.job.bundle / model["file"]
        if self.is_onnx:
            return onnxruntime.InferenceSession(source, options, enable_fallback=False)
        return qnn.open_wrapper(self.recorded.folder / model["file"], source, options)

    def choose_delegate(self, route: str, mode: str) -> litert.Delegate | None:
        """Return the LiteRT delegate that a route loads, if it loads one."""
        settings = self.job.settings
        if route in ("compiled", "xnnpack"):
            return None
        if route == "gpu":
            return litert.Delegate(settings["gpu_delegate"], {}, "validation.gpu_delegate")
        options = {**settings["qnn_options"], "backend_type": route.removeprefix("qnn-")}
        if route == "qnn-htp":
            options["htp_performance_mode"] = str(_DELEGATE_MODES.index(mode))
        return litert.Delegate(settings["qnn_delegate"], options, "validation.qnn_delegate")

    def _load_in_litert(self, route: str, mode: str) -> Loaded:
        delegate = self.choose_delegate(route, mode)
        interpreter = litert.Interpreter(self.job.bundle / self.get_model(route)["file"], delegate)
        if delegate and not interpreter.partitions:
            raise RuntimeError("The delegate took no operator, so all would run on the CPU.")
        if not interpreter.undelegated:
            return Loaded(interpreter.run)
        kinds = ", ".join(dict.fromkeys(interpreter.undelegated))
        placement = f"It left {len(interpreter.undelegated)} operators ({kinds}) to LiteRT."
        if route == "qnn-htp" and not self._may_fall_back:
            raise RuntimeError(f"{placement} `allow_cpu_fallback` would permit that.")
        return Loaded(interpreter.run, f" {placement}")

    def load(self, route: str, mode: str) -> Loaded:
        """Load the whole model for a route, in the bundle's own runtime."""
        if not self.is_onnx:
            return self._load_in_litert(route, mode)
        model = self.get_model(route)
        return Loaded(bind_session(self.open_session(route, model, mode), model))
