"""What a person sees of a build."""

import os
import pty
import re
import subprocess
from contextlib import suppress

import pytest

from npu_assets.base import progress
from npu_assets.flow.terminal import Terminal
from snakemake_logger_plugin_npu_assets import LogHandler
from support.projects import TOY, Project, rules_in
from support.toys import write_toy

QUICK = {**TOY, "validation": {"twin": False, "emulator": False}}


def test_piped_from_elsewhere_a_first_build_is_short_and_ends_in_its_verdict(project, tmp_path):
    write_toy(project / "toy")
    project.configure({"toy": QUICK})
    lines = Project(tmp_path).build("assets/toy", "-d", "project", brief=True).splitlines()
    assert len(lines) <= 60 and not re.search("[0-9a-f]{10}", "".join(lines[1:]))
    assert "Compile the graphs for the NPU (toy-w8a16-ctx64-window8-x-elite)" in lines
    assert lines[-1].startswith("toy: verdict structure-only.")
    assert lines[-1].endswith("The bundle is project/assets/toy.")
    assert not (project / "build/.running").exists() and not (tmp_path / "build").exists()
    assert "rule quantize:" in next(project.folder.glob(".snakemake/log/*")).read_text()

    (project / "toy/tokenizer.json").write_text("{")
    lines = Project(tmp_path).fail("assets/toy", "-d", "project", brief=True).splitlines()
    assert len(lines) < 10 and re.match("error: .*tokenizer.json", lines[-1])
    assert project.report("toy")["verdict"] == "failed"


def test_a_terminal_shows_what_is_running(rebuilt):
    ours, theirs = pty.openpty()
    command = rebuilt.command("assets/toy", "--forcerun", "check_twin", brief=True)
    env = os.environ | {"TERM": "xterm", "COLUMNS": "200"}
    with subprocess.Popen(command, cwd=rebuilt.folder, stdout=theirs, stderr=theirs, env=env):
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    assert b"Compare the twin with the float model (toy-w8a16-ctx64-window8)" in shown
    assert re.search(rb"about \d+ s left", shown) and re.search(rb"\d of \d steps done", shown)
    assert b"toy: verdict emulated-recompile" in shown.splitlines()[-1]


def test_however_much_jobs_say_a_pipe_gets_few_lines(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(LogHandler, "is_brief", True)
    monkeypatch.setattr(LogHandler, "listener", None)
    monkeypatch.setenv(progress.EVENTS, str(tmp_path / "events"))
    monkeypatch.setenv(progress.JOB, "build/export/m-0123456789/receipt.json")
    (tmp_path / "events").touch()
    (terminal := Terminal()).open(tmp_path / "events")
    for number in range(500):
        progress.send(said=f"job {number}")
    progress.send(ended=True, failed="The cause.")
    terminal.close()
    assert 0 < len(capsys.readouterr().err.splitlines()) < 20
    assert terminal.failures == {"0123456789": "The cause."}


@pytest.mark.parametrize(
    ("target", "hint"),
    [
        ("toy", "Did you mean 'assets/toy'?"),
        ("assets/toy/genai_config.json", "Name the whole folder, assets/toy."),
        ("{here}/assets/toy", "Name it from the working directory, as assets/toy."),
        ("/elsewhere/assets/toy", "Targets lie in the working directory"),
        ("reports/toy/page.html", "Name validation.json, report.html or devices/<device>.json."),
        ("dist/toy", "or dist/<name>.tar."),
        ("kits/toy-android", "It has kits/toy-win_arm64"),
    ],
)
def test_a_near_miss_gets_a_hint(project, target, hint):
    write_toy(project / "toy")
    project.configure({"toy": TOY})
    output = project.fail(target.format(here=project.folder), brief=True)
    assert hint in output.splitlines()[-1] and len(output.splitlines()) <= 2
    assert not rules_in(output)
