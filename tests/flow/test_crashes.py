"""After kill -9 or a full disk, the last good bundle is whole and a plain rerun finishes."""

import itertools
import json
import os
import shlex
import shutil
import signal
import subprocess
import time
from base64 import urlsafe_b64decode
from contextlib import contextmanager, suppress
from functools import partial

import psutil
import pytest

from npu_assets.bundle.manifest import find_file_faults, read_manifest
from support.projects import REPOSITORY, TOY, Project, hashes

QUICK = {**TOY, "validation": {"twin": False, "emulator": False}}
RECONFIGURED = {**QUICK, "runtime": {"htp_performance_mode": "balanced"}}

# In the order of a build: a rule, and a path whose appearance shows that its step has come that
# far. A draft lies in a `.partial` folder until its step swaps it in.
KILL_POINTS = [
    ("", "build/.running"),
    ("quantize", "build/quantize/.*.partial/*/layer_0.safetensors"),
    ("write_graphs", "build/write_graphs/.*.partial/*/*.onnx"),
    ("compile", "build/compile/*/.*.partial/*/*.bin"),
    ("inspect", "build/inspect/.*.partial/*"),
    ("genai_config", "logs/genai_config/*"),
    ("genai_config", "build/genai_config/*.json"),
    ("assemble", "build/assemble/.*.partial/*/*.bin"),
    ("assemble", "build/assemble/[!.]*"),
    ("check_structure", "build/check_structure/.*.partial/*.json"),
    ("summarize", "build/summarize/*.json"),
    ("gate", "reports/toy/.*.partial/*"),
    ("gate", "build/gate/*.json"),
    ("publish", "assets/.toy.partial"),
    ("publish", "assets/.toy.partial/toy/*.bin"),
    ("publish", "assets/.toy.partial/toy/manifest.json"),
    ("publish", "build/publish/*.json"),
    ("archive", "build/archive/.*.partial/*.tar"),
    ("publish", "dist/.*.partial/*.tar"),
]


def is_whole(bundle):
    return not find_file_faults(bundle, read_manifest(bundle))


