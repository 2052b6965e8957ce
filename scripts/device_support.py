"""What the on-device check scripts share. Importing it needs only the standard library."""

import argparse
import ctypes
import functools
import json
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

PROVIDER = "QNNExecutionProvider"
_MAX_FAULTS_SHOWN = 5
_PR_SET_PDEATHSIG, _SIGKILL = 1, 9

Check = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """A job tells a check script which bundle to run, and with what settings."""

    bundle: Path
    recorded: Path | None
    settings: dict[str, Any]
    emulator: bool
    performance_modes: list[str]


def judged(
    name: str,
    faults: Sequence[str],
    success: str,
    *,
    metrics: Mapping[str, Any] | None = None,
    evidence: bool = False,
) -> Check:
    """With `evidence`, passing shows that the NPU gave right results."""
    more = len(faults) - _MAX_FAULTS_SHOWN
    failure = " ".join(faults[:_MAX_FAULTS_SHOWN]) + (f" And {more} more." if more > 0 else "")
    return {
        "name": name,
        "status": "failed" if faults else "passed",
        "detail": failure or success,
        "metrics": dict(metrics or {}),
        "evidence": evidence,
    }


def not_run(name: str, reason: str) -> Check:
    """Return a check that was not run, with the reason."""
    return {"name": name, "status": "not_run", "detail": reason, "metrics": {}, "evidence": False}


@functools.cache
def _qnn_devices() -> list[Any]:
    import onnxruntime
    import onnxruntime_qnn

    # The NPU loads its half of the runtime from here; without it, work can move to the CPU.
    folders = [str(Path(onnxruntime_qnn.get_library_path()).parent)]
    os.environ["ADSP_LIBRARY_PATH"] = ";".join(
        filter(None, [*folders, os.environ.get("ADSP_LIBRARY_PATH")])
    )
    onnxruntime.register_execution_provider_library(PROVIDER, onnxruntime_qnn.get_library_path())
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == PROVIDER]


def qnn_device(job: Job) -> Any:
    """The provider's device. On x86 that is an emulator, which counts only if it was asked for."""
    devices = _qnn_devices()
    npus = [device for device in devices if device.device.type.name == "NPU"]
    is_arm = sysconfig.get_platform().endswith(("arm64", "aarch64"))
    if not (npus or (devices and (is_arm or job.emulator))):
        raise RuntimeError(
            "The QNN provider finds no NPU. Install the NPU driver (on Linux, libcdsprpc.so and"
            " access to /dev/fastrpc-*), or mark an x86 machine `emulator: true`."
        )
    return (npus or devices)[0]


def qnn_session_options(job: Job, provider_options: Mapping[str, str] | None = None) -> Any:
    """`SessionOptions` for the HTP backend."""
    import onnxruntime
    import onnxruntime_qnn

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    backend = {"backend_path": onnxruntime_qnn.get_qnn_htp_path()}
    options.add_provider_for_devices([qnn_device(job)], {**backend, **(provider_options or {})})
    return options


def peak_memory_mb() -> float:
    """The most memory that this process has held. Buffers that the NPU's driver owns are not in."""
    if sys.platform == "win32":
        # PROCESS_MEMORY_COUNTERS: two 32-bit fields, then eight sizes, of which this is the first.
        counters = (ctypes.c_size_t * 9)()
        own_process = ctypes.c_void_p(-1)
        ctypes.windll.psapi.GetProcessMemoryInfo(own_process, counters, ctypes.sizeof(counters))
        return counters[1] / 1e6
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def temperature_c(zones: Path = Path("/sys/class/thermal")) -> float | None:
    """The hottest sensor of the NPU, or else of the chip. Windows shows none to a plain user."""
    readings = []
    for zone in zones.glob("thermal_zone*"):
        with suppress(OSError, ValueError):
            degrees = int((zone / "temp").read_text()) / 1000
            is_npu = any(part in (zone / "type").read_text() for part in ("nsp", "cdsp", "npu"))
            if 0 < degrees < 150:
                readings.append((is_npu, degrees))
    return max(readings)[1] if readings else None


def _bundle_mode(bundle: Path) -> str:
    """Return the performance mode that the bundle ships with."""
    with suppress(OSError, KeyError):
        manifest = json.loads((bundle / "manifest.json").read_bytes())
        return str(manifest["settings"]["runtime"]["htp_performance_mode"])
    return "burst"


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--recorded", type=Path, help="a folder of results to compare with")
    parser.add_argument("--settings", type=Path, help="a JSON file of prompts and limits")
    parser.add_argument("--output", type=Path, help="write the checks here, as JSON")
    parser.add_argument("--emulator", action="store_true", help="accept the x86 emulator")
    parser.add_argument("--performance-mode", action="append", help="time this mode; repeatable")
    return parser.parse_args()


def main(checks: Callable[[Job], Iterable[Check]]) -> int:
    """Run `checks`, saving after each, so that a crash in native code loses none."""
    args = _arguments()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, _SIGKILL)  # never hold the NPU as an orphan
    done: list[Check] = []

    def save(*new: Check, finished: bool = False) -> None:
        for check in new:
            done.append(check)
            print(f"{check['status']:8}{check['name']}: {check['detail']}", flush=True)
        if args.output:
            document = {"format_version": 1, "finished": finished, "checks": done}
            draft = args.output.with_suffix(".partial")
            draft.write_text(json.dumps(document), encoding="utf-8")
            draft.replace(args.output)

    try:
        job = Job(
            bundle=args.bundle.resolve(),
            recorded=args.recorded and args.recorded.resolve(),
            settings=json.loads(args.settings.read_bytes()) if args.settings else {},
            emulator=args.emulator,
            performance_modes=args.performance_mode or [_bundle_mode(args.bundle)],
        )
        for check in checks(job):
            save(check)
    except Exception as error:  # the runtimes' exceptions share no narrower base
        if args.output:
            traceback.print_exc()
        save(judged("run", [str(error).strip() or type(error).__name__], ""))
    save(finished=True)
    return int(any(check["status"] == "failed" for check in done))
