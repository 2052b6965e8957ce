"""`devices:` and `runtime:` in the config, and reading what devices say."""

from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from npu_assets.base.errors import BuildError
from npu_assets.bundle.manifest import Target
from npu_assets.config.chips import find_chip
from npu_assets.config.load import load_config
from npu_assets.config.runtime import PerformanceMode
from npu_assets.devices.advice import add_advice
from npu_assets.devices.readiness import Facts, check_readiness, find_named_chips
from npu_assets.flow.pins import Pinboard
from npu_assets.flow.plans import make_plan
from npu_runner.agent import probe
from npu_runner.sensors import read_temperature_c
from support.projects import TOY


def find_runtime(**runtime):
    return load_config(overrides={"models": {"m": TOY | {"runtime": runtime}}}).models["m"].runtime


@pytest.mark.parametrize(
    ("runtime", "words"),
    [
        ({"enable_htp_weight_sharing": 1}, "Set `weight_sharing` on the entry"),
        ({"qnn_context_cache_enable": 1}, "ep.context_enable"),
        ({"qnn_context_cache_path": "x"}, "ep.context_file_path"),
        ({"htp_precision": "int8"}, "Set `precision` on the entry"),
        ({"qnn_log_level": "verbose"}, "runtime.log_level"),
        ({"reset_session_idx": 0}, "runtime.low_memory"),
        ({"htp_perf_mode": "burst"}, "Did you mean 'htp_performance_mode'"),
        ({"htp_performance_mode": "powersaver"}, "Did you mean 'power_saver'"),
        ({"backend_type": "gpu"}, "not one of 'htp'"),
        ({"qnn_context_priority": "urgent"}, "not one of 'low'"),
        ({"temperature": 0.7}, "under `runtime.sampling`"),
        ({"sampling": {"top_p": 1.5}}, "less than or equal to 1"),
        ({"sampling": {"max_length": 100}}, "The application sets it"),
        ({"device_filtering_options": {"hardware_device_type": "gpu"}}, "not one of 'npu'"),
    ],
)
def test_a_wrong_runtime_setting_names_the_true_one(runtime, words):
    with pytest.raises(BuildError, match=r"models\.m\.runtime") as error:
        find_runtime(**runtime)
    assert words in str(error.value)


def test_genais_settings_are_refused_where_they_would_do_nothing():
    entry = {"source": "onnx", "path": "m.onnx", "chip": "x-elite"}
    load_config(overrides={"models": {"m": entry | {"runtime": {"device_id": 1}}}})
    with pytest.raises(BuildError, match=r"runtime\.sampling: .* for language models"):
        load_config(overrides={"models": {"m": entry | {"runtime": {"sampling": {"top_k": 1}}}}})


@pytest.mark.parametrize(
    ("chip", "default"),
    [
        ("x-elite", "burst"),
        ("8-elite", "burst"),
        ("rb3-gen2", "sustained_high_performance"),
        ("ventuno-q", "sustained_high_performance"),
        ("q-8750", "sustained_high_performance"),
    ],
)
def test_linux_chips_avoid_burst_unless_it_is_asked_for(chip, default):
    assert find_runtime(device_id=0).for_chip(find_chip(chip)).htp_performance_mode == default
    asked = find_runtime(htp_performance_mode="burst")
    assert asked.for_chip(find_chip(chip)).htp_performance_mode == "burst"


def test_every_performance_mode_is_taken_in_any_case():
    for mode in get_args(PerformanceMode):
        options = find_runtime(htp_performance_mode=mode.upper()).provider_options()
        assert options == {"backend_type": "htp", "htp_performance_mode": mode}


@pytest.mark.parametrize(
    ("device", "words"),
    [
        ({"transport": "shh"}, "Did you mean 'ssh'"),
        ({"transport": "ssh"}, "'host' is required"),
        ({"transport": "ssh", "host": "-oProxyCommand=x"}, "no plain name"),
        ({"transport": "ssh", "host": "a", "container": "a;b"}, "no plain name"),
        ({"transport": "ssh", "host": "a", "python": r"C:\%X%\python.exe"}, "cmd cannot quote"),
        ({"transport": "ssh", "host": "a", "python": "a\nb"}, "one line"),
        ({"transport": "local", "host": "a"}, "Unknown key 'host'"),
        ({"transport": "adb", "performance_modes": ["burst"]}, "Unknown key"),
        ({"transport": "local", "timeout": 0}, "greater than 0"),
    ],
)
def test_a_wrong_device_is_refused(device, words):
    with pytest.raises(BuildError, match=r"devices\.d") as error:
        load_config(overrides={"devices": {"d": device}})
    assert words in str(error.value)


