import pytest

from support import board_rig as rig
from support.projects import Project


@pytest.fixture(scope="session")
def litert(once):
    """LiteRT's packages, installed as the workflow does it."""

    def install(folder):
        never_fetched = {"checkpoint": "owner/net", "revision": "c" * 40, "calibration": None}
        Project(folder).configure({"lite": rig.LITE | never_fetched})
        Project(folder).build("assets/lite", "--until", "environment")

    return next(once("litert", install).glob("build/environment/litert-*"))


@pytest.fixture(scope="session")
def boards(once, litert):
    """A project, never to be changed, in which Snakemake has built assets/cnn and assets/lite."""

    def make(folder):
        rig.write_inputs(folder, litert)
        Project(folder).configure({"cnn": rig.CNN, "lite": rig.LITE})
        Project(folder).build("assets/cnn", "assets/lite")

    return Project(once("boards", make))


@pytest.fixture
def bench(tmp_path, litert):
    (folder := tmp_path / "a bench").mkdir()
    rig.write_inputs(folder, litert)
    return rig.Bench(folder)
