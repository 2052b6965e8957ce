"""An attention sink as large as Granite 4's, which the residual stream holds compressed."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from npu_assets.graphs.sink import read_sink
from npu_assets.models.reference import compute_float_logits
from npu_assets.models.tensors import EMBEDDING
from npu_assets.quantize.sink import Sink
from npu_assets.validate.clipping import measure_clipping
from npu_assets.validate.loss_split import measure_loss_split
from npu_assets.validate.parts import check_against_float
from support.llm_rig import (
    divergence,
    emulated_logits,
    genai_logits,
    isolated_here,
    random_tokens,
    twin_of,
)
from support.toys import write_toy


def write_toy_with_sink(folder):
    """Only tokens 0 and 1 have the first two channels, from which the second MLP makes sinks."""
    sizes = {"num_hidden_layers": 5, "hidden_size": 256}
    toy = write_toy(folder, "granite", dtype=np.float32, attention_bias=True, **sizes)
    weights = load_file(toy / "model.safetensors")
    for name in weights:
        if ".o_proj." in name or ".down_proj." in name:
            weights[name][:2] = 0
        if name.endswith(".bias"):
            weights[name] *= 0.1
    weights[EMBEDDING][:, :2] = 0
    weights[EMBEDDING][:2, :2] = 3 * np.eye(2)
    for name in ("gate", "up"):
        weights[f"model.layers.1.mlp.{name}_proj.weight"][5:7] = np.eye(256)[:2]
    weights["model.layers.1.mlp.down_proj.weight"][:, 5:7] = np.eye(256)[:, 7:9] * [40, 15]
    save_file(weights, toy / "model.safetensors")
    return toy


def test_a_huge_sink_costs_the_other_tokens_little(tmp_path):
    toy, graphs = write_toy_with_sink(tmp_path / "toy"), tmp_path / "graphs"
    *sequences, tokens = ([0, *np.maximum(run, 2).tolist()] for run in random_tokens(17, 47))
    sequences[3][20] = tokens[30] = 1
    twin = twin_of(toy, tmp_path, sequences=sequences, layers_per_part=3)
    assert len(read_sink(graphs, 2).directions) == 2 and not read_sink(graphs, 1)

    [wanted] = compute_float_logits(toy, [tokens], [range(48)], 64)
    emulated = isolated_here(emulated_logits, toy, graphs, tokens)
    assert divergence(wanted, genai_logits(twin, tokens)) < 0.005
    # The NPU drops the low bits of the product that makes the sink, so that needs many copies.
    assert divergence(wanted, emulated) < 0.003

    assert check_against_float(graphs, toy, tokens[:17], 64, 15).status == "passed"
    assert measure_clipping(tmp_path / "quantized", {"a": [tokens]}, 64)["a"].overshoot < 1
    losses = measure_loss_split(tmp_path / "quantized", toy, tokens, wanted, 64, 1)
    assert sum(losses.values()) < 0.005


def test_only_a_large_sink_that_one_layer_makes_is_compressed():
    def list_streams(size):
        streams = np.random.default_rng(0).standard_normal((3, 9, 64), np.float32)
        streams[:, 0] += size
        return streams

    sink = Sink.find(list_streams(0), list_streams(2000))
    assert len(sink.directions) == 1
    assert np.abs(sink.compress(list_streams(2000))).max() < 140
    assert not Sink.find(list_streams(0), list_streams(300))
    assert not Sink.find(list_streams(300), list_streams(2000))


@given(st.integers(0, 1000))
def test_a_later_sink_of_another_direction_is_compressed_too_and_all_is_restored(seed):
    random = np.random.default_rng(seed)
    entering = random.standard_normal((3, 9, 64), np.float32)
    leaving = entering.copy()
    leaving[:, 0] += 2000 * random.choice([-1, 1], 64)
    leaving[1, 5] += 1000 * random.choice([-1, 1], 64)
    sink = Sink.find(entering, leaving)
    assert np.abs(sink.compress(leaving)).max() < 160
    np.testing.assert_allclose(sink.expand(sink.compress(entering)), entering, atol=1e-3)
