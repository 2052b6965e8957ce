"""The `hub` transport: the real qai-hub client, against the loopback service."""

import io
import re
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pytest
from qai_hub import public_api_pb2 as pb
from qai_hub.util import session
from qai_hub.util.dataset_entries_converters import dataset_entries_to_h5, h5_to_dataset_entries

from npu_assets.base.errors import BuildError
from npu_assets.base.isolation import isolated
from npu_assets.config.chips import find_chip
from npu_assets.config.devices import HubDevice
from npu_assets.devices.cases import read_recording
from npu_assets.devices.hosted import HubTransport
from support import device_rig
from support.device_rig import AWKWARD, altered, android, by_name, failures
from support.hub_service import TOKEN, Fault, HubService, id_of
from support.projects import TOY

HUB = {"transport": "hub"}


@pytest.fixture
def service(tmp_path, monkeypatch, job):
    """Its device is `service.npu(binary, graph, inputs)`; by default that gives the recording."""
    monkeypatch.setattr(session, "BACKOFF_FACTOR", 0.001)
    monkeypatch.setattr("backoff._sync._next_wait", lambda *arguments: 0.001)
    cases = {case.graph.name: case for case in read_recording(job["replay"])}

    def infer(sent):
        case = cases[re.search(r"context_enable_graphs=(\S+)", sent.options)[1]]
        binary = tmp_path / "uploaded.bin"
        binary.write_bytes(hub.files[sent.model.model_id])
        with h5py.File(io.BytesIO(hub.files[sent.dataset.dataset_id])) as file:
            inputs = {name: values[0] for name, values in h5_to_dataset_entries(file).items()}
        assert list(inputs) == [tensor.name for tensor in case.graph.inputs]
        outputs = hub.npu(binary, case.graph, inputs)
        with h5py.File(content := io.BytesIO(), "w") as file:
            file.require_group("data")
            dataset_entries_to_h5({name: [values] for name, values in outputs.items()}, file)
        result = {
            "output_dataset_id": hub.add_dataset(content.getvalue()),
            "detail": {"execution_time": 2500},
        }
        hub.results[id_of(sent)] = pb.JobResult(inference_job_result=result)

    with HubService() as hub:
        hub.runners["inference"] = infer
        hub.npu = lambda binary, graph, inputs: cases[graph.name].outputs
        hub.graphs = len(cases)
        for name, value in hub.environment(tmp_path).items():
            monkeypatch.setenv(name, value)
        yield hub


def test_the_uploaded_bytes_run_part_after_part_without_a_twin(validate, service, job, tmp_path):
    tests = {"PYTHONPATH": str(Path(device_rig.__file__).parents[1])}
    service.npu = lambda *given: isolated(partial(device_rig.emulate, *given), "It", env=tests)
    with altered(job["bundle"], tmp_path / AWKWARD) as bundle:
        pass
    result = validate(HUB | {"emulator": True}, bundle=bundle, replay=None)
    assert result["verdict"] == "emulated", failures(result)
    checks = by_name(result["checks"])
    assert checks["replay"]["metrics"]["kl"] < 0.01
    assert checks["speed"]["status"] == "not_run"
    assert not list(tmp_path.rglob("PWNED"))


def test_a_second_validation_runs_again_but_uploads_nothing(validate, service, job):
    first, second = validate(HUB), validate(HUB)
    assert first["verdict"] == second["verdict"] == "device"
    assert first["sent_bytes"] == sum(path.stat().st_size for path in job["bundle"].glob("*.bin"))
    assert (second["sent_bytes"], len(service.models)) == (0, service.graphs)
    jobs = service.jobs_of("inference")
    assert len(jobs) == 2 * service.graphs
    assert all("--qairt_version 2.51" in sent.options for sent in jobs)
    rows = by_name(second["checks"])["speed"]["metrics"]["speed"]
    assert [row["latency_ms"] for row in rows] == [2.5] * service.graphs
    service.models.popitem()
    assert 0 < validate(HUB)["sent_bytes"] < first["sent_bytes"]


