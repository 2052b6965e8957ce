import re
import shutil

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


@pytest.fixture
def here(built, tmp_path, monkeypatch):
    for folder in ("assets", "reports", "config"):
        shutil.copytree(built / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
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
    assert main(["compare", "toy", "plain"]) == 0
    for text in (capsys.readouterr().out, (here / "reports/compare.html").read_text()):
        assert "do not compare" in text


@pytest.mark.parametrize("page", ["assets/toy", "reports/", "."])
def test_the_page_replaces_no_folder(here, capsys, page):
    before = files.members(here)
    assert main(["compare", "toy", "--page", page]) == 1
    assert "is a folder" in capsys.readouterr().err and files.members(here) == before
