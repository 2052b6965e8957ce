"""The `local` and `ssh` transports."""

import os
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_assets.base.errors import BuildError
from npu_assets.config.devices import LocalDevice, SshDevice
from npu_assets.devices import agent
from support.device_rig import (
    AWKWARD,
    SSHD,
    altered,
    by_name,
    failures,
    far_python,
    program,
    sshd,
    weak_line,
)

LOCAL = {"transport": "local", "emulator": True}


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_awkward_paths_and_prompts_stay_text(validate, connected, job, tmp_path):
    with altered(job["bundle"], tmp_path / AWKWARD) as bundle:
        (bundle / f"LICENSE {AWKWARD}").write_text("terms")
    far = tmp_path / f"far {AWKWARD}"
    python = far_python(tmp_path / f"python {AWKWARD}")
    asked = {"answers": [{"prompt": AWKWARD, "contains": "", "max_tokens": 2}]}
    device = connected | {"folder": str(far), "python": python}
    result = validate(device, bundle=bundle, settings=asked, replay=None)
    assert result["verdict"] == "emulated", failures(result)
    assert by_name(result["checks"])["answers"]["metrics"]["samples"][0]["prompt"] == AWKWARD
    assert (far / f"npu-assets-plain/bundle/LICENSE {AWKWARD}").read_text() == "terms"
    assert not list(tmp_path.parent.rglob("PWNED"))


def test_only_files_that_differ_are_sent(validate, connected, script, job, tmp_path):
    assert validate(connected, **script())["sent_bytes"] > size_of(job["bundle"])
    assert validate(connected, **script())["sent_bytes"] == 0
    far = tmp_path / "far/npu-assets-plain/bundle"
    binary = next(far.glob("*.bin"))
    binary.write_bytes(bytes(size := binary.stat().st_size))
    (far / "left-over.bin").touch()
    assert validate(connected, **script())["sent_bytes"] == size
    assert binary.read_bytes() == (job["bundle"] / binary.name).read_bytes()
    assert not (far / "left-over.bin").exists()


def test_a_host_with_no_npu_fails_without_the_mark(validate, connected, tmp_path):
    result = validate(connected | {"emulator": False})
    assert "has no Snapdragon NPU" in failures(result)["npu"]
    assert not (tmp_path / "far").exists()


def test_the_script_itself_refuses_the_emulator(validate, tmp_path):
    """An x64 Python on Windows may be on a Snapdragon, so only the provider can tell."""
    python = far_python(tmp_path / "py", "os.environ['_PYTHON_HOST_PLATFORM'] = 'win-amd64'")
    result = validate({"transport": "local", "python": python}, replay=None)
    assert "finds no NPU" in failures(result)["run"]


def test_each_performance_mode_is_timed_on_a_device(validate, tmp_path):
    device = {"transport": "local", "python": far_python(tmp_path / "py", arm=True)}
    result = validate(device, replay=None, performance_modes=["burst", "power_saver"])
    assert result["verdict"] == "device", failures(result)
    rows = by_name(result["checks"])["speed"]["metrics"]["speed"]
    assert [row["label"] for row in rows] == ["burst", "power_saver"]
    for row in rows:
        assert min(row["load_s"], row["tokens_per_s"]) > 0
        assert row["prompt_tokens_per_s"] == row["prompt_tokens"] / row["first_token_s"]
        assert 30 < row["peak_memory_mb"] < 30_000


def test_no_script_can_pass_an_emulators_timing_off(validate, script):
    timed = "judge('speed', [], '1 ms', metrics={'speed': [{'label': 'NPU', 'latency_ms': 1}]})"
    body = f"yield from [judge('ok', [], '', evidence=True), {timed}]"
    speed = by_name(validate(LOCAL, **script(body))["checks"])["speed"]
    assert (speed["status"], speed["metrics"]) == ("not_run", {})
    assert "1 ms" not in speed["detail"]


@pytest.mark.parametrize("listening", [False, True])
def test_a_host_that_refuses_or_never_answers(validate, board, listening):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if listening:
            dead.listen()
        limit = 1 if listening else 30
        result = validate(board | {"port": dead.getsockname()[1], "connect_timeout": limit})
    said = failures(result)["reach"]
    assert "Cannot reach the device" in said
    assert ("silent for 1 s" if listening else "Connection refused") in said


@pytest.mark.parametrize(
    ("change", "words"),
    [({"user": "nobody"}, "Permission denied"), ({"python": "/no/python"}, "/no/python")],
)
def test_a_failed_login_quotes_the_cause(validate, board, change, words):
    assert words in failures(validate(board | change))["reach"]


