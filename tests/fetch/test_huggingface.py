import pytest

from npu_assets.base.errors import BuildError
from npu_assets.fetch import huggingface

ASKS = [huggingface.resolve_commit, huggingface.check_access]


@pytest.mark.parametrize("ask", ASKS)
@pytest.mark.parametrize(
    ("repository", "revision", "words"),
    [
        ("owner/gated", None, "is gated. Accept its licence.*HF_TOKEN"),
        ("owner/absent", None, "neither a folder here nor a Hugging Face model"),
        ("owner/open", "v9", "no revision 'v9'"),
    ],
)
def test_each_refusal_has_one_message(hugging_face, ask, repository, revision, words):
    with pytest.raises(BuildError, match=words) as caught:
        ask(repository, revision)
    assert "\n" not in str(caught.value)


def test_a_cached_config_does_not_pass_for_access(hugging_face):
    assert huggingface.resolve_commit("owner/open", None) == hugging_face.commit
    huggingface.check_access("owner/open", None)
    hugging_face.refusals["open"] = hugging_face.refusals["gated"]
    with pytest.raises(BuildError, match="is gated"):
        huggingface.check_access("owner/open", None)


def test_a_gated_checkpoint_stops_a_build_with_one_message(hugging_face, project):
    project.configure({"m": {"source": "local", "checkpoint": "owner/gated", "chip": "x-elite"}})
    output = project.fail("assets/m")
    assert output.count("error:") == 1
    assert "error: owner/gated is gated" in output
