import os
from pathlib import Path

import pytest
from hypothesis import settings

from npu_assets.base import files
from support.projects import TOY, Project
from support.toys import write_toy

pytest_plugins = [
    "support.device_fixtures",
    "support.hub_fixtures",
    "support.scripted_toy",
    "support.smollm2",
]

# Tests start hundreds of short processes, and each would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["QAIHUB_CLIENT_INI"] = "/nonexistent/client.ini"  # never a developer's real account
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "opt_in(name): runs if NPU_ASSETS_OPT_IN has it, or `all`")


def pytest_itemcollected(item):
    if "samples" in item.fixturenames:
        item.add_marker(pytest.mark.opt_in("samples"))


def pytest_runtest_setup(item):
    asked = os.environ.get("NPU_ASSETS_OPT_IN", "").split(",")
    for mark in item.iter_markers("opt_in"):
        if mark.args[0] not in asked and "all" not in asked:
            pytest.skip(f"opt in with NPU_ASSETS_OPT_IN={mark.args[0]}")


@pytest.fixture(scope="session")
def samples():
    """A folder of public files from other projects, which are not ours to ship."""
    folder = os.environ.get("NPU_ASSETS_SAMPLES")
    if not folder or not Path(folder).is_dir():
        pytest.skip("NPU_ASSETS_SAMPLES names no folder of sample files")
    return Path(folder)


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """`once(name, make)`: a folder that `make(folder)` fills once for all test processes."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def folder_of(name, make):
        folder, done = root / f"once-{name}", root / f"once-{name}.done"
        with files.locked(root / f"once-{name}.lock"):
            if not done.exists():
                files.remove(folder)
                folder.mkdir()
                make(folder)
                done.touch()
        return folder

    return folder_of


@pytest.fixture(scope="session")
def built(once):
    """A project, never to be changed, that has built a toy checkpoint with the real compiler.

    It holds toy/, assets/toy (weights shared), assets/plain (not shared), twins/toy and
    dist/toy.tar.
    """

    def make(folder):
        project = Project(folder)
        write_toy(project / "toy")
        project.configure({"toy": TOY, "plain": {**TOY, "weight_sharing": False}})
        project.build("dist/toy.tar", "assets/plain", "twins/toy")

    return Project(once("built", make))


@pytest.fixture
def rebuilt(built, tmp_path):
    """A copy of `built` to change. A build in it redoes only what a test has made stale."""
    return built.copy(tmp_path / "project")


@pytest.fixture
def project(tmp_path):
    """An empty working folder."""
    return Project(tmp_path / "project")
