"""Fixtures for the check on a device."""

import json
import os
from pathlib import Path

import pytest
from pydantic import TypeAdapter

from npu_assets.config.chips import find_chip
from npu_assets.config.devices import AnyDevice
from npu_assets.devices import graph_chain
from npu_assets.devices.check import check
from npu_assets.devices.check_scripts import SCRIPTS
from support import device_rig


@pytest.fixture(autouse=True)
def own_locks(tmp_path, monkeypatch):
    """A device is locked through a file in the cache. The other caches stay where they are."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    for name, folder in (
        ("UV_CACHE_DIR", "uv"),
        ("HF_HOME", "huggingface"),
        ("PIP_CACHE_DIR", "pip"),
    ):
        monkeypatch.setenv(name, os.environ.get(name) or str(cache / folder))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "locks"))


@pytest.fixture(scope="session")
def job(built, once):
    """What the workflow would send to a device for assets/plain."""
    bundle = built / "assets/plain"

    def record(folder):
        graph_chain.record(
            bundle=bundle, twin=built / "twins/toy", min_sqnr_db=20, output=folder / "replay"
        )

    names = ("check_llm.py", "check_replay.py")
    return {
        "bundle": bundle,
        "recorded": next((built / "build/record").glob("*/logits.npy")).parent,
        "replay": once("replay", record) / "replay",
        "scripts": [SCRIPTS / name for name in names],
        "settings": {"max_kl": 0.02},
        "packages": ["onnxruntime", "onnxruntime-qnn", "onnxruntime-genai"],
        "performance_modes": ["burst"],
    }


@pytest.fixture
def validate(job, tmp_path, monkeypatch):
    """`validate(device, **changes to the job)`: the check_device step's result."""
    monkeypatch.chdir(tmp_path)

    def run(device, sdk=None, output=tmp_path / "result.json", **changes):
        if device["transport"] in ("local", "ssh"):
            device = {"folder": str(tmp_path / "far"), **device}
        device = TypeAdapter(AnyDevice).validate_python(device)
        chip = find_chip("x-elite")
        check(name="d", device=device, chip=chip, sdk=sdk, output=output, **job | changes)
        return json.loads(output.read_text())

    return run


@pytest.fixture
def script(job, tmp_path):
    """`script(body)`: changes to the job, so that it runs `body` as the generator `checks(job)`."""

    def write(body="yield judge('ok', [], 'Fine.', evidence=True)"):
        path = tmp_path / "check_own.py"
        path.write_text(
            "import os, sys, time\nfrom npu_runner.checks.harness import main\n"
            "from npu_runner.results import judge\n"
            f"def checks(job):\n    {body}\nsys.exit(main(checks))\n"
        )
        return {"scripts": [path, *job["scripts"][1:]], "replay": None}

    return write


@pytest.fixture(scope="session")
def board(tmp_path_factory):
    """The settings of an emulator behind a real sshd."""
    if not device_rig.SSHD:
        pytest.skip("sshd is not installed (Debian: openssh-server)")
    with device_rig.sshd(tmp_path_factory.mktemp("sshd")) as settings:
        yield settings


@pytest.fixture(params=["local", "ssh"])
def connected(request):
    if request.param == "ssh":
        return request.getfixturevalue("board")
    return {"transport": "local", "emulator": True}
