import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from npu_assets.base.errors import BuildError
from npu_assets.base.files import read_json
from npu_assets.models.architecture import read_decoder
from npu_assets.models.families.family import PROJECTIONS
from npu_assets.quantize.bit_allocation import allocate_bits, check_budget
from npu_assets.quantize.widths import INT8, count_stored_bits
from npu_assets.report.shape import Shape
from support.llm_rig import quantize_toy
from support.toys import write_toy

LAYERS = 12


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    return read_decoder(write_toy(folder, hidden_size=512, intermediate_size=2048))


def reached(decoder, widths):
    sizes = (count_stored_bits(decoder.shapes[n], w) for layer in widths for n, w in layer.items())
    return sum(sizes) / (len(widths) * decoder.layer_weights)


def test_by_default_the_most_harmed_get_eight_bits_and_the_rest_frames(decoder):
    harm = [dict.fromkeys(PROJECTIONS, 1.0) for _ in range(LAYERS)]
    harm[4]["down"] = 100
    widths = allocate_bits(harm, decoder, None)
    assert widths[4].pop("down") == INT8
    assert all(width.group for layer in widths for width in layer.values())
    widths[4]["down"] = INT8
    assert 4.4 < reached(decoder, widths) <= 4.5


@settings(max_examples=50)
@given(st.floats(4.15, 8), st.integers(0, 1000))
def test_a_budget_is_filled_and_never_passed(decoder, budget, seed):
    random = np.random.default_rng(seed)
    harm = [{name: random.lognormal() for name in PROJECTIONS} for _ in range(LAYERS)]
    widths = allocate_bits(harm, decoder, budget)
    assert budget - 0.2 < reached(decoder, widths) <= budget
    by_harm = sorted(range(LAYERS), key=lambda index: harm[index]["up"])
    ordered = [count_stored_bits(decoder.shapes["up"], widths[index]["up"]) for index in by_harm]
    assert ordered == sorted(ordered)


@pytest.mark.parametrize("budget", [4.2, 4.5])
def test_an_estimate_counts_the_whole_budget_with_the_outliers_reserve(decoder, budget):
    shape = Shape.of(decoder, {"precision": "w4a16", "bits": budget}, is_local=True)
    assert budget - 0.03 < 8 * shape.layer_bytes / shape.layer_weights <= budget


def test_a_budget_out_of_reach_names_the_least_that_is_not(decoder):
    with pytest.raises(BuildError, match=r"Set `bits` to 4\.13 or more"):
        check_budget(decoder, 4.12)
    check_budget(decoder, 4.13)


def test_later_layers_get_the_room_that_outliers_did_not_need(tmp_path):
    toy = write_toy(tmp_path / "toy", num_hidden_layers=6)
    layers = read_json(quantize_toy(toy, tmp_path, "w4a16", bits=6) / "layers.json")["layers"]
    decoder = read_decoder(toy)
    planned = allocate_bits([dict.fromkeys(PROJECTIONS, 1.0)] * 6, decoder, 6)
    reserve = 6 - reached(decoder, planned)
    assert 6 - reserve / 2 < np.mean([layer["bits_per_weight"] for layer in layers]) <= 6


def test_the_least_budget_holds_when_every_layer_has_outliers(tmp_path):
    toy = write_toy(tmp_path / "toy", hidden_size=192, intermediate_size=512, dtype=np.float32)
    weights = load_file(toy / "model.safetensors")
    for layer in range(2):
        weights[f"model.layers.{layer}.mlp.up_proj.weight"][5] *= 3000
        weights[f"model.layers.{layer}.mlp.down_proj.weight"][:, 5] /= 3000
    save_file(weights, toy / "model.safetensors")
    with pytest.raises(BuildError) as refusal:
        check_budget(read_decoder(toy), 4.01)
    least = float(re.search(r"to ([\d.]+) or more", str(refusal.value))[1])
    layers = read_json(quantize_toy(toy, tmp_path, "w4a16", bits=least) / "layers.json")["layers"]
    assert all("spike_down" in layer["bits"] for layer in layers)
    assert least - 0.02 < np.mean([layer["bits_per_weight"] for layer in layers]) <= least
