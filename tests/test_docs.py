import runpy

from support.projects import REPOSITORY


def test_the_picture_of_the_rules_is_current():
    script = runpy.run_path(REPOSITORY / "docs/draw_rules.py")
    drawn = script["redrawn"]()
    assert "write_graphs --> compile" in drawn and "export --> collect" in drawn
    assert drawn == script["PAGE"].read_text(), "run docs/draw_rules.py"
