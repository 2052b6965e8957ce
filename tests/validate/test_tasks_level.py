"""`validation.tasks`, from a line of the file to the report and the comparison."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.bundle.results import read_checks
from npu_assets.models.reference import compute_float_logits
from npu_assets.runtimes.genai.tokenizer import GenaiTokenizer
from npu_assets.validate import tasks
from npu_runner.scoring.tasks import compute_wilson_interval, pick_choice
from support.device_rig import AWKWARD, by_name
from support.projects import TOY, rules_in

CHOICES = ["a cat", "dog", "a car"]


def write(path, *lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def in_float(built, folder, *lines):
    [tokenizer] = (built / "build/bundle_tokenizer").glob("[!.]*")
    given = {"tokenizer": tokenizer, "context_length": 64}
    tasks.pose(tasks=write(folder / "t.jsonl", *lines), **given, output=folder / "posed")
    output = folder / "float"
    tasks.answer_in_float(posed=folder / "posed", checkpoint=built / "toy", **given, output=output)
    return files.read_json(output)["cases"]


def test_the_choice_is_the_one_whose_whole_text_is_likeliest(built, tmp_path):
    lines = [{"prompt": f"q{n}", "choices": CHOICES, "answer": 0} for n in range(6)]
    cases, tokenizer = in_float(built, tmp_path, *lines), GenaiTokenizer(built / "twins/toy")
    for line, case in zip(lines, cases, strict=True):
        prompt, sums = tokenizer.ask(line["prompt"]), []
        for tokens in map(tokenizer.encode, CHOICES):
            [logits] = compute_float_logits(
                built / "toy", [prompt + tokens], [range(-len(tokens) - 1, -1)], 64
            )
            chances = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
            sums.append(np.log(chances[range(len(tokens)), tokens]).sum())
        assert case["float"] == CHOICES[np.argmax(sums)]


@pytest.mark.parametrize(("zeros", "best"), [(0, "1"), (1, "10"), (2, "100")])
def test_a_choice_that_begins_another_does_not_hide_it(zeros, best):
    def rows(_, more):
        """The model says 1, then so many zeros, then token 2."""
        return 3 * np.eye(3)[[1, *[0] * zeros, 2, 2][: len(more) + 1]]

    case = {"tokens": [], "choices": ["1", "10", "100"], "choice_tokens": [[1], [1, 0], [1, 0, 0]]}
    assert pick_choice(case, rows) == best


def test_a_model_that_can_think_is_asked_not_to(built, tmp_path):
    settings = files.read_json(built / "twins/toy/tokenizer_config.json")
    template = "{{ 'now' if enable_thinking is false else 'later' }}"
    files.write_json(tmp_path / "tokenizer_config.json", settings | {"chat_template": template})
    for name in ("tokenizer.json", "genai_config.json"):
        files.copy(built / "twins/toy" / name, tmp_path / name)
    path = write(tmp_path / "t.jsonl", {"prompt": "a", "equals": "b"})
    tasks.pose(tasks=path, tokenizer=tmp_path, context_length=64, output=tmp_path / "posed")
    [case] = files.read_json(tmp_path / "posed")["cases"]
    assert GenaiTokenizer(tmp_path).decode(case["tokens"]) == "now"


def test_only_a_loss_against_float_fails(built, tmp_path):
    missed = {"prompt": "a", "equals": "no toy says this", "max_tokens": 2}
    cases = in_float(built, tmp_path, missed, missed | {"prompt": "b"})

    def check(limit):
        files.write_json(tmp_path / "float", {"cases": cases})
        given = {"tasks": tmp_path / "float", "twin": built / "twins/toy"}
        tasks.check(**given, max_task_drop=limit, output=tmp_path / "out")
        return read_checks(tmp_path / "out")[0]

    assert (check(0).status, check(0).metrics["float"]) == ("passed", 0)
    cases[1]["float"] = " No toy  says this\n"
    assert [check(limit).status for limit in (None, 0.5, 0.49)] == ["passed", "passed", "failed"]
    found = check(0)
    assert "Lost 1 (line 2) and gained 0" in found.detail
    assert [found.metrics[key] for key in ("count", "float", "quantized")] == [2, 0.5, 0]
    assert [row["line"] for row in found.metrics["changed"]] == [2]


def test_a_task_that_outgrows_the_context_is_named(built, tmp_path):
    with pytest.raises(BuildError, match="line 2 does not fit in the context of 64"):
        in_float(built, tmp_path, *({"prompt": "x y" * n, "equals": "a"} for n in (1, 10**6)))


@given(st.integers(1, 5000), st.floats(0, 1))
def test_an_interval_holds_its_score_and_narrows_with_more_tasks(count, share):
    low, high = compute_wilson_interval(right := round(share * count), count)
    assert 0 <= low <= round(right / count, 4) <= high <= 1
    assert np.ptp(compute_wilson_interval(4 * right, 4 * count)) < high - low


def test_the_interval_is_wilsons():
    assert compute_wilson_interval(17, 20) == pytest.approx([0.6396, 0.9476], abs=1e-4)


def test_a_build_scores_the_twin_and_a_device_and_compares(rebuilt, built, tmp_path):
    lines = [{"prompt": "<b>hi", "choices": ["x", f"{AWKWARD[-9:]}"], "answer": n} for n in (0, 1)]
    write(rebuilt / "t.jsonl", *lines, {"prompt": "a", "contains": "never", "max_tokens": 2}, {})
    checked = {"validation": {"tasks": "t.jsonl", "max_task_drop": 0.4}}
    plain = TOY | checked | {"weight_sharing": False, "devices": "here"}
    here = {"transport": "local", "emulator": True, "folder": str(tmp_path / "far")}
    rebuilt.configure({"toy": TOY, "plain": plain}, devices={"here": here})
    output = rebuilt.fail("assets/plain")
    assert "t.jsonl:4: line 4" in output and not rules_in(output)

    write(rebuilt / "t.jsonl", *lines, {"prompt": "a", "contains": "never", "max_tokens": 2})
    output = rebuilt.build("assets/plain")
    assert not rules_in(output) & {"quantize", "compile", "check_twin", "check_emulator"}
    last, checks = output.splitlines()[-1], by_name(rebuilt.report("plain")["checks"])
    assert f"KL {checks['quality']['metrics']['kl']:.4f}, top-1" in last and "match" not in last
    assert "Tasks: 1 of 3 right, and 1 of 3 in float. Tasks on here: 1 of 3" in last
    assert f"emulator is KL {checks['agreement']['metrics']['float_kl']:.4f} from float" in last
    page = (rebuilt / "reports/plain/report.html").read_text()
    assert "&lt;b&gt;hi" in page and "<script>" not in page and "95% interval" in page

    ours, shared = json.loads(rebuilt.cli("compare", "plain", "assets/toy/", "--json"))
    assert (ours["task_score"], shared["task_score"]) == (1 / 3, None)
    assert ours["kl"] == shared["kl"] > 0 and ours["bundle_mb"] > shared["bundle_mb"] > 0
