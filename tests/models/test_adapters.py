"""How an entry names an adapter, and which adapters are refused. test_reference.py has the sums."""

import json
import shutil

import pytest
from ml_dtypes import bfloat16
from safetensors.numpy import load_file, save_file

from npu_assets.base.errors import BuildError
from npu_assets.base.files import read_json
from npu_assets.fetch import huggingface
from npu_assets.flow.plans.adapters import is_already_merged
from npu_assets.models.reference import compute_float_logits
from npu_assets.models.weights import Weights
from support.adapters import write_adapter
from support.llm_rig import divergence, genai_logits
from support.projects import TOY, hashes
from support.toys import write_toy

QUICK = TOY | {"validation": {"twin": False, "emulator": False}}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"peft_type": "IA3"}, "adapters of type IA3"),
        ({"alora_invocation_tokens": [1]}, "a LoRA with alora_invocation_tokens"),
        ({"init_lora_weights": "pissa"}, "'pissa' changes the base too"),
        ({"r": 2}, "has not the rank 2"),
        ({"use_dora": True}, "magnitude"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(settings, words, tmp_path):
    config = write_adapter(tmp_path, write_toy(tmp_path)) / "adapter_config.json"
    config.write_text(json.dumps(read_json(config) | settings))
    with pytest.raises(BuildError, match=words):
        Weights(tmp_path)


def test_trained_tokens_and_a_lora_in_one_tied_head_are_refused(tmp_path):
    both = {"trainable_token_indices": [11], "target_modules": ["lm_head"]}
    write_adapter(tmp_path, write_toy(tmp_path, "llama3"), **both)
    with pytest.raises(BuildError, match="both trainable tokens and a LoRA"):
        Weights(tmp_path)


@pytest.mark.parametrize("other", [{"hidden_size": 96}, {"num_hidden_layers": 3}])
def test_another_models_adapter_is_refused(other, tmp_path):
    write_adapter(write_toy(tmp_path / "base"), write_toy(tmp_path / "other", **other))
    with pytest.raises(BuildError, match="the model that the adapter was trained on"):
        Weights(tmp_path / "base")


def save_merged(base, lora, folder):
    """Merged weights in bfloat16, as a trainer leaves them beside its adapter."""
    shutil.copytree(lora, shutil.copytree(base, folder), dirs_exist_ok=True)
    weights = Weights(folder)
    merged = {name: weights.read(name) for name in load_file(base / "model.safetensors")}
    save_file({n: v.astype(bfloat16) for n, v in merged.items()}, folder / "model.safetensors")
    return folder


def test_an_adapter_is_merged_into_weights_that_do_not_hold_it(tmp_path):
    base = write_toy(tmp_path / "base")
    lora = write_adapter(tmp_path / "lora", base, base_model_name_or_path=str(base))
    merged = save_merged(base, lora, tmp_path / "merged")
    copy = shutil.copytree(lora, shutil.copytree(base, tmp_path / "copy"), dirs_exist_ok=True)
    other = write_toy(tmp_path / "other", seed=1)
    assert is_already_merged(merged, merged) and is_already_merged(merged, lora)
    assert not is_already_merged(copy, copy)
    assert not is_already_merged(other, lora)

    shutil.copytree(lora, other, dirs_exist_ok=True)
    with pytest.raises(BuildError, match="Do the weights hold the adapter already"):
        is_already_merged(other, other)
    shutil.rmtree(base)
    with pytest.raises(BuildError, match="Do the weights hold the adapter already"):
        is_already_merged(merged, merged)


def test_weights_are_compared_with_a_base_in_hugging_faces_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    base = write_toy(tmp_path / "downloaded")
    lora = write_adapter(tmp_path / "lora", base, base_model_name_or_path="owner/base")
    merged = save_merged(base, lora, tmp_path / "merged")
    cached = shutil.copytree(base, tmp_path / "cache/models--owner--base/snapshots" / ("c" * 40))
    shutil.copytree(lora, base, dirs_exist_ok=True)
    with pytest.raises(BuildError, match="Do the weights hold the adapter already"):
        is_already_merged(base, base)
    (refs := cached.parent.with_name("refs")).mkdir()
    (refs / "main").write_text(cached.name)
    assert is_already_merged(merged, merged) and is_already_merged(merged, lora)
    assert not is_already_merged(base, base)
    (cached / "model.safetensors").unlink()
    assert not is_already_merged(base, lora)


def test_an_adapter_that_was_trained_on_an_int8_copy_fits_the_float_weights(tmp_path):
    base, packed = write_toy(tmp_path / "base"), write_toy(tmp_path / "packed")
    tensors = load_file(packed / "model.safetensors")
    save_file({n: v.astype("int8") for n, v in tensors.items()}, packed / "model.safetensors")
    lora = write_adapter(tmp_path / "lora", base, base_model_name_or_path=str(packed))
    assert not is_already_merged(base, lora)


def test_a_repository_with_weights_and_another_models_adapter_is_refused(tmp_path, monkeypatch):
    snapshot = write_toy(tmp_path / "snapshot")
    write_adapter(snapshot, snapshot, base_model_name_or_path="owner/base")
    monkeypatch.setattr(huggingface.hub, "snapshot_download", lambda *_, **__: snapshot)
    asked = {"commit": "c" * 40, "weights": True, "output": tmp_path / "fetched"}
    with pytest.raises(BuildError, match="name that base as `checkpoint`, and owner/tuned as"):
        huggingface.fetch(repository="owner/tuned", **asked)
    huggingface.fetch(repository="owner/base", **asked)
    assert (tmp_path / "fetched/adapter_config.json").is_file()


def test_every_way_of_naming_an_adapter_gives_the_same_model(project):
    lora = write_adapter(
        project / "lora", write_toy(project / "toy"), base_model_name_or_path="toy"
    )
    shutil.copytree(lora, shutil.copytree(project / "toy", project / "both"), dirs_exist_ok=True)
    remote = shutil.copytree(lora, project / "cache/models--owner--lora/snapshots" / ("c" * 40))
    save_merged(project / "toy", lora, project / "merged")
    entries = {
        "merged": {"checkpoint": "merged"},
        "twice": {"checkpoint": "merged", "adapter": "merged"},
        "named": {"adapter": "lora"},
        "found": {"checkpoint": "lora"},
        "beside": {"checkpoint": "both"},
        "remote": {"adapter": "owner/lora", "adapter_revision": remote.name},
    }
    project.configure({name: QUICK | entry for name, entry in entries.items()})
    offline = {"HF_HUB_CACHE": str(project / "cache"), "HF_HUB_OFFLINE": "1"}
    project.build("assets/named", *(f"twins/{name}" for name in entries), env=offline)
    twins = [hashes(project / "twins" / name) for name in entries]
    assert all(twin == twins[0] for twin in twins)

    tokens = list(range(20, 50))
    got = genai_logits(project / "twins/named", tokens)
    adapted, base = (
        compute_float_logits(project / f, [tokens], [range(30)], 64)[0] for f in ("both", "toy")
    )
    assert divergence(adapted, got) < 0.01 < divergence(base, got)
    locked = read_json(project / "npu-assets.lock")["models"]
    source = read_json(project / "assets/named/manifest.json")["source"]
    assert (source["adapter"], source["adapter_sha256"]) == (
        "lora",
        locked["named"]["inputs"]["adapter"],
    )
    assert list(locked["remote"]["revisions"].values()) == [remote.name]

    (lora / "chat_template.jinja").write_text("MINE{{ messages[0].content }}")
    project.build("twins/named", "--until", "tokenizer")
    settings = project.folder.glob("build/tokenizer/*/tokenizer_config.json")
    assert any("MINE" in path.read_text() for path in settings)
