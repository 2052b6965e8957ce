"""`source: hub_export` and `source: binaries` through Snakemake, on really compiled binaries."""

import os
import platform
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from npu_assets.base import files
from npu_assets.commands.doctor import _check_entries
from npu_assets.hub.journal import Journal
from npu_assets.llm.divergence import kl_divergence
from support.hub_service import TOKEN, Fault, id_of
from support.projects import Project, rules_in

emulated = pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulator needs x86-64")
SCORE = """
import sys, pathlib, numpy
from npu_assets.runtimes.genai.loading import load_model
from npu_assets.text.tokenizer import Tokenizer
folder = pathlib.Path(sys.argv[1])
session = load_model(folder).start()
rows = list(session.score(Tokenizer(folder).encode("The capital of France is the city of")))
for token in (40, 41):
    session.force(token)
    rows.append(session.logits())
numpy.save("logits.npy", rows)
"""


def logits(project, folder):
    result = project.run([sys.executable, "-c", SCORE, folder])
    assert result.returncode == 0, result.stdout
    return np.load(project / "logits.npy")


def test_with_no_token_nothing_is_installed_or_downloaded(hugging_face, here, monkeypatch):
    monkeypatch.setenv("QAIHUB_CLIENT_INI", str(here / "absent.ini"))
    project = Project(here)
    output = project.fail("assets/llama32_3b")
    assert not rules_in(output)
    for fix in ("qai-hub configure", "hf auth login", "assets/llama32_3b_local"):
        assert fix in output
    findings = list(_check_entries(["llama32_3b"], []))[1:]
    assert len(findings) >= 3
    assert all(finding.detail[:60] in output for finding in findings)
    unasked = [found for found in _check_entries([], []) if found.topic == "only for llama32_3b"]
    assert {finding.status for finding in unasked} == {"warning"}
    assert [finding.detail for finding in unasked[:2]] == [f.detail for f in findings[:2]]


def test_a_dry_run_of_the_shipped_entries_asks_nobody(service, hugging_face, project):
    names = ("llama32_3b", "llama32_1b", "phi35_mini", "qwen3_4b")
    output = project.build("-n", *(f"assets/{name}" for name in names))
    assert {"environment", "export", "download", "collect", "assemble"} <= rules_in(output)
    assert service.requests == hugging_face.requests == []


def test_only_what_decides_an_export_is_in_its_key(project):
    def key(**settings):
        project.configure({"llama32_3b": settings})
        return project.plan("assets/llama32_3b")["export"][0]

    idle = [
        {"runtime": {"htp_performance_mode": "balanced"}},
        {"validation": {"emulator": False}},
        {"waive": "disk"},
        {"checkpoint": "owner/mirror"},
    ]
    assert {key(**settings) for settings in idle} == {key()}
    deciding = [{}, {"chip": "x2-elite"}, {"context_length": 2048}, {"qairt_version": "2.51"}]
    assert len({key(**settings) for settings in deciding}) == 4


