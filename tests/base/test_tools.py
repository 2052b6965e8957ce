import pytest

from npu_assets.base.errors import BuildError
from npu_assets.base.tools import run_tool


def test_the_output_is_logged_and_its_end_is_kept_without_a_stack(capsys):
    script = r"printf 'Traceback (most\n  File x\nBad \377 byte\n' >&2; exit 3"
    done = run_tool(["sh", "-c", script], "")
    assert (done.ending, done.last_words) == ("stopped with exit status 3", "\n  | Bad \ufffd byte")
    assert "File x" in capsys.readouterr().out


def test_a_timeout_ends_the_programs_children_too():
    assert run_tool(["sh", "-c", "sleep 600 & sleep 600"], "", timeout=0.2).status is None


def test_a_program_that_cannot_start_is_named_with_the_remedy():
    with pytest.raises(BuildError, match=r"Cannot run \./absent: .*\. Install it\.$"):
        run_tool(["./absent"], "Install it.")
