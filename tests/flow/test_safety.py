"""No file of the user's is lost, and no byte is published unchecked, through the real rules."""

import fcntl
import os
import random
import shutil
import subprocess
import time

import numpy as np
import pytest

from npu_assets.base import files
from npu_assets.flow.integrity import IntegrityCheck
from npu_assets.flow.keys import Result
from npu_assets.flow.settings import Settings
from npu_assets.flow.statcache import StatCache
from support.board_rig import CNN, IMAGE, normal, write_cnn
from support.projects import TOY, Project, hashes, rules_in
from support.toys import write_toy

NET = {**CNN, "validation": {"emulator": False}}
MODES = ("burst", "balanced")


def configure(project, mode=MODES[0]):
    project.configure({"net": {**NET, "runtime": {"htp_performance_mode": mode}}}, release=["net"])


@pytest.fixture(scope="module")
def clean(once):
    """A project, never to be changed, that has built the release of one model and mode."""

    def project_of(seed=0, mode=MODES[0]):
        def make(folder):
            write_cnn(folder / "net.onnx", seed=seed)
            np.savez(folder / "samples.npz", image=normal(8, *IMAGE))
            configure(Project(folder), mode)
            Project(folder).build("release")

        return Project(once(f"net-{seed}-{mode}", make))

    return project_of


@pytest.fixture
def net(clean, tmp_path):
    return clean().copy(tmp_path / "project")


@pytest.mark.parametrize("place", ["assets/net", "twins/net", "link"])
def test_inputs_in_a_folder_that_is_published_are_refused(project, place):
    (project / "assets/net").mkdir(parents=True)
    (project / "link").symlink_to("assets/net")
    (project / place).mkdir(parents=True, exist_ok=True)
    write_cnn(project / place / "net.onnx")
    project.configure({"net": {**NET, "path": f"{place}/net.onnx"}})
    assert "Keep your files in another folder" in project.fail("assets/net").splitlines()[-1]
    assert (project / place / "net.onnx").exists()


def test_an_entry_may_pin_the_ranges_that_it_published(net):
    net.configure({"net": {**NET, "ranges": "assets/net/ranges.json"}})
    assert "prepare_onnx" in net.due("assets/net")


def test_an_input_replaced_after_the_start_is_never_published(net, clean):
    shutil.rmtree(net / "build")
    original, good = (net / "net.onnx").read_bytes(), hashes(net / "assets/net")
    (first,) = net.plan("assets/net")["prepare_onnx"]
    (net / first).parent.mkdir(parents=True)
    with (net / first).with_name(f".{(net / first).name}.lock").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)  # the step waits here
        build = subprocess.Popen(
            net.command("assets/net"), cwd=net.folder, stderr=subprocess.PIPE, text=True
        )
        while build.poll() is None and not list(net.folder.glob("build/.pinned/*.json")):
            time.sleep(0.05)
        write_cnn(net / "net.onnx", seed=1)
    assert "net.onnx changed while the build" in build.communicate()[1].splitlines()[-1]
    assert build.returncode and not (net / first).exists()
    (net / "net.onnx").write_bytes(original)
    net.build("assets/net", "--config", "locked=true")
    assert hashes(net / "assets/net") == good


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def alter(path):
    """In place, with the size and the modification time as before."""
    times = path.stat()
    path.write_bytes(bytes(255 - byte for byte in path.read_bytes()))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


def test_damaged_work_of_a_language_model_is_made_again(rebuilt):
    good = hashes(rebuilt / "assets/toy"), hashes(rebuilt / "dist")
    (staged,) = (rebuilt / "build/assemble").glob("toy-??????????")
    alter(staged / "part2_of_3.bin")
    truncate(staged / "tokenizer.json")
    (staged / "README.md").unlink()
    shutil.rmtree(rebuilt / "dist")
    output = rebuilt.build("dist/toy.tar")
    assert {"compile", "check_structure"} <= rules_in(output) and "is damaged" in output
    assert "quantize" not in rules_in(output)
    assert (hashes(rebuilt / "assets/toy"), hashes(rebuilt / "dist")) == good


def test_the_checksums_are_right_or_gone(net):
    net.build("dist/net.tar")
    assert (net / "dist/SHA256SUMS").exists()
    configure(net, MODES[1])
    net.build("dist/net.tar")
    assert [path.name for path in (net / "dist").iterdir()] == ["net.tar"]
    net.build("release")
    assert (net / "dist/SHA256SUMS").read_text().startswith(files.sha256(net / "dist/net.tar"))


@pytest.mark.parametrize("is_edited", [False, True])
def test_with_no_cached_work_a_manifest_is_ours_only_as_its_report_saw_it(net, is_edited):
    shutil.rmtree(net / "build")
    if is_edited:
        with (net / "assets/net/manifest.json").open("a") as manifest:
            manifest.write(" ")
    configure(net, MODES[1])
    net.build("assets/net")
    assert list(hashes(net / "assets/net~added")) == ["manifest.json"] * is_edited


