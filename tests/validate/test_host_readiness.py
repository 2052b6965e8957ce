from dataclasses import replace

import pytest

from npu_assets.validate.host_readiness import Host, assess, find_crlf_files

GOOD = Host("x86_64", (2, 39), (3, 12), False, 16 * 10**9, 10**11, "ext4", True, ())


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"glibc": (2, 31)}, "problem", "needs 2.35"),
        ({"glibc": None}, "problem", "needs 2.35"),
        ({"has_libatomic": False}, "problem", "install libatomic1"),
        ({"python": (3, 14)}, "problem", "Use 3.11"),
        ({"machine": "aarch64"}, "warning", "Not known"),
        ({"machine": "riscv64"}, "problem", "no compiler"),
        ({"memory": 8 * 10**9, "wsl": True}, "warning", ".wslconfig"),
        ({"memory": 2 * 10**9}, "problem", "any build needs"),
        ({"free_disk": 10**9}, "problem", "prune"),
        ({"wsl": True, "file_system": "9p"}, "warning", "Windows drive"),
        ({"hard_links": False, "file_system": "exfat"}, "warning", "no hard links"),
        ({"hard_links": None}, "problem", "cannot be written"),
        ({"crlf_files": ("scripts/run",)}, "problem", "scripts/run has CRLF"),
    ],
)
def test_each_fault_of_a_host_is_named_alone(change, status, words):
    (finding,) = (found for found in assess(replace(GOOD, **change)) if found.status != "ok")
    assert finding.status == status and words in finding.detail


def test_crlf_is_found(tmp_path):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts/run").write_bytes(b"#!/bin/sh\r\n")
    (tmp_path / "Snakefile").write_bytes(b"include: 'x'\n")
    assert find_crlf_files(tmp_path) == ("scripts/run",)


def test_doctor_tries_the_compiler_and_the_named_entries(project):
    project.configure({"mine": {"source": "local", "checkpoint": "./absent", "chip": "x-elite"}})
    lines = project.cli("doctor", "smollm2_135m", "mine", succeeds=False).splitlines()
    assert any(line.startswith("ok") and "compiles a test graph" in line for line in lines)
    assert any(line.startswith("ok") and "smollm2_135m" in line for line in lines)
    assert any(line.startswith("problem") and "'absent'" in line for line in lines)
    assert not (project / "build").exists()
