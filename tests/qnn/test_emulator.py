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
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {os.getpid() + 4096, 1 << 30})
    monkeypatch.setattr(os, "sched_setaffinity", lambda pid, cpus: chosen.append(min(cpus)))
    with emulator.one_cpu(), emulator.one_cpu(), emulator.one_cpu():
        assert chosen == [os.getpid() + 4096, 1 << 30, os.getpid() + 4096]
    with emulator.one_cpu():
        assert chosen[-1] == chosen[0]