def test_a_costly_result_is_trusted_at_first_and_only_ever_set_aside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files.write_json(binary := tmp_path / "build/export/a/kept/part.bin", {})
    export = Result("export", "a", "build/export/a/receipt.json", None, Settings(), ())
    for change in (list, binary.with_name("notes").touch, lambda: truncate(binary)):
        assert binary.exists()
        change()
        IntegrityCheck(StatCache(tmp_path / "hashes")).discard_damaged([export])
    assert not binary.exists() and (tmp_path / "build/export/a/damaged-1/notes").exists()


def test_touch_leaves_an_empty_file_of_the_users(net):
    (net / "dist/net.tar").write_bytes(b"")
    net.build("dist/net.tar", "--touch")
    assert (net / "dist/net.tar").exists()


def test_prune_deletes_nothing_when_in_doubt(project):
    cached = project / "cache/models--owner--toy"
    write_toy(cached / "snapshots" / ("c" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("c" * 40)
    write_toy(project / "drive/toy")
    project.configure({"hub": {**TOY, "checkpoint": "owner/toy"}})
    files.write_json(project / "more.yaml", {"models": {"own": {**TOY, "checkpoint": "drive/toy"}}})
    offline = {"HF_HUB_CACHE": str(project / "cache"), "HF_HUB_OFFLINE": "1"}
    more = ["--configfile", "more.yaml"]
    project.build("twins/hub", "twins/own", "--until", "quantize", *more, env=offline)
    work = hashes(project / "build/quantize")

    def refusal(*arguments):
        said = project.cli("prune", *arguments, succeeds=False)
        assert "Nothing was pruned" in said and hashes(project / "build/quantize") == work
        return said

    said = refusal()
    assert "own was built here" in said and "hub was built with more.yaml" in said
    for away, words in (
        ("drive", "was a folder, which is not there now"),
        ("drive/toy/model.safetensors", "has neither model.safetensors"),
        ("drive/toy/generation_config.json", "Its checkpoint is not as in npu-assets.lock"),
        ("npu-assets.lock", "has no record of its inputs"),
    ):
        (project / away).rename(project / "away")
        if away.endswith("safetensors"):  # a build that fails must not settle the doubt
            project.fail("twins/own", *more)
        assert words in refusal(*more)
        (project / "away").rename(project / away)
    project.cli("prune", *more)
    assert work and hashes(project / "build/quantize") == work


class User:
    """Does at random what people do to a project, and remembers what they made."""

    def __init__(self, project, chance):
        self.project, self.chance = project, chance
        self.seed, self.mode, self.made = 0, MODES[0], []

    def _some(self, *folders):
        paths = (path for folder in folders for path in files.members(self.project / folder))
        return self.chance.choice([path for path in paths if not self._is_mine(path)] or [None])

    def _is_mine(self, path):
        return "~added" in str(path) or path.read_bytes() in self.made

    def _write(self, path):
        self.made.append(f"mine {len(self.made)}".encode())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self.made[-1])

    def change_model(self):
        self.seed = 1 - self.seed
        write_cnn(self.project / "net.onnx", seed=self.seed)

    def change_config(self):
        self.mode = MODES[self.mode == MODES[0]]
        configure(self.project, self.mode)

    def damage_work(self):
        steps = ("prepare_onnx", "compile_onnx", "assemble_onnx", "archive", "summarize", "")
        if path := self._some(f"build/{self.chance.choice(steps)}"):
            self.chance.choice([truncate, alter, os.unlink])(path)

    def add_file(self):
        name = self.chance.choice(["notes", "deep/notes", ".hidden"])
        if not (path := self.project / "assets/net" / name).exists():
            self._write(path)

    def edit_published(self):
        if path := self._some("assets", "dist", "reports"):
            self._write(path)

    def delete_published(self):
        if path := self._some("assets", "dist", "reports"):
            path.unlink()

    def prune(self):
        said = self.project.run([*self.project.command()[:2], "npu_assets", "prune"]).stdout
        assert "Freed" in said or "Nothing was pruned" in said, said


@pytest.mark.parametrize("seed", range(int(os.environ.get("NPU_ASSETS_SEEDS", "1"))))
def test_any_history_ends_in_a_clean_builds_bytes_with_the_users_files_kept(net, clean, seed):
    user = User(net, chance := random.Random(seed))
    acts = [act for name, act in vars(User).items() if callable(act) and name[0] != "_"]
    for _ in range(6):
        for act in chance.choices([*acts, User.damage_work], k=4):
            act(user)
        net.build(target := chance.choice(["assets/net", "dist/net.tar", "release"]))
        wanted = clean(user.seed, user.mode)
        assert hashes(net / "assets/net") == hashes(wanted / "assets/net")
        for name in {"assets/net": [], "release": ["net.tar", "SHA256SUMS"]}.get(
            target, ["net.tar"]
        ):
            assert files.sha256(net / "dist" / name) == files.sha256(wanted / "dist" / name)
        kept = (path for top in ("assets", "dist", "reports") for path in files.members(net / top))
        assert set(user.made) <= {path.read_bytes() for path in kept}
