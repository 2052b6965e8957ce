"""Run an ONNX or LiteRT bundle by each route asked for, and check its results and its speed.

The routes are `compiled` (the shipped binaries), `portable` (the QDQ model, which the QNN provider
compiles on the spot), `cpu`, and LiteRT's delegates: `xnnpack`, `gpu`, `qnn-htp`, `qnn-gpu` and
`qnn-dsp`. It needs device_support.py and board_scores.py beside it, onnxruntime and
onnxruntime-qnn, and for delegates ai-edge-litert.
"""

import contextlib
import io
import json
import runpy
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import device_support as support
import numpy as np
from board_scores import WHOLE, Array, Json, Recorded, Run, Score
from device_support import Check, Job, judged, not_run

_FAULTS_SHOWN = 4
_ADVICE = "Try a higher precision or more varied calibration data."
_RANDOM_ADVICE = (
    "Only a real sample shows what the model's inputs are like. Give at least one as"
    " `validation.data`, or several as `calibration` to quantise it."
)
_EXAMPLE_DB = 40.0
_WARM_UPS, _MIN_RUNS, _MAX_RUNS, _TIMED_SECONDS = 2, 5, 200, 2.0
_LABELS = {
    "compiled": "NPU, compiled ahead",
    "portable": "NPU, compiled on the device",
    "cpu": "CPU",
    "xnnpack": "CPU (XNNPACK)",
    "gpu": "GPU delegate",
    "qnn-htp": "QNN delegate, HTP",
    "qnn-gpu": "QNN delegate, GPU",
    "qnn-dsp": "QNN delegate, DSP",
}
_SHARED = "enable_htp_shared_memory_allocator"
_ON_NPU = ("compiled", "portable", "qnn-htp")
# The QNN delegate takes a mode by its place in this list.
_DELEGATE_MODES = (
    *("default", "sustained_high_performance", "burst", "high_performance", "power_saver"),
    *("low_power_saver", "high_power_saver", "low_balanced", "balanced", "extreme_power_saver"),
)


class UnavailableError(Exception):
    """The machine lacks what a route needs."""


def operators_on_cpu(operators: Sequence[Json], outputs: Sequence[int]) -> tuple[int, list[str]]:
    """The number of delegated partitions, and the operators outside them.

    LiteRT lists replaced operators too, so only a walk back from the outputs shows which run.
    """
    ordered = sorted(operators, key=lambda operator: operator["op_name"] == "DELEGATE")
    makers = {int(tensor): operator for operator in ordered for tensor in operator["outputs"]}
    running, pending = dict[int, str](), list(outputs)
    while pending:
        if (operator := makers.get(int(pending.pop()))) and operator["index"] not in running:
            running[operator["index"]] = operator["op_name"]
            pending.extend(operator["inputs"])
    left = sorted(name for name in running.values() if name != "DELEGATE")
    return len(running) - len(left), left


