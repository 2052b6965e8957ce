"""Folders that earlier releases built, opened by this one.

Each fixture holds a toy's checkpoint, bundle, twin, report and lock, and what a stand-in for AI Hub
gave for the entries `exported`, `adopted` and `net`, with their journals.
"""

import shutil
import tarfile
from pathlib import Path

import onnx
import pytest

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.migrations import find_earlier_compiles
from npu_assets.boards.onnx.hub_compile import compile_model
from npu_assets.bundle.manifest import read_manifest
from npu_assets.bundle.results import read_report, write_unbuilt
from npu_assets.config.chips import find_chip
from npu_assets.config.load import load_config
from npu_assets.devices import graph_chain
from npu_assets.flow.pins import Pinboard, read_lock
from npu_assets.flow.plans import make_plan
from npu_assets.hub.journal import JOURNALS, Journal
from npu_assets.validate.twin_recording import record
from support.projects import REPOSITORY

FIRST, SECOND = "59deb3b", "385d8cd"
each_release = pytest.mark.parametrize("release", [FIRST, SECOND])


@pytest.fixture
def stored(project, release, monkeypatch):
    with tarfile.open(REPOSITORY / f"tests/fixtures/{release}.tar.xz") as archive:
        archive.extractall(project.folder, filter="data")
    monkeypatch.chdir(project.folder)
    return project


def plan(name):
    config = load_config(overrides={"locked": True})
    return make_plan(config.variants[name], Pinboard(config, recording=False))


@each_release
def test_manifests_reports_locks_and_journals_open(stored, release):
    runtimes = read_manifest(Path("assets/toy")).runtimes
    assert runtimes == {FIRST: ["genai"], SECOND: ["genai", "genie"]}[release]
    path = Path("reports/toy/validation.json")
    written, report = files.read_json(path), read_report(path)
    assert (written["format_version"], report.format_version) == (1, 2)
    assert report.model_dump(mode="json")["checks"] == written["checks"]
    assert report.manifest_sha256 == files.sha256(Path("assets/toy/manifest.json"))
    assert set(read_lock().models) == {"toy", "exported", "adopted", "net"}
    for name in read_lock().models:
        plan(name).reconcile_lock()  # it refuses any difference
    assert len(Journal(plan("exported").request.journal).record.jobs) == 3


def test_a_new_report_has_the_newest_format(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_unbuilt(Path("validation.json"), "It failed.")
    assert files.read_json(Path("validation.json"))["format_version"] == 2


def list_first_layout(project):
    return {path.parent.name for path in project.folder.glob("build/*/" + "[0-9a-f]" * 16)}


@each_release
def test_exports_and_adopted_jobs_are_kept_and_reused(stored, release, service):
    if release == FIRST:
        (stored / "build/fetch/0123456789abcdef").mkdir(parents=True)
    stored.cli("prune", "--exports")
    kept = {"export", "adopt", "prepare_onnx", "compile_on_hub"}
    assert list_first_layout(stored) == (kept if release == FIRST else set())
    assert list(stored.folder.glob("build/compile_on_hub/*/model.bin"))
    stored.build("assets/exported", "assets/adopted", "--until", "export", "adopt")
    assert service.requests == [] and not list_first_layout(stored) & {"export", "adopt"}
    binaries = list(stored.folder.glob("build/*/*/kept/**/*.bin"))
    assert [path.read_bytes()[8:] for path in binaries] == [b"exported"] * 2


@each_release
def test_a_compile_on_ai_hub_is_reused_with_its_journal(stored, service):
    [prepared] = Path().glob("build/prepare_onnx/[!.]*")
    shutil.copytree(prepared, "again")
    chip, earlier = find_chip("rb3-gen2"), plan("net").earlier_compiles
    given = {"chip": chip, "options": "", "name": "net", "earlier": earlier}
    compile_model(prepared=Path("again"), output=Path("out"), **given)
    assert Path("out/model.bin").read_bytes() == b"linked" and service.requests == []
    assert len(Journal(JOURNALS / "compile-3bb8ebfa4be1e161.json").record.jobs) == 2
    for other, options in ((chip, "--other"), (find_chip("x-elite"), "")):
        assert not list(find_earlier_compiles(other.model_dump(mode="json"), options, JOURNALS))


@pytest.mark.parametrize("release", [SECOND])
def test_an_unfinished_compile_keeps_its_jobs_though_the_model_is_serialised_anew(stored, service):
    shutil.rmtree("build/compile_on_hub")
    [prepared] = Path().glob("build/prepare_onnx/[!.]*")
    model = onnx.load(shutil.copytree(prepared, Path("again")) / "model.qdq.onnx")
    model.graph.node[0].doc_string = ""
    onnx.save(model, "again/model.qdq.onnx")
    assert files.sha256(Path("again/model.qdq.onnx")) != files.sha256(prepared / "model.qdq.onnx")
    jobs = Journal(JOURNALS / "compile-3bb8ebfa4be1e161.json").record.jobs
    given = {"chip": find_chip("rb3-gen2"), "earlier": plan("net").earlier_compiles}
    with pytest.raises(BuildError):  # this stand-in has never heard of the jobs
        compile_model(prepared=Path("again"), options="", name="net", output=Path("out"), **given)
    assert any(jobs["compile"] in request.path for request in service.requests)
    assert not service.jobs_of("compile")


@pytest.mark.parametrize("release", [SECOND])
def test_a_bundle_for_both_runtimes_verifies_and_its_twin_talks(stored):
    stored.cli("verify", "assets/toy")
    assert stored.cli("chat", "twins/toy", "--prompt", "a", "--max-tokens", 2)


@pytest.mark.parametrize("release", [FIRST])
def test_the_first_bundles_and_twins_still_talk_and_pass(stored, validate):
    assert "warning template_rendering" in stored.cli("verify", "assets/toy")
    for folder in ("twins/toy", "assets/toy"):
        said = stored.cli("chat", folder, "--prompt", "a", "--prompt", "b", "--max-tokens", 2)
        assert len([line for line in said.splitlines() if "LIBNATIVE" not in line]) >= 2
    bundle, replay = stored / "assets/toy", stored / "replay"
    graph_chain.record(bundle=bundle, twin=stored / "twins/toy", min_sqnr_db=20, output=replay)
    record(twin=stored / "twins/toy", checkpoint=stored / "toy", output=stored / "recorded")
    given = {"bundle": bundle, "replay": replay, "recorded": stored / "recorded"}
    result = validate({"transport": "local", "emulator": True}, **given)
    assert result["verdict"] == "emulated", result


def test_the_keys_of_costly_results_never_change(project):
    plan = project.plan("assets/llama32_3b", "assets/qwen3_4b")
    keys = [Path(plan[rule][0]).parent.name[-10:] for rule in ("export", "download")]
    assert keys == ["6cbd5e883a", "58afde345b"]
