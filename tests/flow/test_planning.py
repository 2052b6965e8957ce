"""Which steps a change makes stale, and what the lock file holds them to."""

import json
import os
import re
from pathlib import Path

import pytest

from npu_assets.base.errors import BuildError
from npu_assets.cli import main
from npu_assets.config.load import load_config
from npu_assets.fetch import huggingface
from npu_assets.flow import fingerprint
from npu_assets.flow.planner import Planner
from npu_assets.flow.targets import Targets
from support.projects import REPOSITORY, TOY
from support.toys import write_toy

HEAVY = {"quantize", "write_graphs", "compile"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_toy(tmp_path / "toy")
    Path("text.txt").write_text("some words")


def plan(executing=False, locked=False, **changes):
    config = load_config(overrides={"models": {"toy": {**TOY, **changes}}, "locked": locked})
    targets = Targets(Planner(config, executing=executing))
    last = [targets.find(v, f"assets/{v.name}") for v in config.select("toy")]
    return {step.key: step.rule for end in last for step in end.upstream()}


def stale(before, after):
    return {rule for key, rule in after.items() if key not in before}


@pytest.mark.parametrize(
    ("change", "redone", "also"),
    [
        ({"runtime": {"htp_performance_mode": "balanced"}}, set(), "genai_config"),
        ({"validation": {"max_kl": 0.01}}, set(), "check_twin"),
        ({"chip": "8-gen-3"}, {"compile"}, "assemble"),
        ({"prompt_window": 16}, {"write_graphs", "compile"}, "twin"),
        ({"calibration": "text.txt"}, HEAVY, "twin"),
    ],
)
def test_a_setting_redoes_only_what_depends_on_it(change, redone, also):
    rules = stale(plan(), plan(**change))
    assert rules & HEAVY == redone and also in rules


def test_an_input_counts_by_content_not_by_name_or_time():
    before = plan(calibration="text.txt")
    Path("text.txt").rename("moved.txt")
    assert plan(calibration="moved.txt") == before
    times = Path("moved.txt").stat()
    Path("moved.txt").write_text("some wordz")
    os.utime("moved.txt", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert "quantize" in stale(before, plan(calibration="moved.txt"))


def test_a_new_compiler_recompiles_but_does_not_quantise_again(monkeypatch):
    before, real = plan(), fingerprint.metadata.version
    monkeypatch.setattr(
        fingerprint.metadata, "version", lambda name: "99" if "qnn" in name else real(name)
    )
    assert stale(before, plan()) & {"write_graphs", "compile"} >= {"compile"}


def test_chips_share_all_but_compilation_and_what_follows():
    one, two = plan(), plan(chip=["x-elite", "8-gen-3"])
    count = lambda steps, rule: list(steps.values()).count(rule)  # noqa: E731
    for rule in ("calibration_tokens", "quantize", "twin", "check_twin"):
        assert count(two, rule) == 1
    assert count(two, "compile") == 2 * count(one, "compile")


def test_a_dry_plan_writes_nothing():
    plan(calibration="text.txt")
    assert sorted(os.listdir()) == ["text.txt", "toy"]  # noqa: PTH208


def test_the_lock_holds_inputs_until_it_is_told_otherwise(tmp_path, capsys):
    plan(executing=True, calibration="text.txt")
    plan(locked=True, calibration="text.txt")
    Path("text.txt").write_text("other words")
    with pytest.raises(BuildError, match=r"calibration does not match npu-assets\.lock"):
        plan(locked=True, calibration="text.txt")
    entry = {**TOY, "calibration": "text.txt"}
    Path("c.yaml").write_text(json.dumps({"models": {"toy": entry}, "locked": True}))
    assert main(["lock", "--configfile", "c.yaml"]) == 0
    assert plan(locked=True, calibration="text.txt")


def test_the_lock_pins_a_branch_until_it_is_updated(monkeypatch):
    def pinned():
        return json.loads(Path("npu-assets.lock").read_text())["models"]["toy"]["revisions"]

    monkeypatch.setattr(huggingface, "resolve_commit", lambda *_: "a" * 40)
    first = plan(executing=True, checkpoint="owner/model")
    monkeypatch.setattr(huggingface, "resolve_commit", lambda *_: "b" * 40)
    assert plan(executing=True, checkpoint="owner/model") == first
    assert pinned() == {"owner/model@main": "a" * 40}
    Path("c.yaml").write_text(json.dumps({"models": {"toy": {**TOY, "checkpoint": "owner/model"}}}))
    assert main(["lock", "toy", "--update", "--configfile", "c.yaml"]) == 0
    assert pinned() == {"owner/model@main": "b" * 40}
    assert {"fetch", "quantize"} <= stale(first, plan(checkpoint="owner/model"))


def test_every_step_rule_declares_threads_memory_and_a_log():
    text = "".join(path.read_text() for path in (REPOSITORY / "rules").glob("*.smk"))
    rules = [rule for rule in re.split(r"\n(?=rule |checkpoint )", text) if " STEP" in rule]
    assert len(rules) > 20
    for rule in rules:
        assert all(word in rule for word in ("threads:", "mem_mb=", "log:")), rule
