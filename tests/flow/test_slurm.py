"""The Slurm profile, against Debian's Slurm on a private loopback network."""

import os
import shutil

import pytest

from support.projects import REPOSITORY, TOY, hashes, install
from support.toys import write_toy

PRIVATE = ["unshare", "--net", "--mount", "--uts", "--pid", "--mount-proc", "--kill-child"]


@pytest.mark.opt_in("slurm")
def test_a_cluster_builds_the_same_bytes(built, project, tmp_path):
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "munged", "ip"))):
        pytest.skip("needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2")
    program = install(tmp_path / "environment", f"{REPOSITORY}[slurm]")
    write_toy(project / "toy")
    project.configure({"toy": TOY})
    cluster = [*PRIVATE, "sh", REPOSITORY / "tests/support/slurm_cluster.sh", tmp_path / "slurm"]
    build = [program, "build", "toy", "--profile", "slurm", "--slurm-no-account"]
    polling = ["--slurm-status-command=squeue", "--slurm-init-seconds-before-status-checks=2"]
    result = project.run([*cluster, *build, *polling], timeout=1800)
    assert result.returncode == 0, result.stdout
    assert "toy: verdict emulated-recompile" in result.stdout
    assert hashes(project / "assets/toy") == hashes(built / "assets/toy")
    assert (tmp_path / "slurm/completed.txt").read_text().count("JobState=COMPLETED") >= 10
