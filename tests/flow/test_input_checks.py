"""What `doctor` finds, and a build finds before it downloads anything large."""

import json

import numpy as np
import pytest

from npu_assets.base.errors import BuildError
from npu_assets.config.load import load_config
from npu_assets.flow.input_checks import check_inputs
from npu_assets.flow.pins import Pinboard
from npu_assets.flow.plans import make_plan
from support.adapters import write_adapter
from support.board_rig import CNN, IMAGE, LITE, normal, write_cnn
from support.projects import TOY
from support.toys import write_toy


@pytest.fixture
def folder(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    write_toy(project / "toy")
    write_toy(project / "odd", rope_scaling={"rope_type": "dynamic"})
    write_cnn(project / "net.onnx")
    np.savez(project / "samples.npz", image=normal(4, *IMAGE))
    (project / "junk").write_text("junk")
    return project


def check(entry):
    config = load_config(overrides={"models": {"m": entry}})
    check_inputs(make_plan(config.variants["m"], Pinboard(config, recording=False)))


@pytest.mark.parametrize(
    ("entry", "removed", "words"),
    [
        (TOY, "toy/model.safetensors", "has neither model.safetensors"),
        (TOY, "toy/tokenizer.json", "has no tokenizer.json"),
        (TOY | {"checkpoint": "odd"}, None, "RoPE scaling 'dynamic' is not supported"),
        (TOY | {"calibration": "junk"}, None, "calibration text junk has only"),
        (TOY | {"validation": {"text": "junk"}}, None, "evaluation text junk has"),
        (CNN | {"path": "junk"}, None, "junk is not an ONNX model"),
        (CNN | {"shapes": {}}, None, "batch"),
        (CNN | {"calibration": "junk"}, None, "junk is not a .npz file"),
        (CNN | {"calibration": None}, None, "A float model runs as fp16"),
        (LITE | {"path": "junk", "calibration": "samples.npz"}, None, "junk is not"),
    ],
)
def test_a_fault_is_found(folder, entry, removed, words):
    if removed:
        (folder / removed).unlink()
    with pytest.raises(BuildError, match=words):
        check({key: value for key, value in entry.items() if value is not None})


def test_a_task_must_fit_what_a_hybrid_holds(folder):
    write_toy(folder / "hybrid", "lfm2")
    (folder / "tasks.jsonl").write_text(json.dumps({"prompt": "7" * 24, "contains": "7"}))
    entry = TOY | {"context_length": 64, "prompt_window": 32}
    entry["validation"] = {"tasks": "tasks.jsonl"}
    with pytest.raises(BuildError, match="does not fit in the context of 32 tokens"):
        check(entry | {"checkpoint": "hybrid"})


def test_a_genie_that_cannot_slide_is_refused_before_any_compile(folder):
    write_toy(folder / "sliding", "gemma3")
    entry = TOY | {"checkpoint": "sliding", "runtimes": ["genie"], "qairt_version": "2.50"}
    with pytest.raises(BuildError, match=r"`qairt_version` is 2\.50\. Change that"):
        check(entry)


@pytest.mark.parametrize(
    ("adapters", "words"),
    [
        (["runs", "runs"], "merged twice"),
        (["runs", "runs/checkpoint-3"], "merged twice"),
        (["toy", "runs"], "both weights and the first adapter"),
    ],
)
def test_each_adapter_of_a_list_is_merged_once_or_refused(folder, adapters, words):
    for place in {"runs/checkpoint-3", *adapters} - {"runs"}:
        write_adapter(folder / place, folder / "toy")
    with pytest.raises(BuildError, match=words):
        check(TOY | {"adapter": adapters})


def test_doctor_tells_the_ready_from_the_faulty(folder):
    folder.configure({"toy": TOY, "net": CNN, "bad": CNN | {"path": "junk"}})
    said = folder.cli("doctor", "toy", "net", "bad", succeeds=False)
    assert "toy: ready" in said and "net: ready" in said and "bad: junk is not an ONNX" in said


def test_no_weights_are_fetched_for_a_checkpoint_with_no_tokenizer(project):
    snapshot = write_toy(project / "cache/models--owner--toy/snapshots" / ("c" * 40))
    (snapshot / "tokenizer.json").unlink()
    project.configure({"toy": {**TOY, "checkpoint": "owner/toy", "revision": snapshot.name}})
    offline = {"HF_HUB_CACHE": str(project / "cache"), "HF_HUB_OFFLINE": "1"}
    assert "has no tokenizer.json" in project.fail("assets/toy", env=offline).splitlines()[-1]
    assert not (project / "build/fetch").exists()


def test_experts_are_refused_from_config_json_alone(hugging_face, project):
    config = {"model_type": "granitemoehybrid", "num_local_experts": 64}
    hugging_face.content["config.json"] = json.dumps(config).encode()
    project.configure({"m": {**TOY, "checkpoint": "owner/open"}})
    assert "owner/open: a mixture of experts" in project.fail("assets/m")
    assert not (project / "build/fetch").exists()
