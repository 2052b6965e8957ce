"""The quantised graphs of every architecture, on the CPU and on Qualcomm's emulator."""

from functools import partial

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

from npu_assets.base.isolation import isolated
from npu_assets.graphs import qdq_ops
from npu_assets.graphs.binaries import binaries, part_number
from npu_assets.models.architecture import read_decoder
from npu_assets.models.reference import compute_float_logits, trace_float_model
from npu_assets.models.tensors import EMBEDDING
from npu_assets.quantize.quantized import QuantizedLayer
from npu_assets.quantize.rotation import rotate
from support.llm_rig import (
    Runner,
    build_graphs,
    divergence,
    emulated_logits,
    quantize_toy,
    random_tokens,
)
from support.projects import REPOSITORY
from support.toys import ARCHITECTURES, HYBRIDS, write_toy

# Two prompt windows, then three tokens.
[IDS] = random_tokens(1, 35, seed=1)
IMPORTS = {"PYTHONPATH": str(REPOSITORY / "tests")}


def errors(toy, graphs):
    """KL of the CPU's logits from float, and of the emulator's from the CPU's."""
    [exact] = compute_float_logits(toy, [IDS], [range(len(IDS))], 64)
    on_cpu = Runner(toy, graphs).logits(IDS)
    emulated = isolated(partial(emulated_logits, toy, graphs, IDS), "The emulator", env=IMPORTS)
    return divergence(exact, on_cpu), divergence(on_cpu, emulated)


def count(graphs, name, kind):
    nodes = onnx.load(graphs / f"{name}.onnx", load_external_data=False).graph.node
    return sum(node.op_type == kind for node in nodes)


@pytest.mark.parametrize("architecture", [name for name in ARCHITECTURES if name not in HYBRIDS])
def test_each_architecture_matches_float_and_runs_on_the_emulator(architecture, tmp_path):
    toy = write_toy(tmp_path / "toy", architecture)
    from_float, from_cpu = errors(toy, build_graphs(toy, tmp_path))
    assert from_float < 0.01
    assert from_cpu < 0.003


def test_four_bit_weights_of_every_width_mean_the_same_to_the_emulator(tmp_path):
    toy = write_toy(tmp_path / "toy", "qwen2")
    graphs = build_graphs(toy, tmp_path, "w4a16", bits=5.57, head_bits=4)
    from_float, from_cpu = errors(toy, graphs)
    assert from_float < 0.25
    assert from_cpu < 0.003
    layers = [QuantizedLayer.load(path) for path in tmp_path.glob("quantized/*.safetensors")]
    groups = {m.group for layer in layers for m in layer.matrices.values() if m.bits == 4}
    assert groups == {0, 32, 16, 8, 4, 2}


def test_graphs_cut_up_as_a_large_models_compute_the_same(tmp_path, monkeypatch):
    toy = write_toy(tmp_path / "toy", "qwen3")
    whole = build_graphs(toy, tmp_path / "whole", "w4a16")
    monkeypatch.setattr(qdq_ops, "_ATTENTION_BYTES", 6000)
    monkeypatch.setattr(qdq_ops, "_MATMUL_WEIGHTS", 3000)
    monkeypatch.setattr(qdq_ops, "_ROW_MULTIPLE", 32)
    cut = build_graphs(toy, tmp_path / "cut", "w4a16")
    names = "prompt_2_of_3", "token_2_of_3"
    assert [count(whole, name, "Softmax") for name in names] == [2, 2]
    assert [count(cut, name, "Softmax") for name in names] == [8, 4]
    assert count(cut, "token_2_of_3", "MatMul") > count(whole, "token_2_of_3", "MatMul") + 4
    assert count(cut, "token_3_of_3", "MatMul") == 1  # a head in pieces spills
    assert divergence(Runner(toy, whole).logits(IDS), Runner(toy, cut).logits(IDS)) < 1e-4
    assert errors(toy, cut)[1] < 0.003


def test_an_outlier_mlp_channel_gets_its_own_branch(tmp_path):
    toy = write_toy(tmp_path / "toy", mlp_bias=True, dtype=np.float32)
    weights = load_file(toy / "model.safetensors")
    for kind in ("weight", "bias"):
        weights[f"model.layers.0.mlp.up_proj.{kind}"][5] *= 3000
    weights["model.layers.0.mlp.down_proj.weight"][:, 5] /= 3000
    save_file(weights, toy / "model.safetensors")
    from_float, from_cpu = errors(toy, build_graphs(toy, tmp_path))
    assert "spike_down" in QuantizedLayer.load(tmp_path / "quantized/layer_0.safetensors").matrices
    assert from_float < 0.01
    assert from_cpu < 0.003


def opened_by_the_sink(texts):
    return [[0, *(token or 1 for token in text)] for text in texts]


