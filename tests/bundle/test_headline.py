import pytest

from npu_assets.bundle.headline import explain_verdict
from npu_assets.bundle.results import Report, judge, skip


@pytest.mark.parametrize("name", ["first_layers", "tower_first_layers"])
def test_a_verdict_says_whether_the_first_layers_ran(name):
    def explain(check):
        return explain_verdict(Report(verdict="twin", checks=[check]))

    assert "first layers on the emulator" in explain(judge(name, "emulator", [], "They match."))
    assert "no NPU kernel" in explain(skip(name, "emulator", "There was no time."))
