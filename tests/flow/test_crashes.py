"""After kill -9 or a full disk, the last good bundle is whole and a plain rerun finishes."""

import os
import random
import shlex
import shutil
import signal
import subprocess
import time

import pytest

from npu_assets.bundle.manifest import find_file_faults, read_manifest
from support.projects import TOY, hashes

QUICK = {**TOY, "validation": {"twin": False, "emulator": False}}
RECONFIGURED = {**QUICK, "runtime": {"htp_performance_mode": "balanced"}}
RECALIBRATED = {**QUICK, "calibration": "text.txt"}
TEXT = " ".join(f"Line {i} is about the number {i * i}." for i in range(40))

# Each point is a path whose appearance shows that the build has come that far.
POINTS = [
    (RECALIBRATED, "build/quantize/.*.partial"),
    (RECALIBRATED, "build/write_graphs/.*.partial"),
    (RECALIBRATED, "build/compile/*/.*.partial"),
    (RECALIBRATED, "build/inspect/.*.partial"),
    (RECONFIGURED, "build/.running"),
    (RECONFIGURED, "logs/genai_config/*"),
    (RECONFIGURED, "build/genai_config/*.json"),
    (RECONFIGURED, "build/assemble/.*.partial"),
    (RECONFIGURED, "build/assemble/[!.]*"),
    (RECONFIGURED, "build/check_structure/.*.partial"),
    (RECONFIGURED, "build/summarize/*.json"),
    (RECONFIGURED, "reports/toy/.*.partial"),
    (RECONFIGURED, "build/gate/*.json"),
    (RECONFIGURED, "assets/.toy.partial"),
    (RECONFIGURED, "assets/.toy.partial/toy/*.bin"),
    (RECONFIGURED, "assets/.toy.partial/toy/manifest.json"),
    (RECONFIGURED, "build/archive/.*.partial"),
    (RECONFIGURED, "dist/.*.partial"),
    (RECONFIGURED, "build/publish/*.json"),
]


def configure(project, entry):
    (project / "text.txt").write_text(TEXT)
    project.configure({"toy": entry})


def is_whole(bundle):
    return not find_file_faults(bundle, read_manifest(bundle))


@pytest.fixture(scope="module")
def undisturbed(built, once):
    """The folder in which `entry` was built with no crash."""

    def folder_of(entry):
        def make(folder):
            project = built.copy(folder)
            configure(project, entry)
            project.build("dist/toy.tar")

        return once(f"undisturbed-{entry is RECALIBRATED}", make)

    return folder_of


def kill_at(project, pattern, chance):
    """Kill the build's whole group, or Snakemake alone, just after `pattern` gets a new match."""
    known = set(project.folder.glob(pattern))
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    command = project.command("dist/toy.tar")
    build = subprocess.Popen(command, cwd=project.folder, start_new_session=True, **quiet)
    # Some points pass within a millisecond. The new archive is the last chance to strike.
    last = (project / "dist/toy.tar").stat().st_ino
    while build.poll() is None and (project / "dist/toy.tar").stat().st_ino == last:
        if set(project.folder.glob(pattern)) - known:
            time.sleep(chance.choice([0, chance.uniform(0, 0.02)]))
            break
        time.sleep(0.0005 if pattern.startswith(("assets", "dist", "reports")) else 0.01)
    chance.choice([os.killpg, os.killpg, os.kill])(build.pid, signal.SIGKILL)
    assert build.wait() == -signal.SIGKILL


@pytest.mark.parametrize(("entry", "pattern"), POINTS, ids=[pattern for _, pattern in POINTS])
def test_kill(rebuilt, undisturbed, entry, pattern):
    wanted = undisturbed(entry)
    before, after = hashes(rebuilt / "assets/toy"), hashes(wanted / "assets/toy")
    assert before != after
    configure(rebuilt, entry)
    kill_at(rebuilt, pattern, random.Random(pattern))
    assert hashes(rebuilt / "assets/toy") in (before, after)
    rebuilt.build("dist/toy.tar")
    assert hashes(rebuilt / "assets/toy") == after
    assert hashes(rebuilt / "dist") == hashes(wanted / "dist")
    assert rebuilt.report("toy")["verdict"] == "structure-only"


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.killpg, signal.SIGINT), (os.killpg, signal.SIGTERM), (os.kill, signal.SIGTERM)],
    ids=["ctrl-c", "sigterm to all", "sigterm"],
)
def test_an_interrupted_build_says_how_to_go_on(rebuilt, send, number):
    configure(rebuilt, RECALIBRATED)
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
def test_full_disk(rebuilt, undisturbed, tmp_path, room):
    """On a real, small file system, with room for the work but not its copy, or with none."""
    private = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    probe = [*private, "mount -t tmpfs none /mnt"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("this host allows no private mount")
    configure(rebuilt, RECONFIGURED)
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
    assert hashes(tmp_path / "after_rerun") == hashes(undisturbed(RECONFIGURED) / "assets/toy")
