"""What a device needs in order to run npu_runner."""

import ast
import sys

import pytest

from npu_assets.devices.check_scripts import AGENT, RUNNER, list_runner_files
from npu_assets.flow.fingerprint import parse_source

ONNX_RUNTIME = {"numpy", "onnxruntime", "onnxruntime_qnn"}


def find_libraries(module, seen):
    """Every package outside the standard library that `module` can import, at any depth."""
    paths = [RUNNER.parent.joinpath(*module.split(".")[:n]) for n in range(1, 5)]
    files = {file for path in paths for file in (path.with_suffix(".py"), path / "__init__.py")}
    found = {module.partition(".")[0]}
    for file in files.intersection(list_runner_files()) - seen:
        seen.add(file)
        for name in parse_source(file)["imports"]:
            found |= find_libraries(name, seen)
    return found - {"npu_runner", *sys.stdlib_module_names}


@pytest.mark.parametrize(
    ("script", "libraries"),
    [
        ("check_llm", ONNX_RUNTIME | {"onnxruntime_genai", "jsonschema", "referencing"}),
        ("check_genie", ONNX_RUNTIME),
        ("check_replay", ONNX_RUNTIME),
        ("check_board", ONNX_RUNTIME | {"ai_edge_litert"}),
        ("run_kit", set()),
    ],
)
def test_a_script_needs_only_its_own_runtime(script, libraries):
    assert find_libraries(f"npu_runner.scripts.{script}", set()) == libraries


def test_the_agent_is_one_file_that_an_old_bare_python_can_read():
    ast.parse(AGENT.read_bytes(), feature_version=(3, 8))
    imported = {name.partition(".")[0] for name in parse_source(AGENT)["imports"]}
    assert imported <= sys.stdlib_module_names
