import json
import threading

import numpy as np
import pytest

from npu_assets.base.errors import BuildError
from npu_assets.base.onnx_graph import Builder
from npu_assets.hub.client import Hub
from npu_assets.hub.journal import Journal
from support.hub_service import TOKEN, Fault, id_of, pb

DEVICE = "Snapdragon X Elite CRD"
RESULT = bytes(range(256)) * 400


@pytest.fixture
def compile_once(service, tmp_path):
    """Compile a model through a new client and journal object, as a new run would."""
    service.runners["compile"] = lambda job: service.finish(job, RESULT, "QNN_CONTEXT_BINARY")
    builder = Builder("net")
    builder.op("Relu", builder.input("x", "float32", [1]), out=builder.output("y", "float32", [1]))
    builder.save(tmp_path / "net.onnx")

    def run(patience=5):
        hub, journal = Hub(patience), Journal(tmp_path / "journals/net.json")

        def send(name):
            return hub.client.submit_compile_job(
                tmp_path / "net.onnx", hub.find_device(DEVICE), name
            )

        (job,) = hub.wait([hub.submit(journal, "compile", "net", send)], journal)
        hub.download(job, tmp_path / "out/net.bin")
        assert [path.name for path in (tmp_path / "out").iterdir()] == ["net.bin"]
        return (tmp_path / "out/net.bin").read_bytes()

    return run


def test_a_second_run_submits_nothing(service, compile_once):
    service.held.add("compile")
    threading.Timer(0.3, service.held.clear).start()
    assert compile_once() == compile_once() == RESULT
    assert len(service.jobs) == 1


@pytest.mark.parametrize(
    "fault",
    [
        Fault("GET .*/jobs/j", 503, times=9),
        Fault("POST .*/jobs/", 429, times=9),
        Fault("GET /files/", "cut", times=9),
        Fault("GET /files/", 503, times=9),
    ],
    ids=str,
)
def test_faults_that_outlast_the_clients_own_retries_are_survived(service, compile_once, fault):
    service.faults.append(fault)
    assert compile_once(patience=60) == RESULT
    assert (fault.times, len(service.jobs)) == (0, 1)


def test_a_job_whose_id_never_arrived_is_found_by_name(service, compile_once):
    service.faults.append(Fault("POST .*/jobs/", 400, after_handling=True))
    with pytest.raises(BuildError, match="could not take the job net"):
        compile_once()
    assert compile_once() == RESULT
    assert len(service.jobs) == 1


def test_a_lasting_outage_is_explained(service, compile_once):
    service.faults.append(Fault("GET .*/jobs/j", 503, times=1000))
    with pytest.raises(BuildError, match=r"AI Hub is unavailable.*Run again later"):
        compile_once(patience=0)
    service.faults.clear()
    assert compile_once() == RESULT
    assert len(service.jobs) == 1


def test_a_failed_job_gives_its_reason_and_is_replaced_next_time(service, compile_once):
    working = service.runners["compile"]
    service.runners["compile"] = lambda job: int("Graph too large")
    with pytest.raises(BuildError, match="Graph too large") as error:
        compile_once()
    assert f"{service.url}/jobs/{id_of(service.jobs_of('compile')[0])}" in str(error.value)
    service.runners["compile"] = working
    assert compile_once() == RESULT


def test_inference_jobs_carry_their_data(service, compile_once):
    def echo(job):
        outputs = service.add_dataset(service.files[job.dataset.dataset_id])
        result = pb.JobResult(inference_job_result={"output_dataset_id": outputs})
        service.results[id_of(job)] = result

    compile_once()
    service.runners["inference"] = echo
    hub = Hub()
    model = hub.find_target_model(hub.find_job(id_of(service.jobs_of("compile")[0])))
    inputs = {"x": [np.float32([3])]}
    (job,) = hub.wait([hub.client.submit_inference_job(model, hub.find_device(DEVICE), inputs)])
    assert job.download_output_data() == inputs


@pytest.mark.parametrize(
    ("ini", "words"),
    [
        (None, "There is no AI Hub token"),
        (f"api_token = {TOKEN}", "incomplete or damaged"),
        (f"[api]\napi_token = {TOKEN}", "incomplete or damaged"),
        ("[api]\napi_token =\napi_url = {url}\nweb_url = {url}", "no valid AI Hub token"),
        ("[api]\napi_token = expired\napi_url = {url}\nweb_url = {url}", "refuses the token"),
    ],
)
def test_a_bad_token_says_how_to_get_one(service, tmp_path, ini, words):
    (tmp_path / "client.ini").unlink()
    if ini:
        (tmp_path / "client.ini").write_text(ini.format(url=service.url))
    with pytest.raises(BuildError, match=f"{words}.*qai-hub configure") as error:
        Hub().find_device(DEVICE)
    assert TOKEN not in str(error.value)


def test_a_newer_journal_is_refused(tmp_path):
    (tmp_path / "journal.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(BuildError, match="Upgrade npu-assets"):
        Journal(tmp_path / "journal.json")
