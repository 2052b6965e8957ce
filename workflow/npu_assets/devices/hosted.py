"""The `hub` transport replays graphs on a device that AI Hub hosts, one inference job each."""

import hashlib
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npu_assets.base import files, progress
from npu_assets.base.errors import BuildError
from npu_assets.base.versions import parse_release
from npu_assets.config.chips import Chip
from npu_assets.config.devices import HubDevice
from npu_assets.devices.cases import Tensors, read_recording
from npu_assets.devices.check_scripts import Run
from npu_assets.devices.job import Job
from npu_assets.devices.readiness import HOSTED, Facts
from npu_assets.devices.replay import replay_graphs
from npu_assets.devices.transport import Transport
from npu_assets.hub.client import Hub, temporary_files_in
from npu_assets.hub.journal import JOURNALS, Journal
from npu_assets.qnn.metadata import Graph, Tensor

_LONGEST_PAUSE_SECONDS = 15
_REFUSED_TYPES = ("uint32", "uint64")


def _quantize_like(tensor: Tensor, values: NDArray[Any]) -> NDArray[Any]:
    if tensor.scale and values.dtype.kind == "f":  # the service may dequantise
        limits = np.iinfo(tensor.dtype)
        steps = np.rint(np.nan_to_num(values) / tensor.scale) + tensor.zero_point
        values = np.clip(steps, limits.min, limits.max)
    return values.astype(tensor.dtype).reshape(tensor.shape)


def _match_outputs(graph: Graph, found: Tensors, name: str) -> Tensors:
    """AI Hub keeps the graph's names, or else numbers its outputs."""
    outputs = {}
    for number, tensor in enumerate(graph.outputs):
        values = found.get(tensor.name, found.get(f"output_{number}"))
        if values is None or values.size != np.prod(tensor.shape):
            raise BuildError(f"AI Hub's job for {name} gave no whole output {tensor.name}.")
        outputs[tensor.name] = _quantize_like(tensor, values)
    return outputs


class HubTransport(Transport):
    """This transport replays single graphs as inference jobs on a device of AI Hub's."""

    has_python = False

    def __init__(self, device: HubDevice, chip: Chip, scratch: Path) -> None:
        if not (name := device.device or chip.hub_device):
            raise BuildError(f"AI Hub hosts no {chip.name} device. Set the device's `device`.")
        self._device, self._name, self._scratch = device, name, scratch
        self.address = "hub"  # the journals are shared
        self._hub = Hub(patience=device.connect_timeout)
        self._offered: list[str] = []
        self._models: dict[str, Any] = {}
        self._speed: list[dict[str, Any]] = []

    def probe(self, packages: Sequence[str]) -> Facts:
        """Ask AI Hub for the device's chip, and for the newest QAIRT that it offers."""
        hub = self._hub
        self._target = hub.find_device(self._name)
        listed = hub.call("list its devices", partial(hub.client.get_devices, self._name))[0]
        chips = [a.removeprefix("chipset:") for a in listed.attributes if a.startswith("chipset:")]
        frameworks = hub.call("list its runtimes", hub.client.get_frameworks)
        versions = (found.api_version for found in frameworks if found.name == "QAIRT")
        self._offered = sorted(versions, key=parse_release)
        newest = {"qairt": self._offered[-1]} if self._offered else {}
        return Facts(platform=HOSTED, chip=[*chips, self._name], versions=newest)

    def _upload_model(self, job: Job, binary: str) -> Any:
        """Upload a binary. An upload of the same hash is used again while AI Hub has it."""
        hub, digest = self._hub, job.manifest.files[binary].sha256
        if digest not in self._models and (known := self._uploads.record.jobs.get(digest)):
            with suppress(BuildError):
                find = partial(hub.client.get_model, known)
                self._models[digest] = hub.call(f"find {binary}", find)
        if digest not in self._models:
            progress.say(f"  uploading {binary}")
            path, name = job.bundle / binary, f"{job.manifest.name} {binary}"
            upload = partial(hub.client.upload_model, str(path), name)
            self._models[digest] = hub.call(f"take {binary}", upload)
            self._uploads.note(digest, self._models[digest].model_id)
            self.sent_bytes += path.stat().st_size
        return self._models[digest]

    def _submit(self, job: Job, name: str, binary: str, graph: Graph, inputs: Tensors) -> Any:
        for tensor in graph.inputs:
            if tensor.dtype in _REFUSED_TYPES:
                raise BuildError(
                    f"AI Hub takes no {tensor.dtype} input, and {tensor.name} of {name} is one."
                    " Give the model an int32 input, or list another kind of device."
                )
        options = f"--qnn_options context_enable_graphs={graph.name}"
        needed = parse_release(job.manifest.runtime.get("qairt", "0"))[:2]
        if fit := [version for version in self._offered if parse_release(version)[:2] >= needed]:
            options += f" --qairt_version {fit[0]}"
        data = {tensor.name: [inputs[tensor.name]] for tensor in graph.inputs}
        content = [hashlib.sha256(values[0].tobytes()).hexdigest() for values in data.values()]
        label = files.digest([self._name, job.manifest.files[binary].sha256, options, content])
        model = self._upload_model(job, binary)
        send = partial(self._hub.client.submit_inference_job, model, self._target, data)
        title = f"{job.manifest.name} {name}"
        return self._hub.submit(self._jobs, label, title, lambda unique: send(unique, options))

    def _await(self, sent: Any) -> Any:
        deadline, pause = time.monotonic() + self._device.timeout, 0.2
        while not self._hub.call(f"report on {sent.job_id}", sent.get_status).finished:
            if time.monotonic() > deadline:
                raise BuildError(
                    f"The AI Hub job {sent.name} did not finish within {self._device.timeout:g} s."
                    f" Run again to go on waiting for it. See {sent.url}"
                )
            pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)
            time.sleep(pause)
        return self._hub.wait([sent], self._jobs)[0]

    def _run_graph(self, job: Job, name: str, binary: str, graph: Graph, given: Tensors) -> Tensors:
        done = self._await(self._submit(job, name, binary, graph, given))
        data = self._hub.call(f"send the outputs of {name}", done.download_output_data) or {}
        profile = self._hub.call(f"send the profile of {name}", done.download_profile)
        if microseconds := profile.get("execution_summary", {}).get("estimated_inference_time"):
            self._speed.append({"label": name, "latency_ms": microseconds / 1000})
        return _match_outputs(
            graph, {key: values[0] for key, values in data.items() if values}, name
        )

    def run(self, job: Job) -> Iterator[Run]:
        """Submit an inference job for each graph, resuming any that were interrupted."""
        self._uploads = Journal(JOURNALS / "devices" / "uploads.json")
        self._jobs = Journal(JOURNALS / "devices" / f"jobs-{job.manifest.name}.json")
        with temporary_files_in(self._scratch):
            # Recorded cases do not depend on each other, so they can all queue at once.
            for case in read_recording(job.replay) if job.replay else ():
                self._submit(job, case.name, case.binary, case.graph, case.inputs)
            run = replay_graphs(job, partial(self._run_graph, job), self._speed)
        self._jobs.clear()  # only an interrupted validation takes its jobs up again
        yield run
