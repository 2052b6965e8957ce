"""Releases: the same bytes from any folder, and from any way of installing."""

import json
import os
import shutil
import subprocess
import sys
import tarfile

import pytest
import yaml

from npu_assets.base.files import sha256
from support.projects import (
    REPOSITORY,
    TOY,
    UV,
    Project,
    copy_of_the_workflow,
    hashes,
    install,
    rules_in,
)
from support.toys import CHAT_TEMPLATE, write_toy

ENTRY = {**TOY, "validation": {"twin": False, "emulator": False}}


def write_dated_toy(folder):
    write_toy(folder / "toy")
    template = 'Today is {{ strftime_now("%A %d %B %Y") }}. ' + CHAT_TEMPLATE
    (folder / "toy/chat_template.jinja").write_text(template)


@pytest.fixture(scope="module")
def released(once):
    """A release of two chips from the checkout, with four cores, far east of Greenwich."""

    def make(folder):
        project = Project(folder)
        write_dated_toy(folder)
        project.configure({"toy": {**ENTRY, "chip": ["x-elite", "rb3-gen2"]}}, release=["toy"])
        output = project.build("release", cores=4, env={"TZ": "EAST-14"}, umask=0o022)
        (folder / "output.txt").write_text(output)

    return Project(once("released", make))


def test_a_release_has_an_archive_for_each_chip_and_their_checksums(released):
    check = subprocess.run(["sha256sum", "-c", "SHA256SUMS"], cwd=released / "dist", stdout=-1)
    assert check.stdout.decode().split() == ["toy-rb3-gen2.tar:", "OK", "toy-x-elite.tar:", "OK"]
    assert (released / "output.txt").read_text().count("rule quantize:") == 1
    for name, soc_model in (("toy-x-elite", 60), ("toy-rb3-gen2", 93)):
        with tarfile.open(released / f"dist/{name}.tar") as archive:
            manifest = json.load(archive.extractfile(f"{name}/manifest.json"))
        assert manifest["chip"]["soc_model"] == soc_model
        assert manifest["model"]["weight_sharing"] == (name == "toy-x-elite")


def test_the_example_workflow_cuts_large_archives_into_pieces_that_join(released, project):
    example = yaml.safe_load((REPOSITORY / "config/examples/release.yml").read_text())
    (step,) = (s for s in example["jobs"]["release"]["steps"] if "PIECE_BYTES" in s.get("env", ()))
    assert int(step["env"]["PIECE_BYTES"]) < 2 << 30
    shutil.copytree(released / "dist", project / "dist")
    assert not project.run(["bash", "-ec", step["run"]], {"PIECE_BYTES": "200000"}).returncode
    assert max(path.stat().st_size for path in (project / "dist").iterdir()) == 200000
    join = "cd dist; for n in toy-x-elite toy-rb3-gen2; do cat $n.tar.part* > $n.tar; done"
    assert not project.run(["sh", "-ec", f"{join}; sha256sum -c SHA256SUMS"]).returncode


def test_no_file_of_a_bundle_holds_its_folder_or_host(released):
    for path in (released / "assets").rglob("*.*"):
        for secret in (released.folder, REPOSITORY, sys.prefix):
            assert os.fsencode(secret) not in path.read_bytes(), path


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository with the checkout's files as they are now."""
    folder = copy_of_the_workflow(tmp_path_factory.mktemp("repository"))
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"], ["tag", "tested"]):
        subprocess.run([*git, *words], check=True)
    return folder


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_install_builds_the_same_bytes_elsewhere(released, repository, tmp_path, kind):
    """With one core, on another day, in another locale, under another umask."""
    if kind == "wheel":
        subprocess.run([UV, "build", "-q", "--wheel", repository, "-o", tmp_path], check=True)
    source = next(tmp_path.glob("*.whl")) if kind == "wheel" else f"git+{repository.as_uri()}"
    program = install(tmp_path / "environment", source)
    project = Project(tmp_path / "it's a $(new) földer")
    assert project.run([program, "init"]).returncode == 0
    assert "exists already" in project.run([program, "init"]).stdout
    assert "fetch" in rules_in(project.run([program, "build", "my_model", "-n"]).stdout)

    write_dated_toy(project.folder)
    project.configure({"toy": {**ENTRY, "chip": ["x-elite"]}})
    world = {"TZ": "WEST+12", "LC_ALL": "C", "PYTHONUTF8": "0", "PATH": os.defpath}
    target = "dist/toy-x-elite.tar"
    result = project.run([program, "build", target, "--cores", "1"], world, umask=0o077)
    assert result.returncode == 0, result.stdout
    assert hashes(project / "assets/toy-x-elite") == hashes(released / "assets/toy-x-elite")
    assert sha256(project / target) == sha256(released / target)
    assert (project / "assets/toy-x-elite/manifest.json").stat().st_mode & 0o777 == 0o644


def test_the_workflow_is_a_module(rebuilt, repository):
    config = {"models": {"toy": {**TOY, "runtime": {"htp_performance_mode": "balanced"}}}}
    (rebuilt / "config/config.yaml").unlink()
    shutil.rmtree(rebuilt / ".snakemake")  # it recorded the commands of a warm start
    (rebuilt / "own.yaml").write_text(yaml.safe_dump({"npu": config, "other": "setting"}))
    (rebuilt / "Snakefile").write_text(f"""
configfile: "own.yaml"

module npu:
    snakefile: gitfile({str(repository)!r}, path="workflow/Snakefile", tag="tested")
    config: config["npu"]

use rule * from npu as npu_*

rule copy:
    input: "assets/toy"
    output: "copied.json"
    shell: "cp {{input}}/genai_config.json {{output}}"
""")
    result = rebuilt.run([sys.executable, "-m", "snakemake", "--cores=2", "copied.json"])
    assert result.returncode == 0, result.stdout
    assert "balanced" in (rebuilt / "copied.json").read_text()
    assert "npu_compile" not in rules_in(result.stdout)
    again = [sys.executable, "-m", "snakemake", "--cores=2", "copied.json"]
    assert "Nothing to be done" in rebuilt.run(again).stdout
    (rebuilt / "own.yaml").write_text(yaml.safe_dump({"npu": {"models": {"toy": TOY}}}))
    assert rebuilt.run(again).returncode == 0
    assert "balanced" not in (rebuilt / "copied.json").read_text()


def test_an_offline_build_takes_the_checkpoint_from_the_cache(project):
    commit, cached = "c" * 40, project / "cache/models--owner--toy"
    write_toy(cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    project.configure({"toy": {**TOY, "checkpoint": "owner/toy"}})
    offline = {"HF_HUB_CACHE": str(project / "cache"), "HF_HUB_OFFLINE": "1"}
    project.build("assets/toy", "--until", "split", env=offline)
    assert commit in (project / "npu-assets.lock").read_text()
    assert list((project / "build/split").glob("*.json"))


def test_an_unsupported_checkpoint_is_refused_from_its_config_alone(project):
    snapshot = project / "cache/models--owner--other/snapshots" / ("c" * 40)
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").write_text('{"model_type": "gpt2"}')
    project.configure({"other": {**TOY, "checkpoint": "owner/other", "revision": snapshot.name}})
    offline = {"HF_HUB_CACHE": str(project / "cache"), "HF_HUB_OFFLINE": "1"}
    refusal = "owner/other: the architecture unnamed (model_type 'gpt2') is not supported"
    assert refusal in project.fail("assets/other", env=offline).splitlines()[-1]
    assert not list(project.folder.glob("build/fetch/[!.]*"))
    assert refusal in project.cli("doctor", "other", succeeds=False, env=offline)
