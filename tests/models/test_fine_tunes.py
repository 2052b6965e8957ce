"""Fine-tunes as their trainers save them."""

import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from npu_assets.base.errors import BuildError
from npu_assets.base.files import read_json, write_json
from npu_assets.config.model_files import find_saved_model
from npu_assets.fetch import huggingface
from npu_assets.models.adapted import adapt
from npu_assets.models.weights import Weights
from support.adapters import write_adapter
from support.projects import TOY
from support.torch_files import save_torch_file
from support.toys import write_toy


def read_all(checkpoint, names):
    weights = Weights(checkpoint)
    return {name: weights.read(name) for name in names}


def save_as_torch(folder, stem, torch_stem, **more):
    tensors = load_file(folder / f"{stem}.safetensors")
    (folder / f"{stem}.safetensors").unlink()
    save_torch_file(tensors | more, folder / f"{torch_stem}.bin")
    return tensors


def test_pytorchs_own_files_give_the_same_weights_with_an_adapter_and_in_shards(tmp_path):
    write_adapter(tmp_path, write_toy(tmp_path))
    names = list(load_file(tmp_path / "model.safetensors"))
    wanted = read_all(tmp_path, names)
    save_as_torch(tmp_path, "adapter_model", "adapter_model")
    save_as_torch(tmp_path, "model", "pytorch_model")
    np.testing.assert_equal(read_all(tmp_path, names), wanted)
    (tmp_path / "pytorch_model.bin").rename(tmp_path / "shard.bin")
    index = {"weight_map": dict.fromkeys(names, "shard.bin")}
    write_json(tmp_path / "pytorch_model.bin.index.json", index)
    np.testing.assert_equal(read_all(tmp_path, names), wanted)


def test_a_pickle_is_never_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save_as_torch(write_toy(tmp_path), "model", "pytorch_model", step=MakesFolder())
    with pytest.raises(BuildError, match=r"mkdir', which is no tensor\. It was not run"):
        Weights(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_cut_torch_file_is_named(tmp_path):
    save_as_torch(write_toy(tmp_path), "model", "pytorch_model")
    os.truncate(tmp_path / "pytorch_model.bin", 50_000)
    with pytest.raises(BuildError, match=r"pytorch_model\.bin is truncated"):
        Weights(tmp_path)


def test_torch_files_are_fetched_only_without_safetensors(tmp_path, monkeypatch):
    snapshot = write_toy(tmp_path / "snapshot")
    (snapshot / "pytorch_model.bin").touch()
    monkeypatch.setattr(huggingface.hub, "snapshot_download", lambda *_, **__: snapshot)
    asked = {"repository": "owner/model", "commit": "c" * 40, "weights": True}
    huggingface.fetch(**asked, output=tmp_path / "both")
    (snapshot / "model.safetensors").unlink()
    huggingface.fetch(**asked, output=tmp_path / "alone")
    assert [path.parent.name for path in tmp_path.glob("[ab]*/*.bin")] == ["alone"]


def test_a_repository_with_only_torch_files_is_measured(tmp_path, monkeypatch):
    snapshot = tmp_path / "models--owner--model/snapshots" / ("c" * 40)
    snapshot.mkdir(parents=True)
    (snapshot / "pytorch_model.bin").write_bytes(bytes(77))
    monkeypatch.setattr(huggingface.constants, "HF_HUB_CACHE", str(tmp_path))
    assert huggingface.measure_weights("owner/model", snapshot.name) == 77


def test_a_trainers_folder_gives_its_last_weights(tmp_path):
    for name in ("checkpoint-90/model.safetensors", "checkpoint-500/adapter_model.safetensors"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    (tmp_path / "checkpoint-600").mkdir()  # the run was stopped as it began to save
    (tmp_path / "config.json").touch()
    assert find_saved_model(str(tmp_path)) == str(tmp_path / "checkpoint-500")
    (tmp_path / "model.safetensors").touch()
    assert find_saved_model(str(tmp_path)) == str(tmp_path)


def test_adapters_are_merged_in_order(tmp_path):
    base = write_toy(tmp_path / "base", dtype=np.float32)
    names = list(load_file(base / "model.safetensors"))
    lora = write_adapter(tmp_path / "lora", base, target_modules=["q_proj", "lm_head"])
    dora = write_adapter(tmp_path / "dora", base, use_dora=True, modules_to_save=["lm_head"])
    stepwise = shutil.copytree(base, tmp_path / "stepwise")
    for adapter in (lora, dora):
        adapt(checkpoint=stepwise, adapter=adapter, output=tmp_path / f"with_{adapter.name}")
        save_file(
            read_all(tmp_path / f"with_{adapter.name}", names), stepwise / "model.safetensors"
        )
    adapt(checkpoint=base, adapter=lora, later_adapters=[dora], output=tmp_path / "both")
    np.testing.assert_equal(read_all(tmp_path / "both", names), read_all(stepwise, names))


def test_an_entry_takes_folders_and_repositories_as_one_list(project):
    toy = write_toy(project / "output/checkpoint-7")
    for folder, module in (("a", "q_proj"), ("runs/checkpoint-3", "v_proj")):
        write_adapter(project / folder, toy, target_modules=[module])
    remote = project / "cache/models--owner--lora/snapshots" / ("c" * 40)
    write_adapter(remote, toy, target_modules=["up_proj"])
    listed = {"adapter": ["a", "owner/lora", "runs"], "adapter_revision": [None, remote.name, None]}
    project.configure({"m": TOY | listed | {"checkpoint": "output"}})
    offline = {"HF_HUB_CACHE": str(project / "cache"), "HF_HUB_OFFLINE": "1"}
    project.build("twins/m", "--until", "adapt", env=offline, cores=1)
    [adapted] = project.folder.glob("build/adapt/checkpoint-7-*")
    configs = sorted(adapted.rglob("adapter_config.json"))
    assert [read_json(path)["target_modules"][0] for path in configs] == [
        "q_proj",
        "up_proj",
        "v_proj",
    ]
    locked = read_json(project / "npu-assets.lock")["models"]["m"]
    assert list(locked["inputs"]) == ["checkpoint", "adapter", "adapter_3"]
    assert list(locked["revisions"].values()) == [remote.name]


def test_a_qlora_is_merged_into_the_float_model_as_its_refusal_advises(project):
    packed = write_toy(project / "packed")
    write_adapter(project / "tuned", packed)
    how = {"quantization_config": {"quant_method": "bitsandbytes"}}
    write_json(packed / "config.json", read_json(packed / "config.json") | how)
    project.configure({"m": TOY | {"checkpoint": "tuned"}})
    assert "Name tuned as `adapter`, and the float model" in project.fail("assets/m", "-n")

    base = write_toy(project / "toy")
    project.configure({"m": TOY | {"adapter": "tuned"}})
    project.build("twins/m", "--until", "adapt", cores=1)
    [adapted] = project.folder.glob("build/adapt/toy-*")
    name = "model.layers.0.self_attn.q_proj.weight"
    assert not np.allclose(Weights(adapted).read(name), Weights(base).read(name))
