"""Bundles under the real Genie, on the emulator."""

import re
import shutil
import subprocess
from pathlib import Path

import onnxruntime_qnn
import pytest
import yaml

from npu_assets.base.files import read_json, write_json
from npu_assets.bundle.manifest import read_manifest, write_manifest
from npu_assets.devices.check_scripts import run_on_emulator
from npu_assets.validate.structure_level import run_structure_checks
from npu_runner.scripts import check_genie
from support.projects import TOY, hashes

QUICK = {"twin": False, "emulator": False}


def statuses(project, name):
    return {check["name"]: check["status"] for check in project.report(name)["checks"]}


def edited(project, folder, change):
    bundle = shutil.copytree(project / "assets/phone", folder / "moved")
    config = read_json(bundle / "genie_config.json")
    change(config["dialog"])
    write_json(bundle / "genie_config.json", config)
    write_manifest(bundle, read_manifest(bundle))
    return bundle


def rope(dialog):
    return dialog["engine"]["model"]["positional-encoding"]


def test_one_folder_passes_under_both_runtimes(built, phone):
    for project, name, verdict in (
        (built, "toy", "emulated-recompile"),
        (phone, "phone", "emulated"),
    ):
        found = statuses(project, name)
        names = ("agreement", "genie_agreement", "genie_config", "genie_graphs", "genie_rope")
        assert {found[name] for name in names} == {"passed"}
        page = (project / f"reports/{name}/report.html").read_text()
        assert f"<td>{verdict}</td><th>Genie</th>" in page
        assert f"<td>{verdict}</td><th>ONNX Runtime GenAI</th>" in page
    assert "in the worst of 2 contexts" in page
    model = read_manifest(phone / "assets/phone").model
    assert (model["contexts"], model["runtimes"]) == ([32, 128], ["genai", "genie", "geniex"])
    assert read_json(phone / "assets/phone/genai_config.json")["model"]["context_length"] == 128
    assert len(list((phone / "build/quantize").glob("[!.]*"))) == 1


def test_the_card_leads_with_the_runtime_that_suits_the_chip(built, phone):
    cards = ((built / "assets/toy/README.md"), (phone / "assets/phone/README.md"))
    first = [re.search("^## (.*)", card.read_text(), re.M)[1] for card in cards]
    assert first == ["With ONNX Runtime GenAI", "With Genie"]


@pytest.mark.parametrize(
    ("change", "check", "words"),
    [
        (lambda dialog: dialog["context"].update(colour=1), "genie_config", "colour"),
        (lambda dialog: dialog["context"].update(size=64), "genie_graphs", "size is 64, not 128"),
        (lambda d: d["engine"]["model"]["binary"]["ctx-bins"].pop(), "genie_graphs", "ctx-bins"),
        (lambda dialog: rope(dialog).pop("rope-scaling"), "genie_rope", "from the checkpoint's"),
        (lambda dialog: rope(dialog).update({"rope-dim": 4}), "genie_rope", "rope-dim is 4"),
    ],
)
def test_a_planted_fault_fails_the_structure_level(phone, tmp_path, change, check, words):
    failed = [
        c for c in run_structure_checks(edited(phone, tmp_path, change)) if c.status == "failed"
    ]
    also = [] if check == "genie_config" else ["geniex_contract"]  # it reads the same settings
    assert [found.name for found in failed] == [check, *also] and words in failed[0].detail


def test_a_wrong_rope_setting_gives_no_error_in_genie_but_fails_on_the_emulator(phone, tmp_path):
    bundle = edited(phone, tmp_path, lambda dialog: rope(dialog).update({"rope-theta": 10}))
    (recorded,) = (phone / "build/record").glob("[!.]*")
    (check,) = run_on_emulator(check_genie, bundle, recorded, {}, tmp_path)
    assert (check.name, check.status) == ("genie_agreement", "failed")
    assert check.metrics["mean_kl"] > 0.02


def test_a_moved_copy_gives_genais_replies_over_two_turns(phone, project):
    bundle = shutil.copytree(phone / "assets/phone", project / "it's moved")
    turns = ["--prompt", "one", "--prompt", "two", "--max-tokens", "2"]

    def replies(runtime):
        command = [*project.command()[:2], "npu_assets", "chat", bundle, "--runtime", runtime]
        return subprocess.run([*command, *turns], check=True, stdout=subprocess.PIPE).stdout

    assert replies("genie") == replies("genai")
    said = project.cli("chat", bundle, "--runtime=genie", "--prompt", "x" * 200, succeeds=False)
    assert "Genie takes 121" in said


