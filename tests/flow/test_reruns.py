"""What the real workflow reruns, and what it leaves when it fails."""

import fcntl
import os
import random
import shutil

from npu_assets.base import files
from support.projects import REPOSITORY, TOY, hashes, rules_in

NOTHING = "Nothing to be done"
BALANCED = {**TOY, "runtime": {"htp_performance_mode": "balanced"}}


def test_a_repeat_does_nothing_even_without_snakemakes_records_and_the_logs(rebuilt):
    shutil.rmtree(rebuilt / ".snakemake")
    shutil.rmtree(rebuilt / "logs")
    assert rules_in(rebuilt.build("assets/toy")) == {"gate", "publish", "assets"}  # it is a copy
    output = rebuilt.build("assets/toy/")
    assert NOTHING in output and "toy: verdict emulated-recompile" in output
    assert "reports/toy/report.html" in output and "The bundle is assets/toy." in output


def test_touch_makes_good_scrambled_file_times_and_gives_no_verdict(rebuilt):
    shuffle = random.Random(0)
    for path in (rebuilt / "build").rglob("*"):
        moment = 1.7e9 + shuffle.random() * 1e6
        os.utime(path, (moment, moment))
    (rebuilt / "assets/toy/tokenizer.json").write_text("damaged")
    shutil.rmtree(rebuilt / "assets/plain")
    output = rebuilt.build("assets/toy", "assets/plain", "--touch", brief=True)
    assert "verdict" not in output and len(output.splitlines()) < 10
    assert "nothing was built or checked" in output.splitlines()[-1]
    assert not (rebuilt / "assets/plain").exists()
    assert rules_in(rebuilt.build("assets/toy")) == {"gate", "publish", "assets"}
    assert (rebuilt / "assets/toy/tokenizer.json").read_text() != "damaged"


def test_a_forced_rerun_of_an_early_step_does_not_hide_a_later_change(rebuilt):
    rebuilt.configure({"toy": {**BALANCED, "validation": {"twin": False, "emulator": False}}})
    assert "wrap" in rules_in(rebuilt.build("assets/toy", "--forcerun", "wrap"))
    assert "balanced" in (rebuilt / "assets/toy/genai_config.json").read_text()


def test_a_new_prompt_window_does_not_quantise_again(rebuilt):
    rebuilt.configure({"toy": {**TOY, "prompt_window": 4}})
    rules = rules_in(rebuilt.build("twins/toy"))
    assert "write_graphs" in rules and not rules & {"calibration_tokens", "quantize"}


