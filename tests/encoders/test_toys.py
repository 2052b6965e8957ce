"""Toy encoders are built with the real exporter and compiler, and held to transformers' answers."""

import json
import subprocess
import sys
from functools import partial

import numpy as np
import openai
import pytest

import npu_assets
from npu_assets.encoders.loading import load_encoder
from support.board_rig import manifest_of
from support.projects import REPOSITORY, Project
from support.served import serving

TEXT, OTHER = "Ann saw Oban, twice.", "A ferry stops."
SETTINGS = {
    "embedder": {"context_length": [16, 32], "qairt_version": "2.48"},
    "reranker": {"precision": "fp16", "validation": {"samples": 4}},
    "tagger": {"context_length": [24, 40], "weight_sharing": False},
    "adapter": {"validation": {"data": "lines.jsonl"}},
    "sorter": {"calibration": "photos", "chip": "rb3-gen2"},
}
ENTRIES = {
    name: {"source": "local", "checkpoint": name, "chip": "iq-9075", **own}
    for name, own in SETTINGS.items()
}


@pytest.fixture(scope="session")
def encoders(once, torch_python):
    """A project, never to be changed, with a twin of each toy and a bundle of most."""

    def make(folder):
        script = REPOSITORY / "tests/support/write_encoders.py"
        subprocess.run([torch_python, "-P", script, folder], check=True)
        rows = [{"sentence": f"gate {n}", "label": label} for n in range(2) for label in range(3)]
        rows = [row | {"sentence": row["sentence"] + "." * row["label"]} for row in rows]
        lines = "".join(json.dumps(row) + "\r\n" for row in rows)
        (folder / "lines.jsonl").write_text(lines, "utf-8-sig")
        project = Project(folder)
        project.configure(ENTRIES | {"features": ENTRIES["sorter"] | {"checkpoint": "features"}})
        targets = [f"{top}/{name}" for name in ENTRIES for top in ("assets", "twins")]
        project.build(*targets, "twins/features", "-k")
        (folder / "said.txt").write_text(project.cli("build", "./detector", "--chip", "IQ-9075"))

    return Project(once("encoders", make))


@pytest.fixture(scope="session")
def expected(encoders):
    return json.loads((encoders / "expected.json").read_text())


def run(project, folder, *words):
    said = project.cli("run", folder, *words, "--json")
    return json.loads(said.splitlines()[-1])


def checks_of(project, name):
    return {check["name"]: check for check in project.report(name)["checks"]}


def test_embeddings_are_pooled_as_the_checkpoint_says_and_a_cut_is_told(encoders, expected):
    wanted = expected["embedder"]
    found = load_encoder(encoders / "twins/embedder").embed(list(wanted))
    assert (found.vectors * list(wanted.values())).sum(axis=1).min() > 0.999
    assert (found.token_counts, found.dropped_tokens) == ([19, 6, 32], [0, 0, 21])
    said = encoders.cli("run", "assets/embedder", "--text", TEXT * 3, "--json")
    assert "takes 32 tokens, so it did not read the last 21" in said
    assert np.dot(json.loads(said.splitlines()[-1])["embedding"], wanted[TEXT * 3]) > 0.999


def test_the_server_gives_the_same_embeddings_and_refuses_to_cut(encoders, expected):
    *texts, too_long = expected["embedder"]
    with serving(encoders / "twins/embedder") as server:
        embed = partial(server.connect().embeddings.create, model="embedder")
        for options in ({}, {"encoding_format": "float"}):  # the client's default is base64
            reply = embed(input=texts, **options)
            pairs = zip(reply.data, texts, strict=True)
            assert min(np.dot(row.embedding, expected["embedder"][t]) for row, t in pairs) > 0.999
        assert reply.usage.total_tokens == 25
        for refused, words in (([TEXT, too_long], "input 1 has more"), ([5, 6], "Send texts")):
            with pytest.raises(openai.BadRequestError, match=words):
                embed(input=refused)
        with pytest.raises(openai.BadRequestError, match="not for /v1/chat/completions"):
            server.connect().chat.completions.create(model="embedder", messages=[{"role": "user"}])


def test_lengths_share_one_binary_where_they_may(encoders):
    for name, binaries, verdict in (
        ("embedder", {"model.bin"}, "emulated-recompile"),
        ("tagger", {"model.bin", "model_24.bin"}, "emulated"),
    ):
        manifest = manifest_of(encoders / "assets" / name)
        assert manifest["qairt_build"].startswith("v2.48") == (name == "embedder")
        graphs = [network["phases"]["inference"][0] for network in manifest["networks"]]
        assert {graph["binary"] for graph in graphs} == binaries
        assert len({(graph["binary"], graph["graph"]) for graph in graphs}) == 2
        assert encoders.report(name)["verdict"] == verdict
        assert checks_of(encoders, name)["lengths"]["status"] == "passed"