class Board:
    """This class runs an ONNX or LiteRT bundle on its recorded samples."""

    def __init__(self, job: Job, scratch: Path) -> None:
        if not job.recorded:
            raise ValueError("Name the folder of recorded results with --recorded.")
        self.job, self._scratch = job, scratch
        self.manifest = json.loads((job.bundle / "manifest.json").read_bytes())
        self.recorded = Recorded(job.recorded)
        self.recording = self.recorded.about
        self.is_onnx: bool = self.manifest["kind"] == "onnx"
        self._may_fall_back: bool = self.manifest["settings"]["allow_cpu_fallback"]
        self.example_outputs: Sequence[Array] | None = None
        self.placement = ""
        """Where the operators of the model that was opened last run."""

    def model(self, route: str) -> Json:
        """Return the manifest's description of the model file that a route runs."""
        found: Json = self.manifest["model"]["compiled" if route == "compiled" else "portable"]
        return found

    def session(self, route: str, model: Json, mode: str, *, profile: bool = False) -> Any:
        """Open an ONNX Runtime session for a route, in a performance mode."""
        import onnxruntime

        options, source = onnxruntime.SessionOptions(), self.job.bundle / model["file"]
        if route != "cpu":
            settings = {**self.manifest["settings"]["runtime"], "htp_performance_mode": mode}
            del settings["backend_type"]
            if self.job.emulator:
                settings.pop(_SHARED, None)
                settings.pop("htp_reused_io_limit_mb", None)
            if route == "portable":
                settings["soc_model"] = str(self.manifest["chip"]["soc_model"])
                settings["vtcm_mb"] = str(self.manifest["chip"].get("vtcm_mb") or 0)
                settings["offload_graph_io_quantization"] = "0"
                raised = self.manifest["model"].get("raised", ())
                is_float = "fp16" in (self.manifest["settings"]["precision"], *raised)
                settings |= {"enable_htp_fp16_precision": "1"} if is_float else {}
            options = support.qnn_session_options(self.job, settings)
        has_casts = "cast_ends" in self.manifest["model"]
        if route == "portable" and not (self._may_fall_back or has_casts):
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        options.log_severity_level, options.enable_profiling = 3, profile
        options.profile_file_prefix = str(self._scratch / "profile")
        if self.is_onnx:
            return onnxruntime.InferenceSession(source, options, enable_fallback=False)
        # The wrapper names its binary by a bare name, which is looked up beside this path.
        options.add_session_config_entry("ep.context_file_path", str(source))
        wrapper = (self.recorded.folder / model["file"]).read_bytes()
        return onnxruntime.InferenceSession(wrapper, options, enable_fallback=False)

    def delegate(self, route: str, mode: str) -> tuple[str, dict[str, str]]:
        """The library and the options of a delegate."""
        settings = self.job.settings
        if route == "gpu":
            return settings["gpu_delegate"], {}
        options = {"backend_type": route.removeprefix("qnn-")}
        if route == "qnn-htp":
            options["htp_performance_mode"] = str(_DELEGATE_MODES.index(mode))
        return settings["qnn_delegate"], {**settings["qnn_options"], **options}

    def interpreter(self, route: str, mode: str) -> Run:
        """Load the LiteRT model for a route, and return a function that runs it."""
        try:
            from ai_edge_litert import interpreter as litert
        except ImportError:
            raise UnavailableError("ai-edge-litert is not installed. Install it.") from None
        how = {}
        if route != "xnnpack":
            library, options = self.delegate(route, mode)
            try:
                how["experimental_delegates"] = [litert.load_delegate(library, options)]
            except (OSError, ValueError, AttributeError) as error:
                raise UnavailableError(
                    f"{library} does not load ({' '.join(str(error).split())}). Install it, or"
                    f" correct validation.{route[:3]}_delegate or validation.delegates."
                ) from None
            resolver = litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
            how["experimental_op_resolver_type"] = resolver
        model = litert.Interpreter(str(self.job.bundle / self.model(route)["file"]), **how)
        model.allocate_tensors()
        inputs = [tensor["index"] for tensor in model.get_input_details()]
        outputs = [tensor["index"] for tensor in model.get_output_details()]
        partitions, left = operators_on_cpu(model._get_ops_details(), outputs)
        kinds = ", ".join(dict.fromkeys(left))
        self.placement = f" It left {len(left)} operators ({kinds}) to LiteRT." if left else ""
        if route != "xnnpack" and not partitions:
            raise RuntimeError("The delegate took no operator, so all would run on the CPU.")
        if route == "qnn-htp" and left and not self._may_fall_back:
            raise RuntimeError(f"{self.placement.strip()} `allow_cpu_fallback` would permit that.")

        def run(sample: Sequence[Array]) -> list[Array]:
            for index, values in zip(inputs, sample, strict=True):
                model.set_tensor(index, values)
            model.invoke()
            return [model.get_tensor(index) for index in outputs]

        return run

    def open(self, route: str, mode: str) -> Run:
        """Return a function that runs one sample by this route, in the bundle's runtime."""
        if not self.is_onnx:
            return self.interpreter(route, mode)
        return _runner(self.session(route, self.model(route), mode), self.model(route))

    def verdict(self, name: str, route: str, score: Score, data: str = WHOLE) -> Check:
        """Turn a route's score into a check, with its metrics."""
        reference = self.recording["reference"] if data == WHOLE else "the plain model"
        low, findings, metrics = score.judge()
        count, origin = self.recording["samples"], self.recording["origin"]
        metrics |= {"sample_count": count, "origin": origin}
        metrics["samples_sha256"] = self.recorded.samples_sha256()
        against = f"against {reference}, on {count} {origin}"
        faults = [f"Too far off: {', '.join(low[:_FAULTS_SHOWN])}, {against}."] if low else []
        if faults and origin.startswith("random"):
            faults.append(_RANDOM_ADVICE)
        # A model that is right in some range of inputs has no operator that is simply wrong.
        if faults and self.is_onnx and route == "compiled" and not score.is_any_group_right():
            with contextlib.suppress(Exception):  # only advice; the fault stands without it
                metrics["lost_by"], said = self._blame()
                faults.append(said)
        is_explained = self.job.settings.get("is_explained") and "lost_by" in metrics
        if faults and not (is_explained or origin.startswith("random")):
            faults.append(_ADVICE)
        success = f"{_LABELS[route]}: {findings}, {against}.{self.placement}"
        return judged(name, faults, success, metrics=metrics, evidence=route in _ON_NPU)

    def _blame(self) -> tuple[str, str]:
        low, findings, _ = self.recorded.score(self.open("cpu", ""), self.model("cpu"))[0].judge()
        loser = "quantising" if low else "the NPU"
        said = f"On the CPU, {self.model('cpu')['file']} has {low[0] if low else findings}"
        return loser, f"{said}, so {loser} loses it."

    def run_example(self, route: str, mode: str) -> list[Array]:
        """What example.py makes of the first sample."""
        model, given = self.model(route), self._scratch / "inputs.npz"
        inputs = self.recorded.sample(model, WHOLE, 0)[0]
        with zipfile.ZipFile(given, "w") as archive:  # numpy.savez refuses some names
            for tensor, array in zip(model["inputs"], inputs, strict=True):
                with archive.open(f"{tensor['name']}.npy", "w") as file:
                    np.save(file, array)
        sys.argv = [str(self.job.bundle / "example.py"), str(given)]
        sys.argv += [] if self.is_onnx else [f"--delegate={route}"]
        if route not in ("compiled", "xnnpack"):
            library, options = self.delegate(route, mode)
            sys.argv += [f"--library={library}", *(f"--option={k}={v}" for k, v in options.items())]
        with contextlib.redirect_stdout(io.StringIO()):
            return list(runpy.run_path(sys.argv[0], run_name="__main__")["outputs"])

    def example(self, route: str, wanted: Sequence[Array], mode: str) -> Check:
        """Check that the bundle's example.py gives the wanted outputs."""
        if wanted is self.example_outputs:
            return judged("example", [], "example.py ran the first of those samples.")
        if self.is_onnx and self.job.emulator and _SHARED in self.manifest["settings"]["runtime"]:
            return not_run("example", "It uses the shared-memory allocator, which needs an NPU.")
        names = [tensor["name"] for tensor in self.model(route)["outputs"]]
        score = Score(names, {"min_sqnr_db": _EXAMPLE_DB})
        try:
            score.add(wanted, self.run_example(route, mode))
            faults = score.judge()[0]
        except Exception as error:  # the runtimes' exceptions share no narrower base
            faults = [str(error).strip()]
        faults = [f"example.py does not give the same results: {fault}." for fault in faults]
        return judged("example", faults, f"example.py gives the same results ({_LABELS[route]}).")

    def score_with_example(self, run: Run, model: Json) -> tuple[Score, Sequence[Array]]:
        """An emulated sample takes seconds, so example.py's run counts as one, if all passes."""
        with contextlib.suppress(Exception):  # the runs below and in `example` will name the fault
            score, first = self.recorded.score(run, model, first=self.run_example("compiled", ""))
            if not score.judge()[0]:
                self.example_outputs = first
                return score, first
        return self.recorded.score(run, model)

    def time(self, route: str, mode: str) -> dict[str, Any]:
        """Measure how long a route takes to load and to run, in a performance mode."""
        inputs, started = self.recorded.sample(self.model(route), WHOLE, 0)[0], time.perf_counter()
        run = self.open(route, mode)
        marks = [time.perf_counter()]
        while len(marks) <= _WARM_UPS + _MIN_RUNS or (
            len(marks) <= _WARM_UPS + _MAX_RUNS and marks[-1] - marks[0] < _TIMED_SECONDS
        ):
            run(inputs)
            marks.append(time.perf_counter())
        median, p90 = 1000 * np.percentile(np.diff(marks[_WARM_UPS:]), [50, 90])
        return {
            "label": _LABELS[route] + (f", {mode}" if route in _ON_NPU else ""),
            "latency_ms": float(median),
            "p90_ms": float(p90),
            "load_s": marks[0] - started,
            "temperature_c": support.temperature_c(),
        }


