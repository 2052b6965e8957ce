"""Popular checkpoints are built from their id and a chip alone, and held to transformers."""

import json
import subprocess
import zipfile

import numpy as np
import pytest

from support.board_rig import download_wheel
from support.projects import REPOSITORY

pytestmark = pytest.mark.opt_in("encoders")

REVIEW = ["A slow start, but the last hour is a delight."]
PAIR = ["How many people live in Berlin?", "Berlin has about 3.7 million inhabitants."]


@pytest.fixture(scope="session")
def cat(once):
    """A photograph that nothing is calibrated on."""

    def make(folder):
        with zipfile.ZipFile(download_wheel("scikit-image==0.26.0", folder)) as wheel:
            (folder / "cat.png").write_bytes(wheel.read("skimage/data/chelsea.png"))

    return once("cat", make) / "cat.png"


def build_and_run(project, checkpoint, chip, *words):
    said = project.cli("build", checkpoint, "--chip", chip, "--cores=1", timeout=3600)
    name = checkpoint.partition("/")[2]
    print(said.splitlines()[-1])
    assert project.report(name)["verdict"] == "emulated"
    return json.loads(project.cli("run", f"twins/{name}", *words, "--json").splitlines()[-1])


@pytest.mark.parametrize(
    ("checkpoint", "task", "texts"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "embedding", REVIEW),
        ("intfloat/e5-small-v2", "embedding", REVIEW),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "reranking", PAIR),
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "classification", REVIEW),
        ("microsoft/resnet-50", "image-classification", []),
        ("google/vit-base-patch16-224", "image-classification", []),
        ("facebook/dinov2-small", "image-features", []),
    ],
)
def test_the_answer_is_that_of_transformers(project, torch_python, cat, checkpoint, task, texts):
    words = [f"--text={text}" for text in texts] or ["--image", cat]
    chip = "rb3-gen2" if "resnet" in checkpoint else "iq-9075"
    found = build_and_run(project, checkpoint, chip, *words)
    script = REPOSITORY / "tests/support/encoder_answers.py"
    command = [torch_python, "-P", script, checkpoint, task, *(texts or [cat])]
    wanted = json.loads(subprocess.check_output(command).splitlines()[-1])
    if "embedding" in found:
        ours, theirs = (np.array(v) / np.linalg.norm(v) for v in (found["embedding"], wanted))
        assert ours @ theirs > 0.995
    elif "score" in found:
        assert found["score"] == pytest.approx(wanted, abs=0.15)
    else:
        best = found["labels"][0]
        assert [best["label"], best["score"]] == [wanted[0], pytest.approx(wanted[1], abs=0.05)]
    if "resnet" in checkpoint:
        checks = {check["name"]: check for check in project.report("resnet-50")["checks"]}
        for name in ("agreement", "all_samples"):
            assert checks[name]["metrics"]["sqnr_db"]["logits"] >= 33


@pytest.mark.usefixtures("torch_python")
def test_detr_finds_the_cat(project, cat):
    """transformers cannot load this checkpoint without timm, so the picture is the judge."""
    found = build_and_run(project, "facebook/detr-resnet-50", "iq-9075", "--image", cat)
    best = found["detections"][0]
    assert best["label"] == "cat" and best["score"] > 0.9
    left, top, right, bottom = best["box"]
    assert (right - left) * (bottom - top) > 0.7 * 451 * 300