def test_genie_refuses_a_twin_and_shared_weights_in_words(built):
    for folder, words in (("twins/toy", "has no genie_config"), ("assets/toy", "shares weights")):
        assert words in built.cli("chat", folder, "--runtime=genie", "--prompt=a", succeeds=False)


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_the_cards_program_compiles_and_answers(phone, tmp_path):
    bundle = shutil.copytree(phone / "assets/phone", tmp_path / "bundle")
    card = (bundle / "README.md").read_text()
    program, commands = re.search(r"```c\n(.*?)```.*?```sh\n(.*?)```", card, re.DOTALL).groups()
    assert '"<|bos|><|start|>user\\n" : "\\n<|start|>user\\n"' in program
    (bundle / "chat.c").write_text(program.replace("(dialog, 32)", "(dialog, 4)"))
    library = {"LIB": str(Path(onnxruntime_qnn.__file__).parent), "PATH": "/usr/bin:/bin"}
    done = subprocess.run(["sh", "-ec", commands], cwd=bundle, env=library, capture_output=True)
    assert not done.returncode, done
    asked = ["--runtime=genie", "--prompt=Where is Paris?", "--prompt=And Rome?", "--max-tokens=4"]
    command = [*phone.command()[:2], "npu_assets", "chat", bundle, *asked]
    first = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    assert len(first) > 1 and first.decode() in done.stdout.decode(errors="replace")


def test_shared_contexts_cost_no_weights_and_survive_delivery(phone, tmp_path):
    project = phone.copy(tmp_path)
    entry = {**TOY, "chip": "8-elite", "context_length": "32, 128", "validation": QUICK}
    given = {"source": "binaries", "path": "assets/all", "chip": "8-elite"}
    project.configure({"all": entry | {"runtimes": "genie"}, "given": given})
    assert "quantize" not in project.build("assets/all").split("Job stats")[1].split("total")[0]
    shipped = hashes(project / "assets/all")
    assert [name for name in shipped if name.endswith((".onnx", "genai_config.json"))] == []
    assert sorted(name for name in shipped if ".bin" in name) == [
        f"part{n}_of_3.bin" for n in (1, 2, 3)
    ]
    project.configure({"given": given | {"checkpoint": "toy", "context_length": 128}})
    project.build("assets/given")
    assert read_manifest(project / "assets/given").model["contexts"] == [32, 128]
    for name in ("genie_config.json", "part2_of_3.bin"):
        assert hashes(project / "assets/given")[name] == shipped[name]


def test_binaries_that_genie_cannot_order_go_without_unless_it_is_asked_for(built, project):
    """A binary has no checksum, so a test can give its graph another name."""
    (project / "given").mkdir()
    for path in (built / "assets/plain").glob("*.bin"):
        (project / "given" / path.name).write_bytes(path.read_bytes().replace(b"_cl64_", b"_xx64_"))
    entry = {"source": "binaries", "path": "given", "checkpoint": str(built / "toy")}
    entry |= {"chip": "x-elite", "validation": {"emulator": False}}
    project.configure({"m": entry, "asked": entry | {"runtimes": ["genai", "genie"]}})
    assert "genie_config: The bundle goes without. Genie goes by names" in project.build("assets/m")
    assert not (project / "assets/m/genie_config.json").exists()
    assert "| Not for Genie | `Genie goes by names" in (project / "assets/m/README.md").read_text()
    assert "`runtimes` asks for genie" in project.fail("assets/asked").splitlines()[-1]


def test_sampling_and_the_power_mode_reach_genie(phone, tmp_path):
    project = phone.copy(tmp_path)
    config = yaml.safe_load((project / "config/config.yaml").read_text())
    sampling = {"temperature": 0.7, "random_seed": 3, "repetition_penalty": 1.1}
    runtime = {"sampling": sampling, "htp_performance_mode": "balanced"}
    project.configure({"phone": config["models"]["phone"] | {"runtime": runtime}})
    assert "rule check_genie" not in project.build("assets/phone")
    sampler = read_json(project / "assets/phone/genie_config.json")["dialog"]["sampler"]
    assert (sampler["temp"], sampler["seed"], sampler["top-k"]) == (0.7, 3, 50)
    assert "balanced" in (project / "assets/phone/htp_backend_ext_config.json").read_text()
    project.cli(
        "chat", "assets/phone", "--runtime=genie", "--prompt=a", "--max-tokens=2", errors="replace"
    )
