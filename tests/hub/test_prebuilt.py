"""`source: hub_prebuilt`, with Qualcomm's own tool reading manifests on disk."""

import subprocess
import zipfile
from pathlib import Path

import pytest

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.resources import ROOT
from npu_assets.config.load import load_config
from npu_assets.fetch import environments
from npu_assets.flow.pins import Pinboard
from npu_assets.flow.plans import make_plan
from npu_assets.flow.runner import call_step
from npu_assets.hub.checksums import CHECKSUMS, read_checksums
from npu_assets.hub.prebuilt import find_url
from npu_assets.hub.request import Asset
from support.hub_service import Fault, LoopbackServer
from support.projects import Project, hashes, rules_in

CHIPSET = "qualcomm-snapdragon-x-elite"
ASSET = Asset(hub_model="qwen3_4b", chipset=CHIPSET, release="0.65.0", runtime="genie")
BINARY = bytes.fromhex("0000000200000003")


@pytest.fixture(scope="session")
def tool(once):
    def make(folder):
        environments.create(lock=ROOT / "envs/export-cli.txt", output=folder / "environment")

    return once("export-cli", make) / "environment"


@pytest.fixture
def store(tool, tmp_path, here, monkeypatch):
    """The server of the archive. As the proxy too, it keeps the tool from any other host."""
    with LoopbackServer() as server:
        writer, url = (
            Path(__file__).parents[1] / "support/hub_manifests.py",
            f"{server.url}/files/a.zip",
        )
        words = [tmp_path / "manifests", "qwen3_4b", "RUNTIME_GENIE", CHIPSET, url]
        subprocess.run([environments.python_of(tool), writer, *words], check=True)
        (cache := tmp_path / "cache/qai_hub_models/cli").mkdir(parents=True)
        (cache / "published-versions.txt").write_text("0.65.0")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("QAIHM_CLI_MANIFEST_ROOT", str(tmp_path / "manifests"))
        monkeypatch.setenv("https_proxy", server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server


def publish(store, content):
    with zipfile.ZipFile("a.zip", "w") as archive:
        for name, data in content.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    store.files["a.zip"] = Path("a.zip").read_bytes()
    return files.sha256(Path("a.zip"))


def fetch(tool, **changes):
    files.remove(Path("build/download"))
    arguments = {"asset": ASSET.model_copy(update=changes), "environment": tool}
    call_step("hub.prebuilt:fetch", arguments, Path("build/download/result"))


def test_the_shipped_entry_builds_from_a_cut_download(store, tool, built, here):
    own = [*(built / "assets/toy").glob("*.bin"), *(built / "toy").glob("*.json")]
    checksum = publish(store, {f"qwen/{path.name}": path.read_bytes() for path in own})
    store.faults.append(Fault("GET", "cut"))
    project = Project(here)
    environment = Path(project.plan("assets/qwen3_4b")["environment"][0])
    environment.parent.mkdir(parents=True)
    subprocess.run(["cp", "-a", tool, environment], check=True)
    output = project.build("assets/qwen3_4b")
    assert {"download", "model_files"} <= rules_in(output)
    assert "the emulator cannot load. Only a device can confirm the result" in output
    assert [bool(request.headers.get("Range")) for request in store.requests] == [False, True]
    assert read_checksums() == {f"qwen3_4b/0.65.0/{CHIPSET}": checksum}
    ours, original = hashes(project / "assets/qwen3_4b"), hashes(built / "assets/toy")
    assert {name for name in original if ours[name] != original[name]} == {
        "README.md",
        "inference_model.json",  # it holds the entry's name
        "manifest.json",
    }
    report = project.report("qwen3_4b")
    assert report["verdict"] == "structure-only"
    assert {c["level"] for c in report["checks"] if c["status"] == "not_run"} >= {
        "twin",
        "emulator",
    }

    assert not rules_in(project.build("-n", "assets/qwen3_4b"))
    CHECKSUMS.write_text(CHECKSUMS.read_text().replace(checksum, "0" * 64))
    assert f"{checksum}, but {CHECKSUMS} records 000" in project.fail("assets/qwen3_4b")
    assert {"download", "collect", "assemble"} <= rules_in(project.build("-n", "assets/qwen3_4b"))
    assert hashes(project / "assets/qwen3_4b") == ours


def test_later_downloads_are_held_to_the_first_sound_one(store, tool):
    publish(store, {"a.bin": BINARY + b"first"})
    store.files["a.zip"] = store.files["a.zip"].replace(b"first", b"First")
    with pytest.raises(BuildError, match="Bad CRC"):
        fetch(tool)
    assert not CHECKSUMS.exists()
    first = publish(store, {"a.bin": BINARY + b"first"})
    fetch(tool)
    second = publish(store, {"a.bin": BINARY + b"second"})
    with pytest.raises(BuildError, match=f"{second}, but {CHECKSUMS} records {first}"):
        fetch(tool)
    assert read_checksums() == {ASSET.name: first}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"hub_model": "qwen9"}, "No model exists"),
        ({"chipset": "qualcomm-sa8295p"}, "Unknown chipset"),
        ({"runtime": "geniex_qairt"}, "No asset found"),
    ],
)
def test_what_is_not_published_is_named(store, tool, changes, words):
    with pytest.raises(
        BuildError, match=f"(?s)publishes no w4a16 binaries.*{words}.*source: local"
    ):
        fetch(tool, **changes)


@pytest.mark.parametrize("chip", ["x-plus", "iq-x7181", "iq-x5121"])
def test_a_chip_is_served_from_the_chipset_with_its_npu(store, tool, chip):
    config = load_config(overrides={"models": {"qwen3_4b": {"chip": chip, "hub_runtime": "genie"}}})
    asset = make_plan(config.variants["qwen3_4b"], Pinboard(config, recording=False)).asset
    assert find_url(asset, tool).endswith("/files/a.zip")


def test_manifests_out_of_reach_are_explained(store, tool, tmp_path):
    (tmp_path / "cache/qai_hub_models/cli/published-versions.txt").unlink()
    with pytest.raises(BuildError, match="Cannot read Qualcomm's list"):
        fetch(tool)


def test_a_locked_build_needs_a_recorded_checksum(project):
    assert "has no checksum" in project.fail("-n", "assets/qwen3_4b", "--config", "locked=true")


def test_phi_takes_its_config_from_hugging_face_unasked(project):
    entry = {"source": "hub_prebuilt", "hub_model": "phi_3_5_mini_instruct", "chip": "x-elite"}
    project.configure({"m": entry})
    (fetch,) = (
        line for line in project.build("-n", "assets/m").splitlines() if ":fetch '{\"repo" in line
    )
    assert '"microsoft/Phi-3.5-mini-instruct"' in fetch and '"weights": false' in fetch
