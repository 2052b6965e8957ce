import json
import re
import shutil
from pathlib import Path

import pytest

from npu_assets.base import files
from npu_assets.cli import main

MARKUP = "<script>x</script>"


def with_answers(name, *answers):
    """Add a check of tasks, in which "yes" is right."""
    cases = [
        {"line": n, "prompt": f"{MARKUP}{n}", "expected": "yes", "quantized": answer}
        | {"quantized_right": answer.startswith("yes")}
        for n, answer in enumerate(answers, 1)
    ]
    share = sum(case["quantized_right"] for case in cases) / len(cases)
    metrics = {"count": len(cases), "float": 1.0, "quantized": share, "cases": cases}
    check = {"name": "tasks", "level": "twin", "status": "passed", "detail": "", "metrics": metrics}
    report = files.read_json(path := name / "validation.json")
    files.write_json(path, report | {"checks": [*report["checks"], check]})


def with_metrics(name, level, check_name, **metrics):
    """Set metrics of a stored report's check, and drop those that are None."""
    report = files.read_json(path := Path("reports", name, "validation.json"))
    (check,) = (c for c in report["checks"] if (c["level"], c["name"]) == (level, check_name))
    check["metrics"] = {k: v for k, v in (check["metrics"] | metrics).items() if v is not None}
    files.write_json(path, report)


def compared(capsys, *names):
    """What the command prints, its page and its JSON."""
    assert main(["compare", *names]) == 0
    text = capsys.readouterr().out
    assert main(["compare", *names, "--json"]) == 0
    return text, Path("reports/compare.html").read_text(), json.loads(capsys.readouterr().out)