def test_jobs_that_hang_fail_and_are_taken_up_again(validate, service):
    service.held.add("inference")
    assert "did not finish within 0.1 s" in failures(validate(HUB | {"timeout": 0.1}))["run"]
    service.held.clear()
    assert validate(HUB)["verdict"] == "device"
    assert len(service.jobs_of("inference")) == service.graphs


def test_numbered_and_dequantised_outputs_are_understood(validate, service):
    stored = service.npu

    def dequantised(binary, graph, inputs):
        outputs = stored(binary, graph, inputs)
        return {
            f"output_{n}": (outputs[t.name].astype(np.float32) - t.zero_point) * t.scale
            for n, t in enumerate(graph.outputs)
        }

    service.npu = dequantised
    assert min(by_name(validate(HUB)["checks"])["replay"]["metrics"]["sqnr_db"].values()) > 100


def zeros(binary, graph, inputs):
    return {tensor.name: np.zeros(tensor.shape, tensor.dtype) for tensor in graph.outputs}


def refusal(*given):
    raise RuntimeError("Failed to load the context. Error code: 30010")


@pytest.mark.parametrize(
    ("npu", "words"),
    [(zeros, "is wrong"), (lambda *given: {}, "no whole output"), (refusal, "QNN error 30010: ")],
)
def test_wrong_empty_and_failed_jobs(validate, service, npu, words):
    service.npu = npu
    result = validate(HUB)
    (said,) = failures(result).values()
    assert words in said
    assert not any("speed" in check["metrics"] for check in result["checks"])


def test_an_unfit_device_gets_no_upload(validate, service):
    other = next(device.name for device in service.devices if "soc-model:57" in device.attributes)
    assert "chip is 8-gen-3" in failures(validate(HUB | {"device": other}))["chip"]
    assert "has no device" in failures(validate(HUB | {"device": AWKWARD}))["reach"]
    service.qairt_versions = ["2.9", "2.45"]
    assert "qairt 2.45, older than" in failures(validate(HUB))["runtime"]
    assert not service.models


@pytest.mark.parametrize("spoilt", ["GET .*/devices/", "PUT /files/"])
def test_an_outage_ends_and_shows_no_token(validate, service, spoilt):
    service.faults.append(Fault(spoilt, 503, times=10_000))
    result = validate(HUB | {"connect_timeout": 1})
    (said,) = failures(result).values()
    assert "AI Hub" in said
    assert TOKEN not in str(result)


def test_hub_and_adb_devices_gate_a_build(service, rebuilt, tmp_path):
    phone, sdk = android(tmp_path / "phone", net_run="echo 'Error code: 5005'; exit 1")
    entry = TOY | {"weight_sharing": False, "devices": ["hosted", "phone"]}
    devices = {"hosted": HUB, "phone": phone}
    rebuilt.configure({"plain": entry}, devices=devices, qnn_sdk_root=str(sdk))
    before = (rebuilt / "assets/plain/manifest.json").stat().st_ino
    output = rebuilt.fail("assets/plain")
    checks = {check["name"]: check for check in rebuilt.report("plain")["checks"]}
    assert checks["hosted/replay"]["status"] == "passed"
    assert "QNN error 5005: " in checks["phone/run"]["detail"]
    assert (rebuilt / "assets/plain/manifest.json").stat().st_ino == before
    assert "Speed on hosted" in (rebuilt / "reports/plain/report.html").read_text()
    written = [p for p in rebuilt.folder.rglob("*") if p.suffix in (".log", ".json", ".html")]
    assert not any(TOKEN in text for text in (output, *(p.read_text() for p in written)))


def test_an_input_that_the_client_refuses_is_named_before_any_upload(service, job, tmp_path):
    case = next(iter(read_recording(job["replay"])))
    unsigned = case.graph.inputs[0].model_copy(update={"dtype": "uint32"})
    graph = case.graph.model_copy(update={"inputs": (unsigned,)})
    transport = HubTransport(HubDevice(**HUB), find_chip("x-elite"), tmp_path)
    with pytest.raises(BuildError, match=f"no uint32 input, and {unsigned.name} of"):
        transport._submit(None, case.name, case.binary, graph, case.inputs)
    assert not service.models
