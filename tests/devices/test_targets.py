"""Devices, kits and reports as targets of the workflow."""

import json
import shutil
import socket
import sys

from npu_assets.devices.check_scripts import AGENT
from support.device_rig import AWKWARD, by_name, failures, far_python
from support.projects import TOY, hashes, rules_in
from support.toys import write_toy

PLAIN = {**TOY, "weight_sharing": False}


def result_of(project, device):
    return json.loads((project / f"reports/plain/devices/{device}.json").read_text())


def test_a_local_and_an_ssh_emulator_validate_and_gate(rebuilt, board, tmp_path):
    python = far_python(tmp_path / "py")
    devices = {
        "here": {"transport": "local", "emulator": True, "python": python},
        "board": dict(board),
    }
    for name, device in devices.items():
        device["folder"] = str(tmp_path / f"{name} {AWKWARD}")
    rebuilt.configure({"plain": {**PLAIN, "devices": list(devices)}}, devices=devices)
    output = rebuilt.build("assets/plain")
    assert "plain: verdict emulated." in output
    assert not rules_in(output) & {"compile", "quantize", "assemble"}
    for name in devices:
        result = result_of(rebuilt, name)
        assert result["verdict"] == "emulated"
        assert result["manifest_sha256"] == hashes(rebuilt / "assets/plain")["manifest.json"]
        statuses = {name: check["status"] for name, check in by_name(result["checks"]).items()}
        passed = dict.fromkeys(("runtime", "load", "provider", "agreement", "answers"), "passed")
        assert statuses == passed | {
            "genie_agreement": "passed",
            "replay": "passed",
            "second_turn": "passed",
            "speed": "not_run",
        }
    assert "Not measured" in (rebuilt / "reports/plain/report.html").read_text()

    # The device that passed these bytes need not be there to publish them again.
    shutil.rmtree(rebuilt / "assets/plain")
    shutil.rmtree(tmp_path / "py")
    assert "check_device" not in rules_in(rebuilt.build("assets/plain"))

    shutil.rmtree(rebuilt / "assets/plain")
    far_python(tmp_path / "py", "if 'check_llm.py' in sys.orig_argv: os.abort()")
    output = rebuilt.fail("assets/plain", "--forcerun", "check_device")
    assert "device/here/run: The check crashed" in output
    assert not (rebuilt / "assets/plain").exists()
    assert [result_of(rebuilt, name)["sent_bytes"] for name in devices] == [0, 0]
    assert [result_of(rebuilt, name)["verdict"] for name in devices] == ["failed", "emulated"]
    assert "<title>plain: failed" in (rebuilt / "reports/plain/report.html").read_text()


def test_an_unreachable_device_stops_the_build_before_any_job(project, board):
    write_toy(project / "toy")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        devices = {"board": board | {"port": closed.getsockname()[1]}}
        project.configure({"plain": {**PLAIN, "devices": "board"}}, devices=devices)
        output = project.fail("assets/plain")
    assert "The device board is not ready. Cannot reach the device" in output
    assert not rules_in(output)
    assert not (project / "assets").exists()
    assert list(failures(result_of(project, "board"))) == ["reach"]
    assert project.report("plain")["verdict"] == "failed"
    assert "Connection refused" in (project / "reports/plain/report.html").read_text()


def test_the_page_is_never_stale_after_a_failed_build(rebuilt):
    page = rebuilt / "reports/plain/report.html"
    good = page.read_text()
    assert "<title>plain: emulated" in good
    config = rebuilt / "toy/config.json"
    sound = config.read_text()
    config.write_text(sound.replace('"llama"', '"<script>"'))
    rebuilt.fail("assets/plain")
    assert "<title>plain: failed" in page.read_text()
    assert "&lt;script&gt;" in page.read_text()
    assert "passed</span>" not in page.read_text()
    config.write_text(sound)
    rebuilt.configure({"plain": {**PLAIN, "calibration": "absent.txt"}})
    rebuilt.fail("assets/plain")
    assert "absent.txt, which does not exist" in page.read_text()
    rebuilt.configure({"plain": PLAIN})
    rebuilt.build("reports/plain/report.html")
    assert page.read_text() == good


def test_a_kit_is_carried_away_and_its_result_opens_the_gate(rebuilt, tmp_path):
    (tmp_path / "pip.py").write_text(
        "import pathlib, sys\nfolder = pathlib.Path(sys.argv[-1].removeprefix('--dest='))\n"
        "folder.mkdir()\n(folder / 'runtime.whl').write_text(' '.join(sys.argv))\n"
    )
    device = {"transport": "kit", "result": "back/{name}.json", "python_version": 3.12}
    rebuilt.configure(
        {"plain": {**PLAIN, "devices": ["lab"]}}, devices={"lab": device | {"emulator": True}}
    )
    rebuilt.build("kits/plain-win_arm64", env={"PYTHONPATH": str(tmp_path)})
    kit = (rebuilt / "kits/plain-win_arm64").rename(tmp_path / AWKWARD)
    asked = (kit / "wheels/runtime.whl").read_text()
    assert "--python-version=3.12 --platform=win_arm64" in asked
    ran = rebuilt.run([sys.executable, kit / "run_kit.py", "--emulator"])
    assert ran.returncode == 0, ran.stdout
    assert not any(path.samefile(AGENT) for path in rebuilt.folder.rglob("agent.py"))
    by_hand = rebuilt.run([sys.executable, kit / "check_llm.py", kit / "bundle", "--emulator"])
    assert by_hand.returncode == 0 and "passed  second_turn" in by_hand.stdout
    (rebuilt / "back").mkdir()
    shutil.copy(kit / "result.json", rebuilt / "back/plain.json")
    rebuilt.build("reports/plain/devices/lab.json")
    assert result_of(rebuilt, "lab")["verdict"] == "emulated"
