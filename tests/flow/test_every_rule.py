"""What must hold for each rule that runs a step, checked without building anything."""

import ast
import importlib
import inspect
import re
import shutil
import sys
from dataclasses import replace
from functools import cache

import pytest

from npu_assets.base.resources import PACKAGE
from npu_assets.flow import fingerprint
from npu_assets.flow.keys import Keys
from npu_assets.flow.statcache import StatCache
from support.every_rule import load_workflow

NEVER_REPEATED_FOR_NEW_CODE = {
    *("environment", "fetch", "download_wheels"),
    *("export", "adopt", "download", "compile_on_hub"),
}


@pytest.fixture(scope="module")
def workflow(tmp_path_factory):
    with load_workflow(tmp_path_factory.mktemp("every-rule")) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def steps(workflow):
    """The module and the function that each rule runs."""
    found = {r.name: re.search(r" ([\w.]+):(\w+) ", r.shellcmd or "") for r in workflow.rules}
    return {rule: match.groups() for rule, match in found.items() if match}


@pytest.fixture(scope="module")
def results(workflow):
    """One result of each rule."""
    keys, _ = workflow.globals["flow"].take_inventory()
    return {result.step: result for result in reversed(keys.results.values())}


def add_a_line(source, function):
    [node] = [n for n in ast.parse(source).body if getattr(n, "name", None) == function]
    lines = source.splitlines(keepends=True)
    lines.insert(node.end_lineno, '    say("One more line.")\n')
    return "".join(lines)


def test_one_more_line_in_a_step_changes_its_key(workflow, steps, results, tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint.metadata, "version", cache(fingerprint.metadata.version))
    shutil.copytree(PACKAGE.parent, root := tmp_path / "workflow")
    stats = StatCache(tmp_path / "stats.json")

    def find_key(rule):
        keys = Keys(fingerprint.Fingerprints(stats, root))
        return keys.find(getattr(workflow.globals["rules"], rule), results[rule].plan)[0].key

    assert results.keys() == steps.keys()
    unchanged = set()
    for rule, (module, function) in steps.items():
        path = root / "npu_assets" / f"{module.replace('.', '/')}.py"
        source = path.read_text()
        path.write_text(add_a_line(source, function))
        if find_key(rule) == results[rule].key:
            unchanged.add(rule)
        path.write_text(source)
    assert unchanged == NEVER_REPEATED_FOR_NEW_CODE
    assert find_key("page") == results["page"].key  # so the copy alone changes nothing


@pytest.mark.parametrize(
    ("module", "emulated_by"),
    [
        ("agent", {"check_emulator", "check_genie", "check_board"}),
        ("checks/genai", {"check_emulator"}),
        ("checks/genie", {"check_genie"}),
        ("sessions/genai", {"check_emulator", "check_twin", "check_tasks", "record"}),
        ("sessions/litert", {"check_board"}),
        ("scoring/slices", {"check_board", "search_precision"}),
        ("scripts/check_board", {"check_board"}),
        ("scripts/run_kit", set()),
    ],
)
def test_device_code_counts_wherever_it_runs_or_ships_and_nowhere_costly(
    workflow, results, module, emulated_by, monkeypatch, tmp_path
):
    """The edit is planted where files are read, so that plans and fingerprints both see it."""
    edited = tmp_path / "edited.py"
    original = PACKAGE.with_name("npu_runner") / f"{module}.py"
    edited.write_text(original.read_text() + "ONE_MORE = 1\n")
    get = StatCache.get
    monkeypatch.setattr(fingerprint.metadata, "version", cache(fingerprint.metadata.version))
    monkeypatch.setattr(
        StatCache, "get", lambda self, p, how: how(edited) if p == original else get(self, p, how)
    )
    code = fingerprint.Fingerprints(results["kit"].plan.pins.stats)
    keys, changed = Keys(code), set()
    for rule, result in results.items():
        plan = replace(result.plan, tools=replace(result.plan.tools))  # with nothing hashed yet
        if keys.find(getattr(workflow.globals["rules"], rule), plan)[0].key != result.key:
            changed.add(rule)
        if rule in ("check_device", "kit"):  # not merely through their inputs
            assert result.settings.identify(plan) != result.settings.identify(result.plan)
    assert changed >= {"check_device", "kit", *emulated_by}
    assert not changed & {"quantize", "write_graphs", "compile", "prepare_onnx", "compile_litert"}


def test_each_input_and_setting_is_an_argument_of_the_step(workflow, steps, results):
    for rule, (module, function) in steps.items():
        step = getattr(importlib.import_module(f"npu_assets.{module}"), function)
        settings, _ = results[rule].settings.resolve_arguments(results[rule].plan)
        inputs = set(workflow.get_rule(rule).input.keys()) - {"after"}
        assert {*inputs, *settings} <= set(inspect.signature(step).parameters), rule


def test_every_installed_library_that_is_imported_has_a_version():
    sources = (fingerprint.parse_source(path) for path in PACKAGE.parent.rglob("*.py"))
    imported = {name.partition(".")[0] for source in sources for name in source["imports"]}
    ours = {"", *(path.name for path in PACKAGE.parent.iterdir())}
    for library in imported - ours - sys.stdlib_module_names:
        assert fingerprint.find_library_version(library) or not importlib.util.find_spec(library)


def test_no_compiler_depends_on_the_device_code(steps, tmp_path):
    code = fingerprint.Fingerprints(StatCache(tmp_path / "stats.json"))
    for rule in ("quantize", "compile", "compile_onnx", "compile_litert"):
        assert "npu_runner" not in code.follow_imports(f"npu_assets.{steps[rule][0]}"), rule


def test_quantising_depends_on_no_report_runtime_or_compiler(steps, tmp_path):
    code = fingerprint.Fingerprints(StatCache(tmp_path / "stats.json"))
    reached = code.follow_imports(f"npu_assets.{steps['quantize'][0]}")
    assert "npu_assets.quantize.rounding" in reached
    unwanted = re.compile("report|runtime|genai|genie|compile|provider")
    assert not [name for name in reached if unwanted.search(name)]
