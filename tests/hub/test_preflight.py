"""What is checked before an export, and what the config refuses outright."""

import shutil
import threading

import pytest

from npu_assets.base.errors import BuildError
from npu_assets.base.resources import ROOT
from npu_assets.config.hub_models import hub_models
from npu_assets.config.load import load_config
from npu_assets.hub import preflight
from support.hub_service import Fault

pytestmark = pytest.mark.usefixtures("here")
LLAMA = {"source": "hub_export", "hub_model": "llama_v3_2_3b_instruct", "chip": "x-elite"}


def variant(**settings):
    return load_config(overrides={"models": {"m": {**LLAMA, **settings}}}).variants["m"]


@pytest.fixture
def host(monkeypatch):
    """Sets the host's memory and free disk, in GB."""

    def set_to(memory, disk):
        usage = shutil.disk_usage(".")._replace(free=disk * 1e9)
        monkeypatch.setattr(preflight, "measure_memory_gb", lambda: memory)
        monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)

    set_to(200, 500)
    return set_to


@pytest.fixture
def problems(service, hugging_face, host):
    """For an entry with a command of its own, so that Meta's weights are not asked for."""
    usual = {"checkpoint": "owner/open", "export_command": "true"}
    return lambda **settings: preflight.find_problems(variant(**usual | settings))


def test_a_ready_host_has_no_problem(problems):
    assert problems(qairt_version="2.50") == problems(qairt_version="latest") == []


def test_a_release_that_the_runtime_could_not_load_is_refused(problems, service, project, tmp_path):
    service.qairt_versions = ["2.53", "2.100"]
    for asked, found in (("default", "2.53"), ("latest", "2.100")):
        assert f"{asked}. QAIRT {found}" in problems(qairt_version=asked)[0]
    project.configure({"llama32_3b": {"qairt_version": "2.53"}})
    assert 'Set qairt_version to "2.51"' in project.fail("-n", "assets/llama32_3b")
    (tmp_path / "sdk.yaml").write_text("version: 2.53.0")
    assert not preflight.explain_too_new("2.53", tmp_path) and preflight.explain_too_new(
        "2.54", tmp_path
    )


def test_the_services_can_be_left_unasked(problems, service, hugging_face):
    assert problems(waive="service") == problems(waive="service", hub_jobs="jabc") == []
    assert service.requests == hugging_face.requests == []
    assert "as a number" in problems(waive="service", qairt_version="latest")[0]


def test_everything_missing_is_listed_at_once(problems, host, tmp_path):
    (tmp_path / "client.ini").unlink()
    host(16, 5)
    found = "\n".join(problems(checkpoint="owner/gated", export_command="no-such-exporter"))
    for fix in ("qai-hub configure", "hf auth login", "waive: [memory]", "waive: [disk]"):
        assert fix in found
    assert "no program no-such-exporter" in found


def test_memory_and_disk_can_each_be_waived(problems, host):
    host(16, 5)
    assert all("disk" in problem for problem in problems(waive="Memory") or [""])
    assert ["80 GB of RAM" in problem for problem in problems(waive="disk")] == [True]
    assert problems(waive=["memory", "disk"]) == []


def test_adopting_or_resuming_needs_no_large_host(problems, host):
    host(4, 5)
    assert problems(hub_jobs="https://example.com/jobs/jabc123/") == []
    assert preflight.find_problems(variant(checkpoint="owner/open"), resuming=True) == []


def test_the_weights_are_checked_though_the_tokenizer_is_elsewhere(problems):
    (found,) = problems(export_command=None)
    assert "meta-llama/Llama-3.2-3B-Instruct" in found


def test_what_the_service_no_longer_offers_is_named(problems, service):
    assert 'one of "2.50", "2.51"' in problems(qairt_version="2.5")[0]
    service.qairt_versions = ["2.53"]
    assert "does not offer QAIRT 2.50" in problems(export_command=None)[0]
    service.devices.clear()
    assert "no device 'Snapdragon X Elite CRD'" in problems()[0]


def test_a_refused_token_and_an_outage_are_told_apart(problems, service, tmp_path):
    service.environment(tmp_path, token="stale")
    assert "refuses the token" in problems()[0]
    service.faults.append(Fault("GET", 503, 1000))
    assert "AI Hub is unavailable" in problems()[0]


def test_a_silent_service_is_not_waited_for(problems, service, monkeypatch):
    monkeypatch.setattr(preflight, "_DEADLINE_SECONDS", 0.3)
    before = set(threading.enumerate())
    with service.lock:
        assert problems()[0].startswith("AI Hub gave no answer")
    for thread in set(threading.enumerate()) - before:
        thread.join(10)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"hub_model": "llama_v3_2_3b_chat_quantized"}, "Did you mean 'llama_v3_2_3b_instruct'"),
        ({"hub_model": "phi_3_5_mini_instruct"}, "source: hub_prebuilt"),
        ({"hub_model": "--help"}, "not an AI Hub model id"),
        ({"source": "hub_prebuilt"}, "publishes no binaries"),
        ({"precision": "w4"}, "not one of 'w4a16'"),
        ({"chip": "rb3-gen2"}, "lacks: weight sharing"),
        ({"context_length": 200}, "twice prompt_window"),
        ({"qairt_version": 2.5}, "Put it in quotes"),
        ({"hub_jobs": ["m123"]}, "not an AI Hub job id"),
        ({"hub_jobs": ["j1"], "chip": ["x-elite", "8-gen-3"]}, "for one chip"),
        ({"export_command": "run 'it"}, "No closing quotation"),
    ],
)
def test_an_impossible_entry_is_refused(settings, words):
    with pytest.raises(BuildError, match=words):
        variant(**settings)


def test_every_exportable_model_has_its_lock():
    locks = {model.environment for model in hub_models().values()} - {None}
    assert locks
    assert all("qai-hub-models==" in (ROOT / f"envs/{lock}.txt").read_text() for lock in locks)