@pytest.mark.parametrize("stall", [False, True])
def test_a_line_lost_mid_transfer_fails_and_then_resumes(validate, board, script, job, stall):
    whole = size_of(job["bundle"])
    with weak_line(board["port"], whole // 2, stall=stall) as port:
        broken = validate(board | {"port": port, "connect_timeout": 5}, **script())
    assert "connection was lost while sending bundle/" in failures(broken)["run"]
    resumed = validate(board, **script())
    assert resumed["verdict"] == "emulated"
    assert 0 < resumed["sent_bytes"] < whole


def test_a_hung_run_is_stopped_on_the_device(validate, connected, script):
    body = "yield judge('pid', [], str(os.getpid()), evidence=True); time.sleep(600)"
    result = validate(connected | {"timeout": 3}, **script(body))
    assert "did not finish within 3 s" in failures(result)["run"]
    assert not psutil.pid_exists(int(by_name(result["checks"])["pid"]["detail"]))


def test_a_lost_line_frees_the_device(board, script, job, tmp_path):
    marker = tmp_path / "pid"
    body = f"open({str(marker)!r}, 'w').write(str(os.getpid())); time.sleep(600); yield"
    transport = agent.AgentTransport(SshDevice(**board, folder=str(tmp_path / "far")))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(list, transport.run(agent.Job(**job | script(body))))
        while not (marker.exists() and marker.read_text()):
            assert not running.done()
            time.sleep(0.05)
        far = psutil.Process(int(marker.read_text()))
        transport._process.kill()
        assert "connection was lost while running" in str(running.exception())
    transport.close()
    far.wait(30)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("yield os.abort()", "crashed (Aborted)"),
        ("yield os._exit(0)", "exit status 0 before it finished"),
        ("yield from ()", "reported nothing"),
        ("yield judge('load', [], 'Loads.')", "No check showed that the NPU gave right results"),
        ("yield 1 / 0", "division by zero"),
        ("print('<E> Failed with err 0x138d', flush=True); yield 1 / 0", "QNN error 5005: "),
    ],
)
def test_a_script_that_shows_nothing_fails(validate, script, body, words):
    assert words in failures(validate(LOCAL, **script(body)))["run"]


def test_an_older_runtime_is_refused_before_sending(validate, connected, tmp_path):
    python = far_python(tmp_path / "py")
    for name, text in {
        "onnxruntime_qnn-2.4.0.dist-info/METADATA": "Name: onnxruntime-qnn\nVersion: 2.4.0\n",
        "onnxruntime_qnn/build_and_package_info.py": "qnn_version = '2.48.0'\n",
    }.items():
        (tmp_path / "py" / name).parent.mkdir()
        (tmp_path / "py" / name).write_text(text)
    result = validate(connected | {"python": python}, packages=["onnxruntime-qnn", "absent"])
    said = failures(result)["runtime"]
    assert "onnxruntime-qnn 2.4.0, older than" in said
    assert "qairt 2.48.0, older than" in said
    assert "lacks absent" in said
    assert result["sent_bytes"] == 0


def test_another_chip_is_refused_before_sending(validate, connected, tmp_path):
    startup = (
        "from pathlib import Path\nreal = Path.read_text\nPath.read_text = lambda path, **k:"
        " 'qcom,qcs6490-rb3gen2\\0qcom,qcm6490' if path.name == 'compatible' else real(path, **k)"
    )
    result = validate(connected | {"python": far_python(tmp_path / "py", startup)})
    assert "chip is rb3-gen2, but the bundle is for x-elite" in failures(result)["chip"]
    assert result["sent_bytes"] == 0


def test_a_full_disk_is_refused_before_sending(validate, tmp_path):
    startup = "import shutil, types\nshutil.disk_usage = lambda _: types.SimpleNamespace(free=5e6)"
    result = validate(LOCAL | {"python": far_python(tmp_path / "py", startup)})
    assert "has 5 MB free" in failures(result)["run"]
    assert result["sent_bytes"] == 0


def test_an_unusable_folder_is_named(validate, tmp_path):
    (tmp_path / "file").touch()
    assert "Not a directory" in failures(validate(LOCAL | {"folder": f"{tmp_path}/file/x"}))["run"]


def test_a_file_that_is_not_the_manifests_never_runs(validate, job, tmp_path):
    with altered(job["bundle"], tmp_path / "bundle") as bundle:
        pass
    (bundle / "README.md").write_text("edited")
    assert "README.md arrived damaged" in failures(validate(LOCAL, bundle=bundle))["run"]