def kill_once_journalled(project, target, jobs):
    process = subprocess.Popen(project.command(target), cwd=project.folder, start_new_session=True)
    try:
        while not any(
            len(Journal(p).record.jobs) == jobs for p in project.folder.glob("jou*/*.json")
        ):
            assert process.poll() is None
            time.sleep(0.2)
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@emulated
def test_a_killed_export_is_resumed_and_generates(service, built, project):
    # The emulator cannot load a linked binary, so each link job answers with one unshared graph.
    service.binaries = [path.read_bytes() for path in (built / "assets/plain").glob("*.bin")]
    parts = len(service.binaries)
    entry = {
        "source": "hub_export",
        "hub_model": "toy",
        "checkpoint": str(built / "toy"),
        "chip": "x-elite",
        "context_length": 64,
        "prompt_window": 8,
        "export_command": service.exporter,
    }
    project.configure({"m": entry})
    service.held.add("compile")
    kill_once_journalled(project, "assets/m", 2 * parts)
    assert service.counts == (2 * parts, 0)

    service.held.clear()
    service.faults += [Fault("GET .*/jobs/", 503), Fault("POST", 429), Fault("GET /files/", "cut")]
    output = project.build("assets/m")
    assert service.counts == (2 * parts, parts)
    assert not any(fault.times for fault in service.faults)
    assert "m: verdict emulated." in output
    twin, got = logits(project, built / "twins/toy"), logits(project, "assets/m")
    assert kl_divergence(twin, got).mean() < 0.02
    kept = files.members(project.folder)
    assert TOKEN not in output
    assert not [path for path in kept if TOKEN.encode() in path.read_bytes()]

    project.configure({"m": {**entry, "runtime": {"htp_performance_mode": "balanced"}}})
    due = rules_in(project.build("-n", "assets/m"))
    assert "genai_config" in due
    assert not due & {"export", "collect", "inspect"}

    asked = len(service.requests)
    assert "export" in rules_in(
        project.build("assets/m", "--forcerun", "export", "--until", "export")
    )
    assert len(service.requests) == asked and len(
        list(project.folder.glob("build/export/*/kept/*.bin"))
    )

    files.remove(project / "build/export")
    assert {"export", "collect", "assemble"} <= rules_in(project.build("-n", "assets/m"))

    project.configure({"m": {**entry, "hub_jobs": list(map(id_of, service.jobs_of("link")))}})
    assert rules_in(project.build("assets/m", "--until", "adopt")) == {"adopt"}
    adopted = project.folder.glob("build/adopt/*/kept/*.bin")
    assert sorted(path.read_bytes() for path in adopted) == sorted(service.binaries)
    assert service.counts == (2 * parts, parts)


def test_a_new_environment_does_not_repeat_a_finished_export(project):
    receipt = project / project.plan("assets/llama32_3b")["export"][0]
    receipt.with_name("kept").mkdir(parents=True)
    receipt.touch()
    plan = project.plan("assets/llama32_3b", "assets/llama32_1b")
    assert "environment" in plan
    assert [path.split("/")[2].partition("-")[0] for path in plan["export"]] == [
        "llama_v3_2_1b_instruct"
    ]


def hand_back(project, bundle, checkpoint, **settings):
    """Build `assets/back` from a zip of a bundle's binaries, under names in the wrong order."""
    (folder := project / "my export/inner").mkdir(parents=True)
    for number, path in enumerate(sorted(bundle.glob("*.bin"), reverse=True)):
        shutil.copy(path, folder / f"blob {number}.serialized.bin")
    for path in checkpoint.glob("*.json"):
        shutil.copy(path, folder)
    (folder / "training_args.bin").write_bytes(b"clutter")
    shutil.make_archive(project / "my export", "zip", folder.parent)
    entry = {"source": "binaries", "path": "my export.zip", "chip": "x-elite", **settings}
    project.configure({"back": entry})
    return project.build("assets/back", timeout=3600)


@emulated
def test_renamed_binaries_give_the_same_logits(built, project):
    hand_back(project, built / "assets/plain", built / "toy", validation={"emulator": False})
    assert np.array_equal(logits(project, "assets/back"), logits(project, built / "assets/plain"))


@emulated
@pytest.mark.opt_in("smollm2")
def test_smollm2s_renamed_binaries_give_the_same_logits(unshared_smollm2, project):
    (checkpoint,) = (unshared_smollm2 / "build/fetch").glob("[!.]*")
    answer = {"prompt": "What is the capital of France?", "contains": "Paris", "max_tokens": 8}
    original = unshared_smollm2 / "assets/smollm2_135m"
    output = hand_back(project, original, checkpoint, validation={"answers": [answer]})
    assert "back: verdict emulated." in output
    assert np.array_equal(logits(project, "assets/back"), logits(project, original))


def test_a_truncated_binary_stops_the_build_with_its_name(built, project):
    shutil.copytree(built / "assets/toy", project / "export")
    os.truncate(project / "export/part2_of_3.bin", 20_000)
    entry = {"source": "binaries", "path": "export", "checkpoint": str(built / "toy")}
    project.configure({"m": {**entry, "chip": "x-elite"}})
    assert "error: part2_of_3.bin is not a whole QNN context binary" in project.fail("assets/m")
    assert project.report("m")["verdict"] == "failed"
    assert not (project / "assets/m").exists()