def test_damage_to_a_published_bundle_is_mended_from_unharmed_work(rebuilt):
    rebuilt.build("assets/toy")
    good = hashes(rebuilt / "assets/toy")
    binary = rebuilt / "assets/toy/part2_of_3.bin"
    times = binary.stat()
    with binary.open("r+b") as file:
        file.write(b"edited in place")
    os.utime(binary, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert rules_in(rebuilt.build("assets/toy")) == {"publish", "assets"}
    assert hashes(rebuilt / "assets/toy") == good
    (rebuilt / "assets/toy/tokenizer.json").unlink()
    (rebuilt / "assets/toy/mine.py").write_text("my work")
    assert "it is now assets/toy~added/mine.py" in rebuilt.build("./assets/toy")
    assert (rebuilt / "assets/toy~added/mine.py").read_text() == "my work"
    assert hashes(rebuilt / "assets/toy") == good


def test_runtime_settings_recompile_nothing_and_prune_drops_the_old_work(rebuilt):
    first = hashes(rebuilt / "assets/toy")
    rebuilt.configure({"toy": BALANCED})
    output = rebuilt.build("assets/toy")
    assert not rules_in(output) & {"quantize", "compile", "inspect", "check_twin", "check_emulator"}
    assert "Provided resources: mem_mb=" in output
    assert "balanced" in (rebuilt / "assets/toy/genai_config.json").read_text()

    rebuilt.configure({"toy": TOY})
    assert "assemble" not in rules_in(rebuilt.build("assets/toy"))
    assert hashes(rebuilt / "assets/toy") == first

    export = rebuilt / "build/export/llama-x-elite-0123456789"
    export.mkdir(parents=True)
    (mine := rebuilt / "logs/train/run-1703581234.log").parent.mkdir()
    mine.touch()
    staged = set((rebuilt / "build/assemble").glob("[!.]*"))
    assert "plain was built here but is not in the config" in rebuilt.cli("prune", succeeds=False)
    assert "build/assemble/" in rebuilt.cli("prune", "--dry-run", "--force")
    assert set((rebuilt / "build/assemble").glob("[!.]*")) == staged
    rebuilt.cli("prune", "--force")
    assert set((rebuilt / "build/assemble").glob("[!.]*")) < staged and export.exists()
    rebuilt.cli("prune", "--exports")
    assert not export.exists() and mine.exists()
    assert NOTHING in rebuilt.build("assets/toy")

    shutil.rmtree(rebuilt / "toy")
    assert "Nothing was pruned" in rebuilt.cli("prune", succeeds=False)


def test_a_failed_build_keeps_the_last_bundle_and_never_calls_it_current(rebuilt):
    good = hashes(rebuilt / "assets/toy")
    weights = rebuilt / "toy/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000])
    for _ in range(2):
        last_lines = rebuilt.fail("assets/toy").splitlines()[-2:]
        assert "verdict failed" in last_lines[0] and "model.safetensors" in last_lines[1]
        assert rebuilt.report("toy")["verdict"] == "failed"
        assert hashes(rebuilt / "assets/toy") == good


def test_a_failed_check_publishes_the_report_and_no_bundle(rebuilt):
    good = hashes(rebuilt / "assets/toy")
    rebuilt.configure(
        {"toy": {**BALANCED, "validation": {"emulator": False, "require": "emulated"}}}
    )
    assert "validation.require asks for 'emulated'" in rebuilt.fail("dist/toy.tar")
    statuses = {check["name"]: check["status"] for check in rebuilt.report("toy")["checks"]}
    assert statuses["required_evidence"] == "failed" and statuses["emulator"] == "not_run"
    assert hashes(rebuilt / "assets/toy") == good

    rebuilt.configure({"toy": TOY})
    rebuilt.build("assets/toy")
    report = rebuilt.report("toy")
    assert report["verdict"] == "emulated-recompile"
    assert report["manifest_sha256"] == files.sha256(rebuilt / "assets/toy/manifest.json")


def test_a_second_run_is_refused_while_one_is_going(rebuilt):
    with (rebuilt / "build/.lock").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "Another build is running" in rebuilt.fail("assets/toy")
        assert "Another build is running" in rebuilt.cli("prune", succeeds=False)


def test_faults_of_the_config_stop_before_any_job(project):
    project.configure({"toy": {**TOY, "chip": "rb3-gen2", "weight_sharing": True}})
    output = project.fail("assets/toy")
    assert "config/config.yaml:" in output and "no weight sharing" in output
    project.configure({})
    assert "\nassets/smollm2_135m\n" in project.cli("build")
    assert "Did you mean 'smollm2_135m'" in project.fail("assets/smolm2_135")
    (project / "more.yaml").write_text("models:\n  a: {}\n  a: {}\n")
    assert "more.yaml:3: Duplicate key" in project.fail("assets/a", "--configfile", "more.yaml")
    assert not list((project / "build").glob("*/*"))


def test_a_config_that_snakemake_cannot_read_reaches_our_reader(project):
    entry = "models: {mine: {source: local, checkpoint: owner/model, chip: X-ELITE}}\r\n"
    (project / "it's $(mine).yaml").write_text(entry, encoding="utf-16")
    arguments = ["-n", "--configfile", project / "it's $(mine).yaml"]
    assert "fetch" in rules_in(project.cli("build", "mine", *arguments))
    script = [REPOSITORY / "scripts/run", "snakemake", "assets/mine", "-d", project.folder]
    output = type(project)(REPOSITORY).run([*script, *arguments]).stdout
    assert "fetch" in rules_in(output), output
