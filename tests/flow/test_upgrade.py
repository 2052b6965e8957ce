"""A folder that the first release built, taken over by this one."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from npu_assets.boards.onnx.hub_compile import compile_model
from npu_assets.config.chips import find_chip
from npu_assets.devices import graph_chain
from npu_assets.flow.upgrade import earlier_compiles
from npu_assets.validate.twin_recording import record
from support.board_rig import CNN, IMAGE, normal, write_cnn
from support.hub_service import id_of
from support.projects import REPOSITORY, TOY, rules_in
from support.toys import CHAT_TEMPLATE, write_toy

FIRST = "59deb3b"


@pytest.fixture(scope="session")
def first_release(once):
    """Runs `project.command(...)` with that commit's workflow."""
    archive = subprocess.run(["git", "-C", REPOSITORY, "archive", FIRST], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this clone has no commit {FIRST}")
    old = once("first", lambda to: subprocess.run(["tar", "x", "-C", to], input=archive.stdout))

    def build(project, *arguments):
        command = project.command(*arguments, repository=old)
        result = project.run(command, {"PYTHONPATH": str(old / "workflow")})
        assert result.returncode == 0, result.stdout

    return build


def old_results(project):
    found = (path for top in ("build", "logs") for path in (project / top).glob("*/*"))
    return {path.parent.name for path in found if re.match(r"\.?[0-9a-f]{16}", path.name)}


def test_exports_and_adopted_jobs_are_taken_up(first_release, service, built, project):
    service.binaries = [path.read_bytes() for path in (built / "assets/toy").glob("*.bin")]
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
    first_release(project, "assets/m", "--until", "collect")
    adopted = {**entry, "hub_jobs": list(map(id_of, service.jobs_of("link")))}
    project.configure({"m": entry, "adopted": adopted})
    first_release(project, "assets/adopted", "--until", "adopt")

    project.cli("prune", "--exports")
    assert old_results(project) == {"export", "adopt"}
    service.requests.clear()
    assert "m: verdict structure-only" in project.build("assets/m", "assets/adopted")
    assert service.requests == []
    project.cli("prune")
    assert not rules_in(project.build("assets/m", "assets/adopted"))
    assert not [
        path for path in project.folder.glob("build/[!.]*/[0-9a-f]*") if "-" not in path.name
    ]


def test_a_compile_on_ai_hub_is_taken_up(first_release, service, project):
    write_cnn(project / "net.onnx")
    np.savez(project / "samples.npz", image=normal(32, *IMAGE))
    service.runners["link"] = lambda job: service.finish(job, b"linked", "QNN_CONTEXT_BINARY")
    project.configure({"net": {**CNN, "compiler": "hub"}})
    first_release(project, "assets/net", "--until", "compile_on_hub")
    project.cli("prune")
    for is_journal_alone in (False, True):
        if is_journal_alone:
            shutil.rmtree(project / "build")
        service.requests.clear()
        project.build("assets/net", "--until", "compile_on_hub")
        assert service.counts == (1, 1) and bool(service.requests) == is_journal_alone
        (binary,) = project.folder.glob("build/compile_on_hub/net-*/model.bin")
        assert binary.read_bytes() == b"linked"


def test_a_compile_from_before_the_chip_had_a_vtcm_size_is_taken_up(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = Path("build/prepare_onnx/net-w8a8-0123456789")
    result = Path("build/compile_on_hub/net-w8a8-rb3-gen2-3235830912")  # as 385d8cd named it
    for path in (model / "model.onnx", result / "model.bin"):
        path.parent.mkdir(parents=True)
        path.write_bytes(b"kept")
    assert not earlier_compiles("rb3-gen2", "--other") + earlier_compiles("x-elite", "")
    given = {"chip": find_chip("rb3-gen2"), "options": "", "name": "net"}
    earlier = earlier_compiles("rb3-gen2", "")
    compile_model(prepared=model, earlier=earlier, output=Path("out"), **given)
    assert Path("out/model.bin").read_bytes() == b"kept"


def test_its_bundles_and_twins_still_talk_and_pass(first_release, project, validate):
    toy = write_toy(project / "toy")
    thinking = "{% if 'east' in messages[1:] | join %}!{% endif %}"  # GenAI reads it wrongly
    (toy / "chat_template.jinja").write_text(thinking + CHAT_TEMPLATE)
    unchecked = {"weight_sharing": False, "validation": {"twin": False, "emulator": False}}
    project.configure({"toy": TOY | unchecked})
    first_release(project, "assets/toy", "twins/toy")
    assert "warning template_rendering" in project.cli("verify", "assets/toy")
    for folder in ("twins/toy", "assets/toy"):
        said = project.cli("chat", folder, "--prompt", "a", "--prompt", "b", "--max-tokens", 2)
        assert len([line for line in said.splitlines() if "LIBNATIVE" not in line]) >= 2
    bundle, replay = project / "assets/toy", project / "replay"
    graph_chain.record(bundle=bundle, twin=project / "twins/toy", min_sqnr_db=20, output=replay)
    record(twin=project / "twins/toy", checkpoint=project / "toy", output=project / "recorded")
    given = {"bundle": bundle, "replay": replay, "recorded": project / "recorded"}
    result = validate({"transport": "local", "emulator": True}, **given)
    assert result["verdict"] == "emulated", result


def test_a_download_is_taken_up_with_no_network(project, built):
    place = project / "build/download/aef0b6b6bd804716"
    shutil.make_archive(place / "binaries", "zip", built / "assets/toy")
    (place / "receipt.json").write_text(f'{{"sha256": "{"a" * 64}"}}')
    assert rules_in(project.build("assets/qwen3_4b", "--until", "collect")) == {
        "download",
        "collect",
    }
    assert len(list(project.folder.glob("build/collect/*/*.bin"))) == 3
    assert "a" * 64 in (project / "npu-assets.downloads.json").read_text()


def test_the_keys_of_costly_results_never_change(project):
    plan = project.plan("assets/llama32_3b", "assets/qwen3_4b")
    keys = [Path(plan[rule][0]).parent.name[-10:] for rule in ("export", "download")]
    assert keys == ["6cbd5e883a", "58afde345b"]