def wait_until(condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module")
def reconfigured(built, once):
    """A project, never to be changed, whose bundle differs from that of `built`."""

    def make(folder):
        project = built.copy(folder)
        project.configure({"toy": RECONFIGURED})
        project.build("dist/toy.tar")

    return Project(once("reconfigured", make))


def forget_work(project):
    """Remove all results, so that the next build runs every step."""
    for folder in project.folder.glob("build/[!.]*"):
        shutil.rmtree(folder)
    shutil.rmtree(project / "logs")


def list_unfinished_rules(project):
    """Snakemake marks each output, by its path in Base64, from its job's start to its end."""
    markers = project.folder.glob(".snakemake/incomplete/*")
    return {urlsafe_b64decode(marker.name).decode().split("/")[1] for marker in markers}


@contextmanager
def halted_at(project, target, rule, pattern):
    """Start a build. Yield it, and the process that has halted at the point."""
    for marker in project.folder.glob("halted-*"):
        marker.unlink()
    known = [str(path) for path in project.folder.glob(pattern)]
    hook = {
        "PYTHONPATH": str(REPOSITORY / "tests/support/breakpoint"),
        "BREAKPOINT": json.dumps([rule, pattern, known]),
    }
    with (project / "output").open("w") as output:
        build = subprocess.Popen(
            project.command(target, brief=True),
            cwd=project.folder,
            env=os.environ | hook,
            start_new_session=True,
            stdout=output,
            stderr=output,
        )
    try:
        wait_until(lambda: list(project.folder.glob("halted-*")) or build.poll() is not None)
        markers = list(project.folder.glob("halted-*"))
        assert markers, f"never reached {pattern}: {(project / 'output').read_text()}"
        yield build, psutil.Process(int(markers[0].name.partition("-")[2]))
    finally:
        with suppress(ProcessLookupError):
            os.killpg(build.pid, signal.SIGKILL)


def test_a_build_killed_in_the_middle_of_each_step_goes_on(built, reconfigured, tmp_path):
    """Each run but the first resumes a killed one, and comes a little further."""
    project = reconfigured.copy(tmp_path / "project")
    before, after = hashes(project / "assets/toy"), hashes(built / "assets/toy")
    assert before != after
    project.configure({"toy": QUICK})
    forget_work(project)
    whole_group_or_snakemake_alone = itertools.cycle([os.killpg, os.killpg, os.kill])
    for (rule, pattern), kill in zip(KILL_POINTS, whole_group_or_snakemake_alone, strict=False):
        target = "dist/toy.tar" if rule == "archive" or "dist" in pattern else "assets/toy"
        with halted_at(project, target, rule, pattern) as (build, halted):
            assert not has_ended(halted.pid), pattern
            kill(build.pid, signal.SIGKILL)
            assert build.wait() == -signal.SIGKILL
            wait_until(partial(has_ended, halted.pid))
        assert list(project.folder.glob(pattern)), f"the step went on after {pattern}"
        assert not rule or rule in list_unfinished_rules(project), pattern
        assert hashes(project / "assets/toy") in (before, after), pattern
        assert hashes(project / "dist")["toy.tar"] == hashes(reconfigured / "dist")["toy.tar"]
    project.build("dist/toy.tar")
    assert hashes(project / "assets/toy") == after
    assert hashes(project / "dist") == hashes(built / "dist")
    assert project.report("toy")["verdict"] == "structure-only"


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.killpg, signal.SIGINT), (os.killpg, signal.SIGTERM), (os.kill, signal.SIGTERM)],
    ids=["ctrl-c", "sigterm to all", "sigterm"],
)
def test_an_interrupted_build_says_how_to_go_on(rebuilt, send, number):
    rebuilt.configure({"toy": {**QUICK, "calibration_tokens": 512}})
    build = subprocess.Popen(
        rebuilt.command("assets/toy", brief=True),
        cwd=rebuilt.folder,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        stderr=subprocess.PIPE,
        text=True,
    )
    while build.poll() is None and not list(rebuilt.folder.glob("build/quantize/.*.partial")):
        time.sleep(0.005)
    send(build.pid, number)
    assert "Run the same command to resume" in build.communicate(timeout=120)[1].splitlines()[-1]
    assert build.returncode and not (rebuilt / "build/.running").exists()
    assert is_whole(rebuilt / "assets/toy")


@pytest.mark.parametrize("room", ["bundle / 2", "16", "0"])
def test_full_disk(rebuilt, reconfigured, tmp_path, room):
    """On a real, small file system, with room for the work but not its copy, or with none."""
    private = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    probe = [*private, "mount -t tmpfs none /mnt"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("this host allows no private mount")
    rebuilt.configure({"toy": RECONFIGURED})
    before = hashes(rebuilt / "assets/toy")
    build = shlex.join(map(str, rebuilt.command("dist/toy.tar", brief=True)))
    script = f"""
        mkdir ../disk; mount -t tmpfs -o size=64m none ../disk; cp -a . ../disk; cd ../disk
        free=$(df --output=avail -k . | tail -1); bundle=$(du -sk assets/toy | cut -f1)
        head -c $((free - {room}))k /dev/zero > filler
        if {build}; then exit 1; fi > ../first.log 2>&1
        cp -a assets/toy ../after_failure
        rm filler; {build}; cp -a assets/toy ../after_rerun
    """
    result = rebuilt.run([*private, script])
    assert result.returncode == 0, result.stdout
    said = (tmp_path / "first.log").read_text()
    assert "The disk is full" in said.splitlines()[-1] and "Traceback" not in said, said
    assert said.count("error:") == 1, said
    assert hashes(tmp_path / "after_failure") == before and is_whole(tmp_path / "after_failure")
    assert hashes(tmp_path / "after_rerun") == hashes(reconfigured / "assets/toy")