def test_an_attention_sink_costs_the_emulator_no_more_than_the_cpu(tmp_path):
    """Token 0 opens every text. One MLP channel makes its state thousands of times the others'."""
    toy = write_toy(tmp_path / "toy", dtype=np.float32)
    weights, mlp = load_file(toy / "model.safetensors"), "model.layers.0.mlp"
    weights[EMBEDDING][:, 0] = weights["model.layers.0.self_attn.o_proj.weight"][0] = 0
    weights[EMBEDDING][0, 0] = 100
    weights[f"{mlp}.gate_proj.weight"][5] = weights[f"{mlp}.up_proj.weight"][5] = np.eye(64)[0]
    weights[f"{mlp}.down_proj.weight"][:, 5] = 10 * np.eye(64)[1]
    save_file(weights, toy / "model.safetensors")
    graphs = build_graphs(toy, tmp_path, sequences=opened_by_the_sink(random_tokens(16, 31)))
    texts = opened_by_the_sink(random_tokens(6, 35, seed=1))  # on one, the ratio varies by a tenth
    exact = np.concatenate(compute_float_logits(toy, texts, [range(36)] * len(texts), 64))
    emulated = isolated(partial(emulated_logits, toy, graphs, *texts), "The emulator", env=IMPORTS)
    on_cpu = np.concatenate([*map(Runner(toy, graphs).logits, texts)])
    assert divergence(exact, emulated) < 1.25 * divergence(exact, on_cpu)

    layer = QuantizedLayer.load(tmp_path / "quantized/layer_0.safetensors")
    _, state, *_ = trace_float_model(toy, texts[0], 64)
    assert abs(state[0]).max() > 1000 * abs(state[1:]).max()
    assert 1.2 < layer.activation_ranges["after_down"] / abs(rotate(state)).max() < 1.3


def test_gemmas_very_large_activations_leave_the_small_ones_their_bits(tmp_path):
    """As in the trained models, a few channels of the stream are a thousand times the rest.

    There are enough of them to be large in every token. With only one or two, the values of later
    layers vary tenfold between tokens, and the 8-bit cache's noise hides that of the stream.
    """
    toy = write_toy(tmp_path / "toy", "gemma3", dtype=np.float32)
    weights, outliers = load_file(toy / "model.safetensors"), [7, 20, 61, 99, 150, 181]
    first = "model.layers.0"
    weights[f"{first}.post_feedforward_layernorm.weight"][outliers] = 300, 100, 200, 200, 200, 200
    weights[f"{first}.mlp.up_proj.weight"][5] *= 3000
    weights[f"{first}.mlp.down_proj.weight"][:, 5] /= 3000
    for name, norm_weight in weights.items():
        if (
            name.endswith(
                ("input_layernorm.weight", "pre_feedforward_layernorm.weight", "l.norm.weight")
            )
            and first not in name
        ):
            norm_weight[:] = (norm_weight + 1) * 10 - 1
            norm_weight[outliers] = -0.99
    for name in weights:
        if "post_" in name or "embed" in name:
            weights[name] = (weights[name] + ("post_" in name)) * 100 - ("post_" in name)
    save_file(weights, toy / "model.safetensors")
    assert max(abs(x).max() for x in trace_float_model(toy, IDS, 64)) > 50_000
    from_float, from_cpu = errors(toy, build_graphs(toy, tmp_path))
    layer = QuantizedLayer.load(tmp_path / "quantized/layer_0.safetensors")
    assert "loud_down" in layer.norm_weights and "spike_down" in layer.matrices
    assert from_float < 0.005
    assert from_cpu < 0.003


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window", "context", "slices"),
    [
        (9, 3, 64, 64, 1024, (1, 1)),  # SmolLM2
        (28, 4, 128, 128, 4096, (4, 7)),  # Qwen2.5 7B: any larger slice spills
        (15, 5, 64, 64, 4096, (5, 3)),  # SmolLM2 360M: a key head fills the bound, and spills
        (28, 4, 128, 1, 4096, (4, 1)),
    ],
)
def test_attention_is_cut_only_where_it_would_spill(
    heads, kv_heads, size, window, context, slices, tmp_path
):
    shape = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": size}
    decoder = read_decoder(write_toy(tmp_path, **shape))
    assert qdq_ops.count_attention_slices(decoder, window, context) == slices


@pytest.mark.parametrize("shared", [True, False])
def test_a_binarys_stem_gives_its_part(shared):
    for stem, names in binaries(12, 64, [512, 4096], shared=shared).items():
        assert {name.part for name in names} == {part_number(stem)}


def test_the_copies_of_a_sinks_channel_make_up_for_each_others_rounding(tmp_path):
    """Trained models subtract the sink again, so its rounding error decides the first logits."""
    toy = write_toy(tmp_path / "toy", dtype=np.float32)
    weights = load_file(toy / "model.safetensors")
    weights[EMBEDDING][:, 0] = weights["model.layers.0.self_attn.o_proj.weight"][0] = 0
    weights[EMBEDDING][0, 0] = 100
    mlp = "model.layers.0.mlp"
    weights[f"{mlp}.gate_proj.weight"][5] = weights[f"{mlp}.up_proj.weight"][5] = np.eye(64)[0]
    weights[f"{mlp}.down_proj.weight"][:, 5] = 10 * np.random.default_rng(0).standard_normal(64)
    save_file(weights, toy / "model.safetensors")
    texts = opened_by_the_sink(random_tokens(16, 31))
    layer = QuantizedLayer.load(
        quantize_toy(toy, tmp_path, sequences=texts) / "layer_0.safetensors"
    )

    down = layer.matrices["spike_down"]
    sink = rotate(weights[f"{mlp}.down_proj.weight"][:, 5].copy())
    directions = down.dequantize() / np.linalg.norm(down.dequantize(), axis=0)
    copies = down.dequantize()[:, sink @ directions > 0.99 * np.linalg.norm(sink)]
    assert copies.shape[1] == 9

    def error(column):
        return np.linalg.norm(column / np.linalg.norm(column) - sink / np.linalg.norm(sink))

    assert error(copies.sum(axis=1)) < error(copies[:, 0]) / 4