def test_jobs_on_one_device_never_overlap(validate, board, script, tmp_path):
    """Two ways to one machine, as from two hosts: only the lock on the device can part them."""
    body = (
        "start = time.time(); time.sleep(1);"
        " yield judge('ok', [], '', metrics={'span': [start, time.time()]}, evidence=True)"
    )
    changes = script(body)
    with ThreadPoolExecutor() as pool:
        results = pool.map(
            lambda device: validate(device, output=tmp_path / device["transport"], **changes),
            [LOCAL, board],
        )
    first, second = sorted(by_name(r["checks"])["ok"]["metrics"]["span"] for r in results)
    assert first[1] <= second[0]


def test_a_container_and_a_chatty_login(validate, board, script):
    engine = '[ "$1 $2 $3" = "exec -i qimsdk" ] || exit 9; shift 3; echo Hi; INSIDE=yes exec "$@"'
    program(Path(board["ssh_config"]).parent / "bin/docker", engine)
    body = "yield judge('ok', [], os.environ['INSIDE'] + os.environ['OWN'], evidence=True)"
    result = validate(board | {"container": "qimsdk", "env": {"OWN": AWKWARD}}, **script(body))
    assert by_name(result["checks"])["ok"]["detail"] == f"yes{AWKWARD}"


def test_wsl_reaches_the_windows_side(validate, script, tmp_path, monkeypatch):
    monkeypatch.setenv("WSL_DISTRO_NAME", "Ubuntu")
    monkeypatch.setenv("PATH", f"{tmp_path / 'py'}{os.pathsep}{os.environ['PATH']}")
    assert "Cannot start python.exe" in failures(validate({"transport": "local"}))["reach"]
    Path(far_python(tmp_path / "py", arm=True)).rename(tmp_path / "py/python.exe")
    assert validate({"transport": "local"}, **script())["verdict"] == "device"
    assert agent.make_command(LocalDevice(**LOCAL))[0] != "python.exe"


@settings(max_examples=40)
@given(st.text("ab $'\"`\\;&|()<>*?#!{}é", min_size=1).filter(str.strip))
def test_sh_reads_any_python_path_as_one_word(python):
    line = agent.make_remote_command(
        SshDevice(transport="ssh", host="h", python=python, shell="sh")
    )
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {line}"], text=True).splitlines()
    assert words[:2] == [python, "-c"]
    assert len(words) == 3


def test_windows_shells_get_a_quoted_python():
    device = {"transport": "ssh", "host": "h", "python": r"C:\Ann's $(x) & y\python.exe"}
    assert agent.make_remote_command(SshDevice(**device)).startswith(f'"{device["python"]}" -c "')
    powershell = agent.make_remote_command(SshDevice(**device, shell="PowerShell"))
    assert powershell.startswith(r"& 'C:\Ann''s $(x) & y\python.exe' -c ")


def test_a_plain_windows_path_suits_cmd_and_powershell_alike():
    device = {"transport": "ssh", "host": "h", "python": r"C:\Users\me\npu\python.exe"}
    guessed = agent.make_remote_command(SshDevice(**device))
    assert guessed == agent.make_remote_command(SshDevice(**device, shell="powershell"))
    assert guessed.startswith(f'{device["python"]} -c "')


def test_a_device_without_python3_is_reached_as_python(tmp_path):
    if not SSHD:
        pytest.skip("sshd is not installed (Debian: openssh-server)")
    far_python(tmp_path / "bin", arm=True)
    program(tmp_path / "bin/python3", "echo Python was not found >&2; exit 49")
    with sshd(tmp_path) as given:
        device = SshDevice(**given | {"python": None})
        with closing(agent.AgentTransport(device)) as transport:
            assert transport.probe([]).platform == "linux-aarch64"
        program(tmp_path / "bin/python", "exit 1")
        with (
            closing(agent.AgentTransport(device)) as transport,
            pytest.raises(BuildError, match="its `python`, and that its login `shell` is sh"),
        ):
            transport.probe([])


@pytest.mark.opt_in("powershell")
def test_powershell_as_the_login_shell(validate, script, tmp_path):
    quiet = "POWERSHELL_TELEMETRY_OPTOUT=1 POWERSHELL_UPDATECHECK=Off"
    login = f'ForceCommand {quiet} {shutil.which("pwsh")} -NoProfile -c "$SSH_ORIGINAL_COMMAND"'
    python = far_python(tmp_path / f"{AWKWARD}\u2019")
    with sshd(tmp_path, login) as device:
        result = validate(device | {"shell": "powershell", "python": python}, **script())
    assert result["verdict"] == "emulated", failures(result)
