"""The CPU that the emulator is held to."""

import os
import subprocess
import sys

import pytest

from npu_assets.qnn import emulator


def test_a_child_gets_one_cpu_and_the_parent_gets_all_back():
    before = os.sched_getaffinity(0)
    count = [sys.executable, "-c", "import os; print(len(os.sched_getaffinity(0)))"]
    with pytest.raises(KeyError), emulator.one_cpu():
        assert subprocess.check_output(count) == b"1\n"
        raise KeyError
    assert os.sched_getaffinity(0) == before


def test_emulators_spread_over_the_cpus_before_any_two_share_one(monkeypatch):
    chosen = []
    monkeypatch.setattr(
        os, "sched_getaffinity", lambda pid: {os.getpid() + 4096, os.getpid() << 22}
    )
    monkeypatch.setattr(os, "sched_setaffinity", lambda pid, cpus: chosen.append(min(cpus)))
    with emulator.one_cpu(), emulator.one_cpu(), emulator.one_cpu():
        assert len(chosen) == 3 and chosen[0] != chosen[1]
    chosen.clear()
    for _ in range(64):  # as containers would, none of which sees another's claim
        with emulator.one_cpu():
            pass
    assert len(set(chosen[::2])) == 2


def test_a_host_that_forbids_it_still_runs_the_emulator(monkeypatch):
    def refuse(pid, cpus):
        raise PermissionError

    before = os.sched_getaffinity(0)
    monkeypatch.setattr(os, "sched_setaffinity", refuse)
    with emulator.one_cpu():
        assert os.sched_getaffinity(0) == before
