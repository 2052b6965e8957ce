import re
import subprocess

import pytest

from npu_assets.base.errors import BuildError
from npu_assets.base.resources import ROOT
from npu_assets.fetch import environments


@pytest.fixture
def lock(tmp_path):
    """The lines of the build lock that pin one small package with a command."""
    pinned = re.search(
        r"^tabulate==.*\n( +--hash.*\n)+", (ROOT / "envs/build.txt").read_text(), re.M
    )
    (tmp_path / "small.txt").write_text(pinned[0])
    return tmp_path / "small.txt"


def test_an_environment_works_after_a_move(lock, tmp_path):
    environments.create(lock=lock, output=tmp_path / "draft")
    moved = (tmp_path / "draft").rename(tmp_path / "new place")
    variables = environments.variables_for(moved)
    table = subprocess.check_output(["tabulate", "-f", "tsv"], input=b"a b\n", env=variables)
    assert table.split() == [b"a", b"b"]
    probe = [environments.python_of(moved), "-c", "import snakemake"]
    assert b"No module named" in subprocess.run(probe, env=variables, capture_output=True).stderr


def test_a_wrong_hash_is_refused(lock, tmp_path):
    lock.write_text(re.sub("sha256:.{8}", "sha256:00000000", lock.read_text()))
    with pytest.raises(BuildError, match=r"(?si)small.txt could not be installed.*hash mismatch"):
        environments.create(lock=lock, output=tmp_path / "draft")
