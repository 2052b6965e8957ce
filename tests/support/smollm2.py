"""Projects that have built the real SmolLM2-135M, which tests share and never change."""

import pytest

from support.projects import Project


@pytest.fixture(scope="session")
def smollm2(once):
    """The README's first build, and its twin. output.txt holds what the build printed."""

    def make(folder):
        targets = "assets/smollm2_135m", "twins/smollm2_135m"
        output = Project(folder).build(*targets, cores=4, cold=True, timeout=3600)
        (folder / "output.txt").write_text(output)

    return Project(once("smollm2", make))


@pytest.fixture(scope="session")
def unshared_smollm2(smollm2, once):
    """The same entry without weight sharing, so that the emulator can load its binaries."""

    def make(folder):
        project = smollm2.copy(folder)
        unchecked = {"twin": False, "emulator": False}
        project.configure({"smollm2_135m": {"weight_sharing": False, "validation": unchecked}})
        project.build("assets/smollm2_135m", timeout=3600)

    return Project(once("unshared-smollm2", make))