@pytest.mark.parametrize(
    ("said", "chip"),
    [
        ("Snapdragon(R) X Elite - X1E78100 - Qualcomm(R) Oryon(TM) CPU", "x-elite"),
        ("Snapdragon(R) X 12-core X1E80100 @ 3.40 GHz", "x-elite"),
        ("Snapdragon(R) X2 Elite Extreme - X2E96100 - Qualcomm Oryon(TM) CPU", "x2-elite"),
        ("qcom,x1e80100", "x-elite"),
        ("qcom,qcm6490", "rb3-gen2"),
        ("QCS9075", "iq-9075"),
        ("SM8650", "8-gen-3"),
    ],
)
def test_chips_are_known_by_what_systems_call_them(said, chip):
    assert find_named_chips([said])[0].soc_model == find_chip(chip).soc_model


@given(st.lists(st.text()), st.text(), st.text())
def test_whatever_a_device_says_is_judged(chip, platform, version):
    facts = Facts(platform=platform, chip=chip, versions={"qairt": version})
    checks = list(
        check_readiness(facts, Target.of(find_chip("x-elite")), [], {"qairt": "2.51.0"}, False)
    )
    assert checks
    assert not any(check.evidence for check in checks)


@pytest.mark.parametrize(
    ("version", "status"),
    [("2.9.0", "failed"), ("2.50.40", "failed"), ("2.51", "passed"), ("2.100.0rc1", "passed")],
)
def test_versions_compare_as_numbers(version, status):
    facts = Facts(platform="win-arm64", chip=["Mystery"], versions={"qairt": version})
    chip, runtime = check_readiness(
        facts, Target.of(find_chip("x-elite")), [], {"qairt": "2.51.0"}, False
    )
    assert (chip.status, runtime.status) == ("not_run", status)


@pytest.mark.parametrize("code", [1002, 1008, 5000, 5005, 30010])
@pytest.mark.parametrize("form", ["Error code: {}", "err {}", "with error 0x{:x}", "Error: {}."])
def test_qnn_errors_become_advice_once(code, form):
    advised = add_advice(form.format(code), log=form.format(code))
    assert advised.count(f"QNN error {code}: ") == 1
    assert add_advice(advised) == advised


def test_other_numbers_get_no_advice():
    text = "Read 5000 bytes; error 10020; status 1002.5"
    assert add_advice(text) == text


def test_the_npus_own_sensor_gives_the_temperature(tmp_path):
    read = read_temperature_c
    assert read(tmp_path) is None
    zones = [("cpu0", "71000"), ("absent", "-273000"), ("odd", ""), ("nspss0-thermal", "55500")]
    for number, (kind, value) in enumerate(zones):
        assert read(tmp_path) == (71 if number else None)
        (zone := tmp_path / f"thermal_zone{number}").mkdir()
        (zone / "type").write_text(kind)
        (zone / "temp").write_text(value)
    assert read(tmp_path) == 55.5


@pytest.mark.parametrize(
    ("facts", "chip", "words"),
    [
        ({"skels": [68, 73, 81]}, "x-elite", "It has"),
        ({"skels": [68, 73, 81]}, "8-elite-gen-6", "no libQnnHtpV85Skel.so"),
        ({"missing_libraries": ["msvcp140.dll"]}, "x-elite", "Visual C++ Redistributable"),
        ({"missing_libraries": ["libatomic.so.1"]}, "x-elite", "libatomic1"),
        ({"platform": "ai-hub", "versions": {"qairt": "2.50"}}, "x-elite", "`qairt_version`"),
    ],
)
def test_what_a_devices_runtime_lacks_is_named(facts, chip, words):
    facts = Facts(**{"platform": "win-arm64", "versions": {"qairt": "2.51"}} | facts)
    _, runtime = check_readiness(facts, Target.of(find_chip(chip)), [], {"qairt": "2.51.0"}, False)
    assert words in runtime.detail
    assert (runtime.status == "passed") == (words == "It has")


def test_the_probe_finds_the_wheels_skels(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime_qnn-9.dist-info").mkdir()
    (tmp_path / "onnxruntime_qnn-9.dist-info/METADATA").write_text("Version: 9\n")
    (libraries := tmp_path / "onnxruntime_qnn/libs/arm64ec").mkdir(parents=True)
    for name in ("libQnnHtpV73Skel.so", "libQnnHtpV81Skel.so", "libQnnHtpV85Stub.so"):
        (libraries / name).touch()
    monkeypatch.syspath_prepend(tmp_path)
    facts = Facts(**probe(["onnxruntime-qnn"]))
    assert (facts.skels, facts.missing_libraries) == ([73, 81], [])


@pytest.mark.parametrize(
    ("chip", "platform"), [("8-elite-gen-6", "linux_aarch64"), ("8-elite", "win_arm64")]
)
def test_there_is_no_kit_whose_wheel_lacks_the_skel(chip, platform):
    entry = {"source": "onnx", "checkpoint": "owner/net", "path": "m.onnx", "chip": chip}
    config = load_config(overrides={"models": {"m": entry}})
    plan = make_plan(config.variants["m"], Pinboard(config, recording=False))
    with pytest.raises(BuildError, match=f"no Skel for {chip}"):
        plan.for_kit(platform)
    assert platform not in plan.kit_platforms  # or prune would stop at this entry
