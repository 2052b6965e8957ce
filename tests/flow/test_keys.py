"""Which rules a change makes due, and what the lock file holds an entry to."""

import json
import os
import re
import shutil
from importlib import metadata

import pytest

from support.projects import TOY, copy_of_the_workflow, rules_in
from support.toys import write_toy

HEAVY = {"quantize", "write_graphs", "gather", "check_twin", "check_emulator"}
PUBLISHING = {"gate", "publish", "assets"}  # always due in a copy of a project
REASSEMBLY = {"assemble", "check_structure", "estimate_speed", "summarize", "page", *PUBLISHING}


@pytest.mark.parametrize(
    ("change", "redone"),
    [
        ({"runtime": {"htp_performance_mode": "balanced", "sampling": {"top_k": 5}}}, set()),
        ({"validation": {"max_kl": 0.01}}, {"check_twin"}),
        ({"chip": "8-gen-3"}, {"gather", "check_emulator"}),
        ({"prompt_window": 16}, HEAVY - {"quantize"}),
        ({"calibration": "toy/config.json"}, HEAVY),
    ],
)
def test_a_setting_redoes_only_what_depends_on_it(rebuilt, change, redone):
    shutil.rmtree(rebuilt / ".snakemake")
    rebuilt.configure({"toy": {**TOY, **change}})
    due = rebuilt.due("assets/toy")
    assert due & HEAVY == redone and "summarize" in due


def test_a_runtime_setting_that_can_change_the_numbers_is_emulated(rebuilt):
    rebuilt.configure({"plain": {**TOY, "weight_sharing": False, "runtime": {"low_memory": True}}})
    assert rebuilt.due("assets/plain") & HEAVY == {"check_emulator"}


def test_a_checkpoints_readme_only_rewrites_the_card(rebuilt):
    (rebuilt / "toy/README.md").write_text("---\nlicense: mit\n---\n")
    assert rules_in(rebuilt.build("assets/toy")) == REASSEMBLY
    assert "mit" in (rebuilt / "assets/toy/README.md").read_text()


def test_an_input_counts_by_content_not_by_name_or_time(rebuilt):
    moved = (rebuilt / "toy").rename(rebuilt / "moved {here}")
    rebuilt.configure({"toy": {**TOY, "checkpoint": moved.name}})
    assert rebuilt.due("assets/toy") == REASSEMBLY  # the manifest names the folder
    weights = moved / "model.safetensors"
    times = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-1] + b"!")
    os.utime(weights, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert "quantize" in rebuilt.due("assets/toy")


@pytest.mark.parametrize(
    ("file", "old", "new", "redone"),
    [
        ("base/files.py", "never leaves half of one", "leaves whole ones", set()),
        ("config/chips.yaml", "\nx-elite:", "\n# A remark.\nx-elite:", set()),
        ("quantize/quantizer.py", '"Quantising"', '"Rounding"', HEAVY),
        ("runtimes/card.README.md.j2", "Licence", "Terms", {"check_emulator"}),
        ("../npu_runner/agent.py", "\nimport json", "\n# A remark.\nimport json", set()),
        ("report/page.css", "{", "{ top: 0;", set()),
    ],
)
def test_code_counts_where_it_can_change_a_result(rebuilt, tmp_path, file, old, new, redone):
    ours = copy_of_the_workflow(tmp_path / "edited")
    edited = ours / "workflow/npu_assets" / file
    text = edited.read_text()
    assert old in text
    edited.write_text(text.replace(old, new, 1))
    command = rebuilt.command("assets/toy", "-n", repository=ours)
    due = rules_in(rebuilt.run(command, {"PYTHONPATH": str(ours / "workflow")}).stdout)
    assert due & HEAVY == redone
    if file.startswith("report/"):
        assert due - PUBLISHING == {"estimate_speed", "summarize", "page"}
    elif not redone:
        assert due == PUBLISHING


def test_a_shard_counts_whatever_its_name(project):
    toy = write_toy(project / "toy", shards=2)
    index = toy / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model-00002", "other-00002"))
    shard = next(toy.glob("model-00002*")).rename(toy / "other-00002-of-00002.safetensors")
    project.configure({"toy": TOY})
    before = project.plan("twins/toy")["quantize"]
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    assert project.plan("twins/toy")["quantize"] != before


def test_a_new_compiler_recompiles_but_does_not_quantise_again(rebuilt, tmp_path):
    (newer := tmp_path / "onnxruntime_qnn-99.dist-info").mkdir()
    (newer / "METADATA").write_text("Name: onnxruntime-qnn\nVersion: 99\n")
    assert metadata.version("onnxruntime-qnn") != "99"
    shutil.rmtree(rebuilt / ".snakemake")
    due = rebuilt.due("assets/toy", env={"PYTHONPATH": str(tmp_path)})
    assert {"compile", "check_emulator"} <= due and not due & {"quantize", "write_graphs"}


def test_a_new_genai_checks_again_but_does_not_quantise_again(rebuilt, tmp_path):
    (newer := tmp_path / "onnxruntime_genai-99.dist-info").mkdir()
    (newer / "METADATA").write_text("Name: onnxruntime-genai\nVersion: 99\n")
    due = rebuilt.due("assets/toy", env={"PYTHONPATH": str(tmp_path)})
    assert {"bundle_tokenizer", "check_twin"} <= due
    assert not due & {"calibration_tokens", "quantize", "write_graphs", "compile"}


def test_chips_share_all_but_compilation_and_what_follows(project):
    write_toy(project / "toy")
    project.configure({"toy": {**TOY, "chip": ["x-elite", "8-gen-3"]}})
    plan = project.plan("assets/toy")
    assert [len(plan[rule]) for rule in ("quantize", "twin", "check_twin", "gather")] == [
        1,
        1,
        1,
        4,
    ]
    assert {path.name for path in project.folder.iterdir()} <= {"toy", "config", ".snakemake"}


def test_paths_can_be_read_and_slow_rules_are_timed(built):
    part = "toy-w8a16-ctx64-window8-x-elite-*"
    for pattern in (
        f"build/compile/{part}/part2_of_3",
        f"logs/compile/{part}.part2_of_3.tsv",
    ):
        assert len(list(built.folder.glob(pattern))) == 1
    names = [path.name for top in ("build", "logs") for path in (built / top).glob("[!.]*/[!.]*")]
    assert all(re.match("toy-|plain-", name) for name in names)


def test_the_lock_holds_inputs_until_it_is_told_otherwise(project):
    write_toy(project / "toy")
    (project / "text.txt").write_text("some words")
    project.configure({"toy": {**TOY, "calibration": "text.txt"}}, locked=True)
    project.cli("lock", "toy")
    project.build("-n", "assets/toy")
    (project / "text.txt").write_text("other words")
    assert "calibration does not match npu-assets.lock" in project.fail("assets/toy")
    project.cli("lock")
    project.build("-n", "assets/toy")


def test_the_lock_pins_a_branch_until_it_is_updated(project, hugging_face):
    def locked(*flags):
        project.cli("lock", "toy", *flags)
        lock = json.loads((project / "npu-assets.lock").read_text())
        return lock["models"]["toy"]["revisions"], project.plan("assets/toy")["quantize"]

    project.configure({"toy": {**TOY, "checkpoint": "owner/open"}})
    first = locked()
    assert first[0] == {"owner/open@main": hugging_face.commit}
    hugging_face.commit = "b" * 40
    assert locked() == first
    revisions, quantized = locked("--update")
    assert revisions == {"owner/open@main": "b" * 40} and quantized != first[1]