def test_a_reranker_at_fp16_scores_a_pair_on_the_emulator(encoders, expected):
    found = run(encoders, "assets/reranker", "--text", TEXT, "--text", OTHER)
    assert found["score"] == pytest.approx(expected["reranker"], abs=0.01)
    assert checks_of(encoders, "reranker")["answers"]["level"] == "emulator"
    said = encoders.cli("run", "twins/reranker", "--text", TEXT, succeeds=False)
    assert "Give it a query and a passage" in said


@pytest.mark.parametrize("top", ["twins", "assets"])
def test_entities_are_those_of_the_pipeline(encoders, expected, top):
    entities = run(encoders, f"{top}/tagger", "--text", TEXT)["entities"]
    assert entities and [[e["label"], e["start"], e["end"]] for e in entities] == expected["tagger"]
    assert all(e["text"] == TEXT[e["start"] : e["end"]] for e in entities)


def test_an_adapter_brings_its_task_and_its_head(encoders, expected):
    labels = run(encoders, "twins/adapter", "--text", TEXT)["labels"]
    scores = [row["score"] for row in sorted(labels, key=lambda row: row["label"])]
    assert scores == pytest.approx(expected["adapter"], abs=0.01)
    assert checks_of(encoders, "adapter")["answers"]["metrics"]["labelled"] == 6


def test_folders_of_classes_give_the_accuracy(encoders, tmp_path):
    metrics = checks_of(encoders, "sorter")["answers"]["metrics"]
    assert (metrics["labelled"], metrics["float_accuracy"]) == (6, 1)
    [compared] = json.loads(
        encoders.cli("compare", "sorter", "--json", "--page", tmp_path / "c.html")
    )
    assert compared["accuracy"] == metrics["accuracy"] > 0.8


def test_the_features_of_a_model_with_no_pooler_are_the_mean_over_the_picture(encoders, expected):
    found = run(encoders, "twins/features", "--image", "photo.png")["embedding"]
    wanted = expected["features"]
    assert found == pytest.approx(wanted, abs=0.02 * np.abs(wanted).max())


def test_the_bundles_own_program_answers_and_leaves_the_bundle_whole(encoders, expected):
    bundle = encoders / "assets/sorter"
    command = [sys.executable, bundle / "predict.py", "--image", encoders / "photo.png", "--json"]
    labels = json.loads(subprocess.check_output(command).splitlines()[-1])["labels"]
    by_label = {row["label"]: row["score"] for row in labels}
    found = [by_label[label] for label in ("kite", "buoy", "gull")]
    assert found == pytest.approx(expected["sorter"], abs=0.01)
    assert "failed" not in {check.status for check in npu_assets.verify(bundle)}


def test_a_folder_is_built_with_no_config_on_built_in_photographs(encoders, expected):
    said = (encoders / "said.txt").read_text()
    assert "  detector:\n    source: local\n    checkpoint: detector\n    chip: iq-9075" in said
    assert (
        "crops of built-in photographs" in (encoders / "reports/detector/report.html").read_text()
    )
    found = run(encoders, "twins/detector", "--image", "photo.png")["detections"]
    wanted = expected["detector"]
    assert [each["score"] for each in found] == pytest.approx(sorted(wanted["scores"])[::-1], 0.01)
    for box in np.array(wanted["boxes"]):
        assert min(np.abs(box - each["box"]).max() for each in found) < 0.5
    assert sorted(each["label"] for each in found) == sorted(
        ["kite", "buoy"][label] for label in wanted["labels"]
    )


def test_an_export_repeats_elsewhere_and_a_second_build_has_nothing_to_do(encoders, project):
    assert not encoders.due("assets/sorter")
    subprocess.run(["cp", "-r", encoders / "sorter", project.folder], check=True)
    project.configure({"other": ENTRIES["sorter"] | {"calibration": None}})
    project.build("assets/other", "--until", "export_encoder")
    first, second = (
        next(each.folder.glob("build/export_encoder/sorter-*/model.onnx")).read_bytes()
        for each in (encoders, project)
    )
    assert first == second and b"site-packages" not in first


def test_estimate_and_doctor_cover_encoders(encoders):
    [estimate] = json.loads(encoders.cli("estimate", "sorter", "--json"))
    assert 0 < estimate["build_minutes"] < 5 and not estimate["speed"]
    assert "sorter: ready" in encoders.cli("doctor", "sorter")
