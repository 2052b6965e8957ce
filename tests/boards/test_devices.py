import json
import shutil
import subprocess
import sys

import pytest

from npu_assets.devices.check_scripts import SCRIPTS, run_on_emulator
from npu_assets.fetch.environments import site_of
from npu_runner.scripts import check_board
from npu_runner.sessions.litert import find_placement
from support import device_rig
from support.board_rig import CNN, LITE, write_cnn, write_inputs
from support.projects import Project, hashes

DELEGATES = ["xnnpack", "gpu", "qnn-htp", "qnn-gpu", "qnn-dsp"]
IDLE_DELEGATE = """
#include <stdio.h>
#include <stdlib.h>
static int prepare(void* context, void* delegate) { return 0; }
static void* delegate[16] = {0, prepare};
void* tflite_plugin_create_delegate(char** keys, char** values, size_t count, void* report) {
  FILE* log = fopen(getenv("DELEGATE_LOG"), "a");
  for (size_t i = 0; i < count; i++) fprintf(log, "%s=%s;", keys[i], values[i]);
  fputs("\\n", log);
  fclose(log);
  return delegate;
}
void tflite_plugin_destroy_delegate(void* delegate) {}
"""
# A board whose delegates are all XNNPACK in disguise.
DISGUISE = """
sys.path.append({site!r})
if "check_board" in " ".join(sys.orig_argv):
    from ai_edge_litert import interpreter
    plain = interpreter.Interpreter
    interpreter.load_delegate = lambda library, options: None
    interpreter.Interpreter = lambda path, **options: plain(path)
"""


def test_both_kinds_rebuild_to_the_same_bytes_and_validate_over_ssh(boards, litert, tmp_path):
    if not device_rig.SSHD:
        pytest.skip("sshd is not installed (Debian: openssh-server)")
    project = Project(tmp_path / "another place")
    write_inputs(project.folder, litert)
    (tmp_path / "sshd").mkdir()
    with device_rig.sshd(tmp_path / "sshd") as board:
        board["env"] = {"PYTHONPATH": str(site_of(litert))}
        entries = {"cnn": {**CNN, "devices": "board"}, "lite": {**LITE, "devices": "board"}}
        project.configure(entries, devices={"board": board})
        project.build("assets/cnn", "assets/lite", env={"XDG_CACHE_HOME": str(tmp_path)})
    for name, passed in (
        ("cnn", {"runtime", "agreement", "portable", "cpu", "example", "replay"}),
        ("lite", {"runtime", "xnnpack", "example", "replay"}),
    ):
        assert hashes(project / f"assets/{name}") == hashes(boards / f"assets/{name}")
        result = json.loads((project / f"reports/{name}/devices/board.json").read_text())
        checks = device_rig.by_name(result["checks"])
        assert {name for name, check in checks.items() if check["status"] == "passed"} == passed
        assert result["verdict"] == "emulated"
    assert "libQnnTFLiteDelegate.so does not load" in checks["qnn-htp"]["detail"]


def test_each_delegates_latency_is_side_by_side_in_the_report(bench, litert):
    startup = DISGUISE.format(site=str(site_of(litert)))
    python = device_rig.far_python(bench / "board", startup, arm=True)
    board = {"transport": "local", "python": python, "performance_modes": ["burst", "balanced"]}
    validation = {"delegates": DELEGATES, "emulator": False}
    entry = {**LITE, "calibration": None, "devices": "board", "validation": validation}
    checks = bench.checks(entry, devices={"board": board})
    rows = checks["board/speed"]["metrics"]["speed"]
    assert [row["label"] for row in rows] == [
        *("CPU (XNNPACK)", "GPU delegate"),
        *("QNN delegate, HTP, burst", "QNN delegate, HTP, balanced"),
        *("QNN delegate, GPU", "QNN delegate, DSP"),
    ]
    assert all(0 < row["latency_ms"] <= row["p90_ms"] for row in rows)
    assert "QNN delegate, HTP" in checks["board/example"]["detail"]
    page = bench.step(entry, "page", "reports/net/report.html", devices={"board": board})
    assert all(word in page.read_text() for word in ("Latency, ms", "QNN delegate, DSP"))


def test_a_device_without_python_replays_the_binary(bench):
    phone, sdk = device_rig.android(bench / "phone", soc="QCS9075")
    entry = {**LITE, "precision": "w8a8", "devices": "phone", "validation": {"emulator": False}}
    checks = bench.checks(entry, devices={"phone": phone}, qnn_sdk_root=str(sdk))
    assert checks["phone/replay"]["status"] == "passed", checks


def recorded(project, kind):
    return next((project / f"build/record_{kind}").glob("[!.]*"))


@pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
def test_a_delegate_gets_its_options_and_fails_if_it_is_idle_or_absent(boards, litert, tmp_path):
    library = tmp_path / "idle.so"
    compile_it = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(compile_it, input=IDLE_DELEGATE, text=True, check=True)
    settings = {
        "routes": DELEGATES[1:],
        "gpu_delegate": str(tmp_path / "absent.so"),
        "qnn_delegate": str(library),
        "qnn_options": {"log_level": "1"},
        "litert_folder": str(site_of(litert)),
    }
    (tmp_path / "settings.json").write_text(json.dumps(settings))
    command = [sys.executable, "-B", SCRIPTS / "check_board.py", boards / "assets/lite"]
    command += ["--recorded", recorded(boards, "litert"), "--settings", "settings.json"]
    result = Project(tmp_path).run(command, env={"DELEGATE_LOG": "log"})
    assert result.returncode == 1
    assert result.stdout.count("The delegate took no operator") == 3
    assert f"failed  gpu: GPU delegate: {tmp_path}/absent.so does not load" in result.stdout
    assert (tmp_path / "log").read_text().splitlines() == [
        "log_level=1;backend_type=htp;htp_performance_mode=1;",  # sustained, on a Linux chip
        "log_level=1;backend_type=gpu;",
        "log_level=1;backend_type=dsp;",
    ]


def test_a_wrong_binary_or_a_wrong_example_fails_on_the_emulator(boards, bench, tmp_path):
    def failures(bundle):
        checks = run_on_emulator(check_board, bundle, recorded(boards, "onnx"), {}, tmp_path)
        return {check.name: check.detail for check in checks if check.status == "failed"}

    bundle = shutil.copytree(boards / "assets/cnn", tmp_path / "cnn")
    with (bundle / "example.py").open("a") as example:
        example.write("outputs[0] += 1\n")
    assert list(failures(bundle)) == ["example"]
    write_cnn(bench / "net.onnx", seed=1)
    shutil.copy(bench.step(CNN, "compile_onnx") / "model.bin", bundle)
    assert "so the NPU loses it" in failures(bundle)["agreement"]


def test_operators_left_outside_a_delegate_are_found():
    operators = [
        {"index": 0, "op_name": "CONV_2D", "inputs": [0], "outputs": [1]},
        {"index": 1, "op_name": "RELU", "inputs": [1], "outputs": [2]},
        {"index": 2, "op_name": "TOPK_V2", "inputs": [2, -1], "outputs": [3]},
        {"index": 3, "op_name": "DELEGATE", "inputs": [0], "outputs": [2]},
    ]
    assert find_placement(operators, [3]) == (1, ["TOPK_V2"])
