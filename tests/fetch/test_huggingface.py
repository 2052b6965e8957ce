import json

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


def test_a_repository_without_safetensors_is_refused_by_its_names(hugging_face):
    with pytest.raises(BuildError, match=r"has neither model\.safetensors"):
        huggingface.require_weights("owner/open", hugging_face.commit)


def test_odd_shards_are_fetched_and_a_damaged_cache_is_mended(hugging_face, tmp_path, monkeypatch):
    index = json.dumps({"weight_map": {"a": "part/odd.safetensors"}}).encode()
    hugging_face.content |= {"model.safetensors.index.json": index, "part/odd.safetensors": b"odd"}
    for name in hugging_face.content:
        cached = huggingface.download("owner/open", None, name)
    snapshot = str(cached.parents[1])
    monkeypatch.setattr(huggingface.hub, "snapshot_download", lambda *a, **k: snapshot)
    cached.chmod(0o644)
    cached.write_bytes(b"bad")
    wanted = {"repository": "owner/open", "commit": hugging_face.commit, "weights": True}
    huggingface.fetch(**wanted, output=tmp_path / "out")
    assert (tmp_path / "out/part/odd.safetensors").read_bytes() == b"odd"
