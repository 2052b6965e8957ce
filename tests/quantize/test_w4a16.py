import json

from support.projects import TOY, rules_in
from support.toys import write_toy

ENTRY = {**TOY, "precision": "w4a16", "validation": {"depth": "brief"}}


def test_a_four_bit_bundle_is_published_after_a_brief_validation(project):
    write_toy(project / "toy", "qwen3", hidden_size=256, intermediate_size=1024)
    project.configure({"toy": {**ENTRY, "layers_per_part": 1, "bits": 4.4, "head_bits": 4}})
    output = project.build("assets/toy")
    assert "check_emulator" not in rules_in(output)
    assert "validation.depth is brief" in output
    report = project.report("toy")
    passed = {check["name"] for check in report["checks"] if check["status"] == "passed"}
    assert report["verdict"] == "twin"
    last = output.splitlines()[-1]
    assert "first layers on the emulator" in last and "dB from float, and the twin" in last
    assert "no NPU kernel" not in output + (project / "reports/toy/report.html").read_text()
    [traffic] = (check["metrics"] for check in report["checks"] if check["name"] == "traffic")
    assert 4.1 < traffic["bits_per_weight"] <= 4.4
    assert {"quality", "generation", "parts", "first_layers"} <= passed
    manifest = json.loads((project / "assets/toy/manifest.json").read_text())
    assert (manifest["settings"]["bits"], manifest["settings"]["head_bits"]) == (4.4, 4)
    assert sum(name.endswith(".bin") for name in manifest["files"]) == 4


def test_chips_of_every_age_share_one_quantisation(project):
    write_toy(project / "toy")
    chips = ["x-elite", "8-gen-1", "888"]
    project.configure({"toy": {**ENTRY, "chip": chips}})
    output = project.build(*(f"twins/toy-{chip}" for chip in chips), "--dry-run")
    assert output.count("rule quantize:") == 1
