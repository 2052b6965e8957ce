"""Kits: their wheels, their runner, and the result that comes back."""

import json
import re
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.resources import ROOT
from npu_assets.config.devices import KIT_PLATFORMS, KIT_PYTHONS
from npu_assets.devices.kit import download_wheels, write_kit
from support.device_rig import failures

PYTHON = "{}.{}".format(*sys.version_info)
KIT = {"transport": "kit", "result": "kit/result.json", "emulator": True}
USES_WHEEL = "import packed; yield judge('ok', [], packed.WORD, evidence=True)"


def write_wheel(folder, platform):
    folder.mkdir(exist_ok=True)
    path = folder / f"packed-1.0-py3-none-{platform}.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("packed.py", f"WORD = 'from {platform}'")
        info = "packed-1.0.dist-info"
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: packed\nVersion: 1.0\n")
        wheel.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nTag: py3-none-{platform}\n")
    return path


@pytest.fixture
def changes(script):
    return script(USES_WHEEL) | {"packages": ["packed"]}


@pytest.fixture
def run_kit(job, changes, tmp_path):
    """Runs a kit for this very host, with no installed package in reach."""
    write_kit(
        **job | changes,
        platform=sysconfig.get_platform().replace("-", "_"),
        pythons=[PYTHON],
        wheels=[write_wheel(tmp_path / "wheels", "any").parent],
        output=tmp_path / "kit",
    )
    site = tmp_path / "bare"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", site], check=True)
    command = [site / "bin/python", tmp_path / "kit/run_kit.py"]
    return lambda *flags: subprocess.run([*command, *flags], capture_output=True, text=True)


def test_a_kit_runs_on_its_own_wheels(run_kit, validate, changes):
    assert "There is no result at kit/result.json" in failures(validate(KIT, **changes))["reach"]
    assert "ok: from any" in run_kit("--emulator").stdout
    result = validate(KIT, **changes)
    assert result["verdict"] == "emulated"
    assert result["facts"]["versions"]["packed"] == "1.0"


def test_a_result_counts_only_for_what_was_run(run_kit, validate, changes, tmp_path):
    run_kit("--emulator")
    as_device = KIT | {"emulator": False}
    assert "from an emulator" in failures(validate(as_device, **changes))["reach"]
    stricter = validate(KIT, **changes, settings={"max_kl": 0.001})
    assert "for another bundle, or for other checks" in failures(stricter)["run"]
    run_kit()
    assert "no Snapdragon NPU" in failures(validate(as_device, **changes))["npu"]
    for text, words in (("{", "not valid JSON"), (json.dumps({"format_version": 2}), "Upgrade")):
        (tmp_path / "kit/result.json").write_text(text)
        assert words in failures(validate(KIT, **changes))["reach"]


def test_a_damaged_kit_does_not_run(run_kit, tmp_path):
    (tmp_path / "kit/bundle/tokenizer.json").unlink()
    ran = run_kit("--emulator")
    assert (ran.returncode, "tokenizer.json is missing or damaged" in ran.stderr) == (1, True)
    assert not (tmp_path / "kit/result.json").exists()


def test_pip_takes_the_devices_wheel_and_holds_it_to_its_hash(tmp_path, monkeypatch):
    tags = ("win_arm64", "manylinux_2_34_aarch64", "manylinux_2_34_x86_64")
    wheels = [write_wheel(tmp_path / "index", tag) for tag in tags]
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "index"))
    lock = tmp_path / "lock.txt"
    lock.write_text(f"packed==1.0 --hash=sha256:{files.sha256(wheels[1])}")
    download_wheels(lock=lock, platform="linux_aarch64", python="3.12", output=tmp_path / "got")
    assert [path.name for path in (tmp_path / "got").iterdir()] == [wheels[1].name]
    with pytest.raises(BuildError, match="pip could not download"):
        download_wheels(lock=lock, platform="win_arm64", python="3.12", output=tmp_path / "bad")


def pins(name):
    return dict(re.findall(r"^(\S+)==(\S+)", (ROOT / "envs" / name).read_text(), re.MULTILINE))


@pytest.mark.parametrize("platform", KIT_PLATFORMS)
def test_devices_get_the_runtime_that_built_the_bundle(platform):
    device, build = pins(f"device-{platform}.txt"), pins("build.txt")
    for package in ("onnxruntime", "onnxruntime-qnn", "onnxruntime-genai"):
        assert device[package] == build[package]


@pytest.mark.opt_in("kits")
@pytest.mark.parametrize("python", KIT_PYTHONS)
@pytest.mark.parametrize("platform", KIT_PLATFORMS)
def test_every_locked_wheel_exists(platform, python, tmp_path):
    lock = ROOT / "envs" / f"device-{platform}.txt"
    download_wheels(lock=lock, platform=platform, python=python, output=tmp_path)
    assert len(list(tmp_path.glob("*.whl"))) == len(pins(lock.name))
