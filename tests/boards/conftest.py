import contextlib

import pytest

from npu_assets.config.load import load_config
from npu_assets.flow.environment import plan_environment
from npu_assets.flow.planner import Planner
from support import board_rig as rig
from support.projects import Project


@pytest.fixture(scope="session")
def litert(once):
    """LiteRT's packages, installed as the workflow does it."""

    def install(folder):
        with contextlib.chdir(folder):
            rig.run_step(plan_environment(Planner(load_config(), executing=False), "litert"))

    return next(once("litert", install).glob("build/environment/[0-9a-f]*"))


@pytest.fixture(scope="session")
def boards(once, litert):
    """A project, never to be changed, in which Snakemake has built assets/cnn and assets/lite."""

    def make(folder):
        rig.write_inputs(folder, litert)
        Project(folder).configure({"cnn": rig.CNN, "lite": rig.LITE})
        Project(folder).build("assets/cnn", "assets/lite")

    return Project(once("boards", make))


@pytest.fixture
def bench(tmp_path, litert, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "locks"))
    (folder := tmp_path / "a bench").mkdir()
    rig.write_inputs(folder, litert)
    return rig.Bench(folder)
