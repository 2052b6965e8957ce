"""The entry `granite4_350m`, on the real model."""

import json

import pytest

from npu_assets.text.tokenizer import Tokenizer
from npu_runner.tool_calls import split_tool_calls
from support.projects import Project

pytestmark = pytest.mark.opt_in("granite4")
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": purpose, "parameters": CITY}}
    for name, purpose in (
        ("get_time", "Get the local time in a city."),
        ("get_weather", "Get the current weather in a city."),
    )
]


@pytest.fixture(scope="module")
def granite4(once):
    def make(folder):
        Project(folder).build("assets/granite4_350m", "twins/granite4_350m", timeout=3600)

    return Project(once("granite4", make))


def test_no_check_fails_and_little_is_lost(granite4):
    checks = {check["name"]: check for check in granite4.report("granite4_350m")["checks"]}
    kinds = checks.pop("text_kinds")["metrics"]["kinds"].values()
    assert {check["status"] for check in checks.values()} == {"passed"}
    # In float, one copy of the repeated word is on the edge of becoming an attention sink.
    assert all(kind.get("stable_positions", kind["positions"]) >= 32 for kind in kinds)
    assert all(kind.get("stable_kl", kind["kl"]) <= 0.03 for kind in kinds)
    assert checks["quality"]["metrics"]["kl"] <= 0.01


def test_text_gets_the_ids_that_transformers_gives(granite4):
    tokenizer = Tokenizer(granite4 / "twins/granite4_350m")
    ids = [755, 282, 2120, 997, 262, 471, 865, 2441, 198]
    assert tokenizer.encode("def f(x):\n    return x.y\n") == ids


def test_the_twin_calls_the_right_tool(granite4, project):
    (project / "tools.json").write_text(json.dumps(TOOLS))
    twin, asked = granite4 / "twins/granite4_350m", "--prompt=What is the weather like in Lisbon?"
    reply = project.cli("chat", twin, asked, "--tools=tools.json", "--max-tokens=48")
    assert split_tool_calls(reply, TOOLS)[1] == [("get_weather", {"city": "Lisbon"})]
