"""Which checkpoints are taken, how they are divided, and what the user hears of the rest."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from npu_assets.base.errors import BuildError
from npu_assets.graphs.split import (
    GRAPH_BYTES,
    check_binary_count,
    check_sizes,
    group_layers,
    split,
)
from npu_assets.models.architecture import read_decoder
from npu_assets.models.rope import rope_tables
from npu_assets.models.tensors import FINAL_NORM
from support.projects import TOY
from support.toys import write_toy


def plan(toy, **options):
    sizes = {"context_length": 64, "prompt_window": 8, **options}
    split(checkpoint=toy, precision="w8a16", output=toy / "split.json", **sizes)
    return json.loads((toy / "split.json").read_text())["layers"]


def edit_config(toy, **changes):
    path = toy / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return read_decoder(write_toy(tmp_path_factory.mktemp("toy")))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}, "Gemma2ForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"quantization_config": {"bits": 4}}, "float checkpoint"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised with AWQ.*float checkpoint"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised with GPTQ"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantised with FP8"),
        ({"quantization": {"bits": 4}}, "quantised with MLX"),
        ({"model_type": "qwen2_vl", "vision_config": {}}, "vision-language model.*text model"),
        ({"model_type": "whisper"}, "speech model Whisper.*remove `task`"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping 30.0"),
        ({"layer_types": ["mamba"]}, "layer_types 'mamba'"),
        ({"hidden_act": "relu"}, "hidden_act 'relu'"),
        ({"rope_theta": float("nan")}, "rope_theta is nan"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 4}}, "RoPE scaling 'dynamic'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "needs the key"),
        ({"partial_rotary_factor": 0.75}, "partial_rotary_factor 0.75"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"hidden_size": "64"}, "hidden_size must be a positive whole number"),
        ({"intermediate_size": 96}, r"has shape \[128, 64\], not \[96, 64\]"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "holds model.layers.1"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(changes, message, tmp_path):
    edit_config(write_toy(tmp_path), **changes)
    with pytest.raises(BuildError, match=message):
        plan(tmp_path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda found: found.update({"lm_head.bias": found[FINAL_NORM]}), "holds lm_head.bias"),
        (lambda found: found.update({"score.weight": found[FINAL_NORM]}), "holds score.weight"),
        (lambda found: found.pop("lm_head.weight"), "set tie_word_embeddings to true"),
    ],
)
def test_no_tensor_goes_unused_or_is_made_up(edit, message, tmp_path):
    edit(found := load_file(write_toy(tmp_path) / "model.safetensors"))
    save_file(found, tmp_path / "model.safetensors")
    with pytest.raises(BuildError, match=message):
        plan(tmp_path)


@pytest.mark.parametrize("checkpoint", ["q/model.gguf", "q"])
def test_gguf_is_named(project, checkpoint):
    (project / "q").mkdir()
    (project / "q/model.gguf").write_bytes(b"GGUF")
    project.configure({"m": {**TOY, "checkpoint": checkpoint}})
    assert "is GGUF, llama.cpp's quantised format. Use the float" in project.fail("assets/m", "-n")


def test_integer_weights_are_refused(tmp_path):
    with pytest.raises(BuildError, match="is I8"):
        plan(write_toy(tmp_path, dtype=np.int8))


@pytest.mark.parametrize("kept", [0, 5, 200, -1, None])
def test_a_cut_or_missing_shard_is_named(kept, tmp_path):
    shard = write_toy(tmp_path, shards=3) / "model-00002-of-00003.safetensors"
    if kept is None:
        shard.unlink()
    else:
        shard.write_bytes(shard.read_bytes()[:kept])
    with pytest.raises(BuildError, match=f"{shard.name} is (truncated|missing)"):
        plan(tmp_path)


def test_the_terminal_gets_one_message_for_each_bad_checkpoint(project):
    edit_config(write_toy(project / "odd"), model_type="mamba", architectures=["MambaForCausalLM"])
    weights = write_toy(project / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    project.configure({name: {**TOY, "checkpoint": name} for name in ("odd", "cut")})
    output = project.fail("assets/odd", "assets/cut", "--keep-going")
    cut, odd = sorted(output.splitlines()[-2:])
    assert cut.startswith("error: cut: ") and odd.startswith("error: odd: ")
    assert "the architecture MambaForCausalLM" in odd
    assert "model.safetensors is truncated or corrupt" in cut
    assert not list(project.folder.glob("build/quantize/*/*"))


@given(st.integers(1, 130), st.integers(1, 200), st.none() | st.integers(1, 20))
def test_parts_hold_every_layer_once_and_are_even(decoder, layers, width, most):
    model = replace(decoder, layers=layers, hidden_size=64 * width, intermediate_size=192 * width)
    groups = group_layers(model, most)
    assert [i for start, stop in groups for i in range(start, stop)] == list(range(layers))
    sizes = [stop - start for start, stop in groups]
    assert 1 <= min(sizes) >= max(sizes) - 1
    assert max(sizes) <= most if most else max(sizes) * model.layer_weights < GRAPH_BYTES


def shaped(folder, *sizes):
    keys = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads"
    config = {
        "model_type": "llama",
        "vocab_size": 384,
        **dict(zip(keys.split(), sizes, strict=True)),
    }
    (folder / "config.json").write_text(json.dumps(config))
    return read_decoder(folder)


@pytest.mark.parametrize(
    ("shape", "binaries"),
    [
        pytest.param((30, 576, 1536, 9, 3), 6, id="SmolLM2-135M"),
        pytest.param((24, 2048, 8192, 32, 32), 6, id="SmolLM2-1.7B"),
        pytest.param((28, 3072, 8192, 24, 8), 9, id="Llama-3.2-3B"),
        pytest.param((32, 3072, 8192, 32, 32), 13, id="Phi-3.5-mini"),
        pytest.param((28, 3584, 18944, 28, 4), 6, id="Qwen2.5-7B"),
        pytest.param((32, 4096, 11008, 32, 32), 6, id="Llama-2-7B"),
        pytest.param((32, 4096, 14336, 32, 8), 7, id="Llama-3.1-8B"),
        pytest.param((36, 4096, 12288, 32, 8), 7, id="Qwen3-8B"),
    ],
)
def test_well_known_models_have_few_parts(tmp_path, shape, binaries):
    model = shaped(tmp_path, *shape)
    groups = group_layers(model)
    assert len(groups) + 2 == binaries
    check_sizes(model, groups, 8)
    check_binary_count(model, groups, 1, shared=False)


@pytest.mark.parametrize(
    ("most", "contexts", "shared", "words"),
    [(1, 1, True, "34 context .* Remove layers_per_part"), (None, 3, False, "42 .* Share weights")],
)
def test_a_large_model_in_too_many_binaries_is_refused(tmp_path, most, contexts, shared, words):
    model = shaped(tmp_path, 32, 4096, 14336, 32, 8)
    with pytest.raises(BuildError, match=words):
        check_binary_count(model, group_layers(model, most), contexts, shared=shared)


def test_a_part_past_the_compilers_limit_is_refused(tmp_path):
    large = shaped(tmp_path, 32, 4096, 13824, 32, 1)
    check_sizes(large, [(0, 16), (16, 32)], 5)
    with pytest.raises(BuildError, match="set it to 10 or less"):
        check_sizes(large, [(0, 16), (16, 32)], 8)
    with pytest.raises(BuildError, match="The embedding"):
        check_sizes(replace(large, vocab_size=1 << 19), [(0, 1)], 5)


def test_layers_per_part_sets_the_groups(tmp_path):
    assert plan(write_toy(tmp_path, num_hidden_layers=5), layers_per_part=2) == [
        [0, 1],
        [1, 3],
        [3, 5],
    ]


@pytest.mark.parametrize(
    ("name", "head_size", "layer_weights"),
    [
        ("Llama-3.2-3B-Instruct", 128, 100_663_296),
        ("Qwen3-0.6B", 128, 15_728_640),
        ("executorch-Phi-3.5-mini-instruct", 96, 113_246_208),
        ("executorch-Qwen2.5-0.5B-Instruct", 64, 14_909_440),
    ],
)
def test_published_configs_are_understood(samples, name, head_size, layer_weights):
    model = read_decoder(samples / "hf-config" / name)
    assert (model.head_size, model.layer_weights) == (head_size, layer_weights)
    check_sizes(model, group_layers(model), 8)
    assert rope_tables(model.config, head_size, 4096)[0].shape == (4096, head_size // 2)