def _runner(session: Any, model: Json) -> Run:
    inputs, outputs = ([t["name"] for t in model[side]] for side in ("inputs", "outputs"))
    return lambda sample: list(session.run(outputs, dict(zip(inputs, sample, strict=True))))


def _on_provider(board: Board, route: str, mode: str) -> tuple[list[Check], Sequence[Array]]:
    """Wrappers hold CPU nodes too, so only a profile shows that the NPU did the work."""
    parts = board.recording["partitions"] or [{"wrapper": board.model(route), "data": WHOLE}]
    found = []
    for part in parts:
        model, data = part["wrapper"], part["data"]
        session = board.session(route, model, mode, profile=True)
        if board.is_onnx and route == "compiled" and board.recording["samples"] > 1:
            score, first = board.score_with_example(_runner(session, model), model)
        else:
            score, first = board.recorded.score(_runner(session, model), model, data)
        events = json.loads(Path(session.end_profiling()).read_bytes())
        name = data if data != WHOLE else "agreement" if route == "compiled" else route
        if any(event.get("args", {}).get("provider") == support.PROVIDER for event in events):
            found.append(board.verdict(name, route, score, data))
        else:
            fault = f"The QNN provider ran nothing in {model['file']}: all fell back to the CPU."
            found.append(judged(name, [fault], ""))
    return found, first


