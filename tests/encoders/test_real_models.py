"""Popular checkpoints are built from their id and a chip alone, and held to transformers.

The builds stay in pytest's cache folder, so a stopped run resumes them. `-rP` shows the figures.
"""

import json
import os
import subprocess
import zipfile

import numpy as np
import pytest

from support.board_rig import download_wheel
from support.projects import REPOSITORY, Project

pytestmark = pytest.mark.opt_in("encoders")

REVIEW = ["A slow start, but the last hour is a delight."]
PAIR = ["How many people live in Berlin?", "Berlin has about 3.7 million inhabitants."]
NEWS = ["Wolfgang Lindqvist left Siemens for a bakery in New York."]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


@pytest.fixture(scope="session")
def cat(once):
    """A photograph that nothing is calibrated on."""

    def make(folder):
        with zipfile.ZipFile(download_wheel("scikit-image==0.26.0", folder)) as wheel:
            (folder / "cat.png").write_bytes(wheel.read("skimage/data/chelsea.png"))

    return once("cat", make) / "cat.png"


@pytest.fixture
def ask_transformers(torch_python, tmp_path):
    def ask(checkpoint, task, inputs):
        variables = dict(os.environ)
        if task == "object-detection":  # DETR's backbone is timm's
            variables["PYTHONPATH"] = str(download_wheel("timm==1.0.32", tmp_path))
        script = REPOSITORY / "tests/support/encoder_answers.py"
        command = [torch_python, "-P", script, checkpoint, task, *inputs]
        return json.loads(subprocess.check_output(command, env=variables).splitlines()[-1])

    return ask


def read_checks(project, name):
    report = project.report(name)
    assert report["verdict"] == "emulated"
    for check in report["checks"]:
        print(check["name"], check["status"], check["detail"])
    return {check["name"]: check for check in report["checks"]}


def run(project, folder, words):
    return json.loads(project.cli("run", folder, *words, "--json").splitlines()[-1])


def measure_iou(one, other):
    boxes = np.array([one, other])
    overlap = np.maximum(boxes[:, 2:].min(axis=0) - boxes[:, :2].max(axis=0), 0).prod()
    return overlap / ((boxes[:, 2:] - boxes[:, :2]).prod(axis=1).sum() - overlap)


def assert_same_answer(found, wanted):
    if "embedding" in wanted:
        ours, theirs = np.array(found["embedding"]), np.array(wanted["embedding"])
        cosine = ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs)
        print("cosine to transformers:", cosine)
        assert cosine > 0.995
        assert np.linalg.norm(ours) == pytest.approx(np.linalg.norm(theirs), rel=0.02)
        return
    [key] = wanted
    print("ours:", found[key][:1] if key == "labels" else found[key], "transformers:", wanted[key])
    if key == "score":
        assert found[key] == pytest.approx(wanted[key], abs=0.15)
    elif key == "labels":
        assert found[key][0] == pytest.approx(wanted[key][0], abs=0.05)
    elif key == "entities":
        assert [{k: row[k] for k in ("label", "start", "end")} for row in found[key]] == wanted[key]
    else:  # ours sees the picture stretched, so only the sure detections must be found by both
        for one, other in ((found[key], wanted[key]), (wanted[key], found[key])):
            sure = [row for row in one if row["score"] > 0.9]
            assert sure
            for row in sure:
                boxes = [match["box"] for match in other if match["label"] == row["label"]]
                assert any(measure_iou(box, row["box"]) > 0.9 for box in boxes), row


CASES = [
    ("sentence-transformers/all-MiniLM-L6-v2", "embedding", REVIEW),
    ("microsoft/resnet-50", "image-classification", []),
    (RERANKER, "reranking", PAIR),
    ("intfloat/e5-small-v2", "embedding", REVIEW),
    ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "text-classification", REVIEW),
    ("facebook/dinov2-small", "image-features", []),
    ("facebook/detr-resnet-50", "object-detection", []),
    ("google/vit-base-patch16-224", "image-classification", []),
    ("dslim/bert-base-NER", "token-classification", NEWS),
]


@pytest.mark.parametrize(
    ("checkpoint", "task", "texts"), CASES, ids=[case[0].partition("/")[2] for case in CASES]
)
def test_the_answer_is_that_of_transformers(cache, ask_transformers, cat, checkpoint, task, texts):
    name = checkpoint.partition("/")[2]
    project, chip = Project(cache.mkdir(name)), "rb3-gen2" if name == "resnet-50" else "iq-9075"
    before = os.times()
    project.cli("build", checkpoint, "--chip", chip, "--cores=1", timeout=3600)
    print("CPU seconds of the build:", round(sum(os.times()[2:4]) - sum(before[2:4])))
    checks = read_checks(project, name)
    words = [f"--text={text}" for text in texts] or ["--image", cat]
    wanted = ask_transformers(checkpoint, task, texts or [cat])
    assert_same_answer(run(project, f"twins/{name}", words), wanted)
    if "MiniLM" in name or name == "resnet-50":  # the others keep the emulator for long
        assert_same_answer(run(project, f"assets/{name}", words), wanted)
    if name == "resnet-50":
        for check in ("agreement", "all_samples"):
            assert checks[check]["metrics"]["sqnr_db"]["logits"] >= 33


def test_the_reranker_passes_at_fp16(cache, ask_transformers):
    project = Project(cache.mkdir("reranker-fp16"))
    entry = {"source": "local", "checkpoint": RERANKER, "chip": "iq-9075", "precision": "fp16"}
    project.configure({"reranker": entry | {"context_length": 32}})
    project.build("assets/reranker", cores=1, timeout=3600)
    assert read_checks(project, "reranker")["models"]["status"] == "passed"
    found = run(project, "assets/reranker", [f"--text={text}" for text in PAIR])
    assert_same_answer(found, ask_transformers(RERANKER, "reranking", PAIR))
