"""The `adb` transport, against stand-ins for adb and qnn-net-run."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.device_rig import (
    altered,
    android,
    by_name,
    failures,
    graphs_of,
    program,
    spoil_weights,
)


def test_every_graph_is_replayed(validate, job, tmp_path):
    result = validate(*android(tmp_path / "phone"))
    assert result["verdict"] == "emulated", failures(result)
    checks = by_name(result["checks"])
    assert len(checks["replay"]["metrics"]["sqnr_db"]) == len(list(job["bundle"].glob("*.bin")))
    assert (checks["answers"]["status"], checks["speed"]["status"]) == ("not_run", "not_run")
    assert not list(tmp_path.rglob("PWNED"))


def test_without_a_twin_the_two_phases_must_agree(validate, job, tmp_path):
    with altered(job["bundle"], tmp_path / "bundle") as bundle:
        spoil_weights(sorted(bundle.glob("token*.bin"))[-1])
    result = validate(*android(tmp_path / "phone"), bundle=bundle, replay=None)
    assert "prompt and token graphs differ" in failures(result)["replay"]


def test_empty_output_fails_and_nothing_is_sent_twice(validate, tmp_path):
    phone = android(tmp_path / "phone", net_run="exit 0")
    first, second = validate(*phone), validate(*phone)
    assert "wrote no whole output" in failures(first)["run"]
    assert first["sent_bytes"] > second["sent_bytes"] == 0


def test_the_other_graph_of_a_shared_binary_is_skipped(validate, built, tmp_path):
    device, sdk = android(tmp_path / "phone", net_run='echo "$4 $6"; exit 1')
    bundle = built / "assets/toy"
    result = validate(device | {"emulator": False}, sdk, bundle=bundle, replay=None)
    binary, lists = failures(result)["run"].split()[-2:]
    windows = [graph.inputs[0].shape[1] for graph in graphs_of(bundle / binary)]
    assert lists.split(",") == ["__" if window == 1 else "case/list.txt" for window in windows]


@pytest.mark.parametrize(
    ("phone", "settings", "words"),
    [
        ({}, {"serial": "other"}, "device 'other' not found"),
        ({}, {"adb": "/no/adb"}, "Install Android's platform tools"),
        (
            {"prelude": "exec sleep 60"},
            {"connect_timeout": 1},
            "Reaching the device did not finish",
        ),
        ({"soc": "SM8650"}, {}, "chip is 8-gen-3, but the bundle is for x-elite"),
        ({"qairt": "2.45.0"}, {}, "qairt 2.45.0, older than"),
        ({"prelude": '[ "$3" = push ] && { echo "adb: error: closed"; exit 1; }'}, {}, "Sending "),
        ({"prelude": '[ "$3" = push ] && exec touch "$5"'}, {}, "arrived damaged"),
        ({"net_run": "exec sleep 60"}, {"timeout": 2}, "did not finish in time"),
        ({"net_run": "echo 'err 1002'; seq 9; exit 14"}, {}, "QNN error 1002: the NPU is out of"),
    ],
)
def test_each_fault_is_named(validate, tmp_path, phone, settings, words):
    device, sdk = android(tmp_path / "phone", **phone)
    (said,) = failures(validate(device | settings, sdk)).values()
    assert words in said


def test_free_space_is_checked_first(validate, tmp_path):
    phone = android(tmp_path / "phone")
    program(tmp_path / "phone/system/df", "echo Filesystem; echo /dev/block 9000 8000 1000 89% /")
    result = validate(*phone)
    assert "has 1 MB free" in failures(result)["run"]
    assert result["sent_bytes"] == 0


def test_the_sdk_must_be_whole(validate, tmp_path):
    device, sdk = android(tmp_path / "phone")
    assert "Set `qnn_sdk_root`" in failures(validate(device))["reach"]
    next(sdk.rglob("*Skel.so")).unlink()
    assert "unsigned/libQnnHtpV73Skel.so. Name" in failures(validate(device, sdk))["reach"]


def test_jobs_on_one_phone_take_turns(validate, tmp_path):
    log = tmp_path / "turns"
    phone = android(tmp_path / "phone", net_run=f"echo in >>{log}; sleep 1; echo out >>{log}")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: validate(*phone, output=tmp_path / name), "ab"))
    assert log.read_text().split() == ["in", "out", "in", "out"]