@pytest.fixture
def here(built, tmp_path, monkeypatch):
    for folder in ("assets", "reports", "config"):
        shutil.copytree(built / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    for name in ("toy", "plain"):
        with_metrics(name, "twin", "quality", text_sha256="a")
    return tmp_path


def test_answers_that_differ_come_with_the_figures(here, capsys):
    with_answers(here / "reports/toy", "yes", "yes", "yes", "yes")
    with_answers(here / "reports/plain", "yes", "yes indeed", "no", "yes")
    assert main(["compare", "toy", "plain"]) == 0
    text, page = capsys.readouterr().out, (here / "reports/compare.html").read_text()
    assert re.search(r"Verdict +emulated-recompile +emulated\n", text)
    assert re.search(r"Task score +100% +75%\n", text)
    assert re.findall(r"Line (\d)", text) == re.findall(r"line (\d)", page) == ["3", "2"]
    assert "do not compare" not in text + page
    assert "<script" not in page and not re.search("src=|href=", page)
    places = [tuple(map(float, p)) for p in re.findall(r"left:([\d.]+)%;bottom:([\d.]+)%", page)]
    (small, high), (large, low) = places[2:]
    assert small < large < 100 and (high, low) == (100, 75)


def test_a_bundle_that_is_not_the_reports_lends_it_no_size(here, capsys):
    shutil.copy(here / "assets/toy/manifest.json", here / "assets/plain")
    assert main(["compare", "toy", "plain"]) == 0
    assert re.search(r"Size, MB +[\d.]+ +-\n", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("name", "words"), [("minilm", "Build it first"), ("plian", "Did you mean 'plain'")]
)
def test_what_is_not_built_is_named(here, capsys, name, words):
    assert main(["compare", "toy", name]) == 1
    assert words in capsys.readouterr().err


def test_scores_of_other_tasks_are_marked(here, capsys):
    with_answers(here / "reports/toy", "yes", "yes")
    with_answers(here / "reports/plain", "yes")
    text, page, builds = compared(capsys, "toy", "plain")
    assert "do not compare" in text and "do not compare" in page
    assert "100%" not in text and "Task score against size" not in page
    assert [build["task_score"] for build in builds] == [None, None]


def test_tasks_that_differ_only_before_their_last_message_do_not_compare(here, capsys):
    for name in ("toy", "plain"):
        with_answers(here / "reports" / name, "yes")
        with_metrics(name, "twin", "tasks", tasks_sha256=name)
    assert "the same `validation.tasks`" in compared(capsys, "toy", "plain")[0]


@pytest.mark.parametrize("digests", [("a", "b"), ("a", None), (None, None)])
def test_kl_on_other_or_unknown_text_is_shown_nowhere(here, capsys, digests):
    for name, digest, perplexity in zip(("toy", "plain"), digests, (20, 20.01), strict=True):
        figures = {"kl": 0.0961, "float_perplexity": perplexity}
        with_metrics(name, "twin", "quality", **figures, text_sha256=digest)
    text, page, builds = compared(capsys, "toy", "plain")
    assert re.search("KL from float +not comparable +not comparable", text)
    assert "0.0961" not in text + page and 'id="plots"' not in page
    assert [(build["kl"], build["top1"]) for build in builds] == [(None, None)] * 2
    for told in (text, page, builds[0]["not_compared"]["kl"]):
        assert "the same `validation.text`" in told
    assert ("earlier release" in text) == (None in digests)
    assert "0.0961" in compared(capsys, "plain")[0]


@pytest.mark.parametrize("digests", [("a", None), (None, "a"), (None, None)])
def test_earlier_reports_compare_where_they_show_the_same_data(here, capsys, digests):
    for name, digest in zip(("toy", "plain"), digests, strict=True):
        with_answers(here / "reports" / name, "yes", "no")
        with_metrics(name, "twin", "tasks", tasks_sha256=digest)
        with_metrics(name, "twin", "quality", kl=0.01, text_sha256=digest)
    builds = compared(capsys, "toy", "plain")[2]
    assert [(build["kl"], build["task_score"]) for build in builds] == [(0.01, 0.5)] * 2

    with_metrics("plain", "twin", "quality", positions=512)
    assert [build["kl"] for build in compared(capsys, "toy", "plain")[2]] == [None, None]


def test_builds_that_share_their_samples_still_compare_beside_one_that_does_not(here, capsys):
    shutil.copytree(here / "reports/plain", here / "reports/odd")
    for name, digest, sqnr in (("odd", "b", 46), ("toy", "a", 31), ("plain", "a", 32)):
        with_metrics(name, "emulator", "agreement", sqnr_db={"y": sqnr}, samples_sha256=digest)
    text, _, builds = compared(capsys, "odd", "toy", "plain")
    assert re.search(r"Signal to noise, dB +not comparable +31.0 +32.0", text)
    assert "of odd were not measured on the same samples as those of toy, plain" in text
    assert [list(build["not_compared"]) for build in builds] == [["sqnr_db"], [], []]


def test_an_fp16_build_compares_with_quantised_ones_on_the_emulators_samples(here, capsys):
    def measured(sqnr, count):
        return {"sqnr_db": {"y": sqnr}, "sample_count": count, "samples_sha256": str(count)}

    shutil.copytree(here / "reports/plain", here / "reports/fp16")
    for name, sqnr in (("fp16", 60), ("toy", 31), ("plain", 41)):
        with_metrics(name, "emulator", "agreement", **measured(sqnr, 8))
    for name, sqnr in (("toy", 30), ("plain", 40)):
        report = files.read_json(path := here / "reports" / name / "validation.json")
        check = {"name": "all_samples", "level": "emulator", "status": "passed", "detail": ""}
        report["checks"].append(check | {"metrics": measured(sqnr, 50)})
        files.write_json(path, report)
    for names, ratios in ((("toy", "plain"), [30, 40]), (("toy", "plain", "fp16"), [31, 41, 60])):
        assert [build["sqnr_db"] for build in compared(capsys, *names)[2]] == ratios


@pytest.mark.parametrize("page", ["assets/toy", "reports/", "."])
def test_the_page_replaces_no_folder(here, capsys, page):
    before = files.members(here)
    assert main(["compare", "toy", "--page", page]) == 1
    assert "is a folder" in capsys.readouterr().err and files.members(here) == before