def checks(job: Job) -> Iterator[Check]:
    """Yield the checks of an ONNX or LiteRT bundle on this machine."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        if folder := job.settings.get("litert_folder"):
            sys.path.append(folder)
        board, mode = Board(job, Path(scratch)), job.performance_modes[0]
        default = ["compiled"] if board.is_onnx else ["compiled", "xnnpack"]
        passed = {}
        for route in job.settings.get("routes", default):
            board.placement = ""
            try:
                if route in ("compiled", "portable"):
                    found, first = _on_provider(board, route, mode)
                else:
                    score, first = board.recorded.score(board.open(route, mode), board.model(route))
                    found = [board.verdict(route, route, score)]
            except Exception as error:  # as above; one route's fault should not hide the others
                reason = f"{_LABELS[route]}: {str(error).strip() or type(error).__name__}"
                is_excused = job.emulator and isinstance(error, UnavailableError)
                found = [not_run(route, reason) if is_excused else judged(route, [reason], "")]
            yield from found
            if all(check["status"] == "passed" for check in found):
                passed[route] = first
        if not board.is_onnx:
            passed.pop("compiled", None)  # it ran in pieces, and not through LiteRT
        shown = ["compiled"] if board.is_onnx else ["qnn-htp", *passed]
        if route := next((route for route in shown if route in passed), None):
            yield board.example(route, passed[route], mode)
        else:
            yield not_run("example", "No route that example.py takes has passed.")
        if job.emulator:
            yield not_run("speed", "An emulator's timing says nothing about a device.")
        elif passed:
            modes = list(dict.fromkeys(job.performance_modes))
            rows = [board.time(r, m) for r in passed for m in (modes if r in _ON_NPU else [mode])]
            said = " ".join(map("{label}: {latency_ms:.2f} ms.".format_map, rows))
            yield judged("speed", [], said, metrics={"speed": rows})


if __name__ == "__main__":
    sys.exit(support.main(checks))
