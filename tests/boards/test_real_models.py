import subprocess
import sys

import pytest
from huggingface_hub import hf_hub_download

from support import photographs
from support.board_rig import download_wheel, manifest_of
from support.projects import REPOSITORY


def agreement(project, name):
    report = project.report(name)
    assert report["verdict"] == "emulated"
    assert manifest_of(project / f"assets/{name}")["settings"]["precision"] == "w8a16"
    (check,) = (check for check in report["checks"] if check["name"] == "agreement")
    print(check["detail"])
    return check["metrics"]


@pytest.mark.opt_in("minilm")
def test_the_shipped_minilm_entry_keeps_its_embeddings(project):
    project.build("assets/minilm", timeout=3600)
    assert agreement(project, "minilm")["cosine"] >= 0.99


@pytest.mark.opt_in("resnet")
def test_resnet18_keeps_its_logits_on_rb3_gen2(project, tmp_path):
    python = tmp_path / "torch/bin/python"
    weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    packages = ["torch==2.13.0", "safetensors", "onnx", "numpy"]
    for command in (
        [sys.executable, "-m", "venv", tmp_path / "torch"],
        [python, "-m", "pip", "install", "-q", "--no-compile", *packages],
        [python, REPOSITORY / "tests/support/export_resnet.py", weights, project / "resnet18.onnx"],
    ):
        subprocess.run(command, check=True)
    wheel = download_wheel("scikit-image==0.26.0", tmp_path / "wheel")
    photographs.write_crops(wheel, photographs.FOR_CALIBRATION, 4, project / "calibration")
    photographs.write_crops(wheel, photographs.FOR_EVALUATION, 2, project / "evaluation")
    entry = {
        "source": "onnx",
        "path": "resnet18.onnx",
        "shapes": {"batch": 1},
        "calibration": "calibration",
        "preprocessing": {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]},
        "chip": "rb3-gen2",
        "validation": {"data": "evaluation", "min_sqnr_db": 25},
    }
    project.configure({"resnet18": entry})
    project.build("assets/resnet18", timeout=3600)
    assert agreement(project, "resnet18")["sqnr_db"]["logits"] >= 25
