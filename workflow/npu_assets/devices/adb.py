"""The `adb` transport replays graphs on Android, with the QAIRT SDK's qnn-net-run."""

import re
import shlex
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from npu_assets.base import files, progress
from npu_assets.base.errors import BuildError
from npu_assets.base.tools import run_tool
from npu_assets.config.chips import Chip
from npu_assets.config.devices import AdbDevice
from npu_assets.devices.advice import add_advice
from npu_assets.devices.cases import Tensors
from npu_assets.devices.check_scripts import Run, quote_last_output
from npu_assets.devices.job import Job
from npu_assets.devices.readiness import Facts, require_space
from npu_assets.devices.replay import replay_graphs
from npu_assets.devices.transport import Transport
from npu_assets.qnn.metadata import Graph, read_metadata
from npu_assets.qnn.sdk import find_android_files, read_sdk_version

_SKIP_GRAPH = "__"
_TIMED_OUT = 124


def _sanitize_name(name: str) -> str:
    return re.sub(r"\W", "_", name)


class AdbTransport(Transport):
    """This transport replays single graphs on an Android device, which has no Python."""

    has_python = False

    def __init__(self, device: AdbDevice, chip: Chip, sdk: Path | None, scratch: Path) -> None:
        self._device, self._scratch, self._root = device, scratch, ""
        if sdk is None:
            raise BuildError("An adb device needs the QAIRT SDK's qnn-net-run. Set `qnn_sdk_root`.")
        self._runtime = {path.name: path for path in find_android_files(sdk, chip.hexagon)}
        release = read_sdk_version(sdk)
        self._versions = {"qairt": release} if release else {}
        self.address = "adb"  # a device with no serial may be any other, so all take turns

    def _run_adb(self, activity: str, *words: str | Path, timeout: float | None = None) -> str:
        device, limit = self._device, timeout or self._device.timeout
        start = [device.adb or "adb", *(["-s", device.serial] if device.serial else [])]
        remedy = "Install Android's platform tools, or set the device's `adb`."
        done = run_tool([*start, *words], remedy, timeout=limit, on_line=str)
        said = done.output
        if done.status in (None, _TIMED_OUT):
            raise BuildError(
                f"{activity} did not finish in time. Check the device, or its timeouts."
            )
        if done.status:
            raise BuildError(add_advice(f"{activity} failed.{quote_last_output(said)}", said))
        return said

    def _run_shell(self, activity: str, script: str, timeout: float | None = None) -> str:
        root = shlex.quote(self._root)
        return self._run_adb(
            activity, "shell", f"mkdir -p {root} && cd {root} && {script}", timeout=timeout
        )

    def probe(self, packages: Sequence[str]) -> Facts:
        """Ask the device for its processor and chip. The runtime is the SDK's."""
        script = "uname -m && getprop ro.soc.model"
        said = self._run_adb(
            "Reaching the device", "shell", script, timeout=self._device.connect_timeout
        )
        # The first use of adb starts its server, which says so in lines that begin with a star.
        lines = [line.strip() for line in said.splitlines() if line.strip() and line[0] != "*"]
        machine, *chip = lines or ["unknown"]
        return Facts(platform=f"android-{machine}", chip=chip, versions=self._versions)

    def _send(self, paths: Mapping[str, Path], hashes: Mapping[str, str]) -> None:
        def list_differing() -> list[str]:
            listing = self._run_shell("Comparing files", "(sha256sum -- * 2>/dev/null; true)")
            found = dict(line.split("  ", 1)[::-1] for line in listing.splitlines() if "  " in line)
            if stale := [name for name in found if found[name] != hashes.get(name)]:
                self._run_shell("Removing old files", f"rm -f -- {shlex.join(stale)}")
            return [name for name in paths if found.get(name) != hashes[name]]

        if not (missing := list_differing()):
            return
        free = int(
            self._run_shell("Reading the free space", "df -Pk .").splitlines()[-1].split()[3]
        )
        require_space(sum(paths[name].stat().st_size for name in missing), free << 10, self._root)
        for name in progress.track(missing, "Sending files"):
            self._run_adb(f"Sending {name}", "push", paths[name].resolve(), f"{self._root}/{name}")
            self.sent_bytes += paths[name].stat().st_size
        if damaged := list_differing():
            raise BuildError(f"{damaged[0]} arrived damaged. Check the cable, and run again.")

    def _run_graph(
        self, bundle: Path, title: str, binary: str, graph: Graph, inputs: Tensors
    ) -> Tensors:
        held = read_metadata((bundle / binary).with_suffix(".json")).graphs
        lists = ",".join("case/list.txt" if g.name == graph.name else _SKIP_GRAPH for g in held)
        with tempfile.TemporaryDirectory(dir=self._scratch) as name:
            case = Path(name).resolve() / "case"
            case.mkdir()
            for number, tensor in enumerate(graph.inputs):
                inputs[tensor.name].tofile(case / f"{number}.raw")
            line = " ".join(f"{t.name}:=case/{n}.raw" for n, t in enumerate(graph.inputs))
            (case / "list.txt").write_text(f"{line}\n", encoding="utf-8")
            self._run_shell("Clearing the last graph's files", "rm -rf case out")
            self._run_adb("Sending inputs", "push", case, f"{self._root}/case")
            words = [
                *("timeout", f"{self._device.timeout:g}", "./qnn-net-run"),
                *("--backend", "libQnnHtp.so", "--retrieve_context", f"./{binary}"),
                *("--input_list", lists, "--output_dir", "out"),
                *("--use_native_input_files", "--use_native_output_files"),
            ]
            self._run_shell(
                f"qnn-net-run on {title}",
                "chmod +x qnn-net-run && mkdir out &&"
                f' LD_LIBRARY_PATH="$PWD" ADSP_LIBRARY_PATH="$PWD" {shlex.join(words)}',
                self._device.timeout + self._device.connect_timeout,
            )
            self._run_adb("Fetching outputs", "pull", f"{self._root}/out", case.with_name("out"))
            written = {_sanitize_name(p.stem): p for p in files.members(case.with_name("out"))}
            outputs = {}
            for tensor in graph.outputs:
                stem = _sanitize_name(tensor.name)
                path = written.get(f"{stem}_native") or written.get(stem)
                if not path or path.stat().st_size != tensor.nbytes:
                    raise BuildError(f"qnn-net-run on {title} wrote no whole output {tensor.name}.")
                outputs[tensor.name] = np.fromfile(path, tensor.dtype).reshape(tensor.shape)
        return outputs

    def run(self, job: Job) -> Iterator[Run]:
        """Push the binaries and the SDK's runtime where they differ, then replay each graph."""
        self._root = f"{self._device.folder.rstrip('/')}/npu-assets-{job.manifest.name}"
        binaries = {n: r.sha256 for n, r in job.manifest.files.items() if n.endswith(".bin")}
        hashes = binaries | {name: files.sha256(path) for name, path in self._runtime.items()}
        self._send({name: job.bundle / name for name in binaries} | self._runtime, hashes)
        yield replay_graphs(job, partial(self._run_graph, job.bundle))
