"""Hybrids, from the checkpoint to both runtimes, against the logits of `transformers`."""

import json
from functools import partial

import numpy as np
import pytest

from golden.write_golden import GOLDEN, tokens_and_rows, write_case
from npu_assets.base.errors import BuildError
from npu_assets.graphs import recurrence
from npu_assets.models.architecture import read_decoder
from npu_assets.models.reference import compute_float_logits, generate_greedily
from npu_assets.report.shape import Shape
from npu_assets.validate.clipping import measure_clipping
from support.conversations import list_transcripts, play_in_genai, play_in_genie
from support.genie_rig import add_genai, build_for_genie
from support.llm_rig import (
    add_twin,
    divergence,
    isolated_here,
    quantize_toy,
    random_tokens,
    twin_of,
)
from support.projects import TOY
from support.toys import HYBRIDS, write_toy

CONTEXT, WINDOW = 272, 16
ODD_WIDTHS = {"hidden_size": 72, "num_attention_heads": 3, "num_key_value_heads": 1}
WIDE = {"hidden_size": 128, "num_hidden_layers": 4}
# Each has its toy, what differs from that, and its prompt window.
OTHER_SHAPES = [
    ("lfm2", ODD_WIDTHS | {"conv_L_cache": 5, "full_attn_idxs": [0]}, 2),
    ("lfm2", WIDE | {"conv_L_cache": 2, "full_attn_idxs": [1, 3]}, 32),
    ("qwen3_5", ODD_WIDTHS | {"linear_num_key_heads": 1, "linear_num_value_heads": 3}, 5),
    ("qwen3_5", WIDE | {"linear_key_head_dim": 16, "linear_value_head_dim": 64}, 32),
    ("granite4h", ODD_WIDTHS | {"mamba_n_heads": 3, "mamba_n_groups": 3}, 3),
    ("granite4h", WIDE | {"layer_types": ["mamba"] * 3 + ["attention"], "mamba_d_state": 128}, 32),
]


def build_players(checkpoint, folder, context=CONTEXT, window=WINDOW, **options):
    """Return what plays conversations on the twin, and on the emulator in GenAI and in Genie."""
    genie = build_for_genie(checkpoint, folder, [context], window, **options)
    return (
        partial(play_in_genai, add_twin(checkpoint, folder)),
        partial(isolated_here, play_in_genai, add_genai(checkpoint, folder)),
        partial(isolated_here, play_in_genie, genie),
    )


def play_golden_case(case, play):
    """Return the golden logits, and those that `play` gives at their positions.

    Each early position ends a prompt of its own. The later ones lie in a reply of over 200 tokens.
    """
    tokens, rows = tokens_and_rows(case)
    early = [row for row in rows if row <= 2 * WINDOW + 1]
    prompts = [[(tokens[: row + 1], [])] for row in early]
    start = WINDOW + 5
    *short, long = play([*prompts, [(tokens[:start], tokens[start:])]])
    late = [long[row - start + 1] for row in rows[len(early) :]]
    return np.load(GOLDEN)[case], np.array([*(each[0] for each in short), *late])


def measure_turns(checkpoint, play, context=CONTEXT, window=WINDOW):
    """Return the KL from float in each of three turns, and at the end of a full context."""
    [tokens] = np.random.default_rng(1).integers(8, 384, (1, context)).tolist()
    turns = [
        (tokens[: window + 1], tokens[-3:]),
        (tokens[:2], tokens[-9:]),
        (tokens[:5], tokens[:4]),
    ]
    conversations = [turns, [(tokens[: context - window - 4], tokens[:3])]]
    sequences, rows = zip(*list_transcripts(conversations), strict=True)
    wanted = compute_float_logits(checkpoint, sequences, rows, context)
    return list(map(divergence, wanted, play(conversations)))


@pytest.mark.parametrize("case", [*HYBRIDS, "granite4"])
def test_the_twin_and_both_runtimes_agree_with_transformers(case, tmp_path):
    checkpoint = write_case(tmp_path, case)
    for play in build_players(checkpoint, tmp_path):
        wanted, got = play_golden_case(case, play)
        assert divergence(wanted[:-8], got[:-8]) < 0.01
        assert divergence(wanted[-8:], got[-8:]) < 0.01
        assert max(measure_turns(checkpoint, play)) < 0.015


@pytest.mark.opt_in("hybrids")
@pytest.mark.parametrize(("family", "changes", "window"), OTHER_SHAPES)
def test_other_shapes_in_both_runtimes(family, changes, window, tmp_path):
    toy = write_toy(tmp_path / "toy", family, **changes)
    for play in build_players(toy, tmp_path, 96, window):
        assert max(measure_turns(toy, play, 96, window)) < 0.015


@pytest.mark.opt_in("hybrids")
@pytest.mark.parametrize("family", HYBRIDS)
def test_four_bits_in_both_runtimes(family, tmp_path):
    toy = write_toy(tmp_path / "toy", family, hidden_size=128)
    for play in build_players(toy, tmp_path, 96, 8, precision="w4a16", bits=6):
        assert max(measure_turns(toy, play, 96, 8)) < 0.25


@pytest.mark.parametrize("case", ["lfm2-biases", "qwen3_5-multimodal", "granite4h-biases-rope"])
def test_two_chunks_a_head_at_a_time_in_parts_with_no_attention(case, tmp_path, monkeypatch):
    monkeypatch.setattr(recurrence, "_STATE_VALUES", 1)
    checkpoint, sizes = write_case(tmp_path, case), {"context": 192, "window": 70}
    twin = twin_of(checkpoint, tmp_path, layers_per_part=1, **sizes)
    assert max(measure_turns(checkpoint, lambda said: play_in_genai(twin, said), **sizes)) < 0.015


def test_four_bits_keep_to_their_budget_and_run_in_genie_across_contexts(tmp_path):
    toy = write_toy(tmp_path / "toy", "qwen3_5", hidden_size=128, intermediate_size=256)
    options = {"precision": "w4a16", "bits": 6}
    genie = build_for_genie(toy, tmp_path, [32, 96], 8, **options)
    layers = json.loads((tmp_path / "quantized/layers.json").read_text())["layers"]
    assert 4 in {bits for layer in layers for bits in layer["bits"].values()}
    weights = [spec.weights for spec in read_decoder(toy).specs]
    assert np.average([layer["bits_per_weight"] for layer in layers], weights=weights) <= 6
    turns = measure_turns(toy, lambda said: isolated_here(play_in_genie, genie, said), 96, 8)
    assert max(turns) < 0.25


def test_ranges_hold_a_state_that_grows_long_after_calibration_ends(tmp_path):
    toy = write_toy(tmp_path / "toy", "granite4h")
    quantized = quantize_toy(toy, tmp_path, context=1024)  # on sequences of 32 tokens
    [clipping] = measure_clipping(quantized, {"long": random_tokens(1, 1024, 5)}, 1024).values()
    assert clipping.count == 0, clipping


@pytest.mark.parametrize("family", HYBRIDS)
def test_the_float_model_carries_its_state_from_token_to_token(family, tmp_path):
    toy, prompt = write_toy(tmp_path, family), [9, 50]
    [reply] = generate_greedily(toy, [prompt], 8, [], 16)
    [logits] = compute_float_logits(toy, [prompt + reply], [range(1, 9)], 16)
    assert logits.argmax(axis=1).tolist() == reply


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("granite4h", {"num_local_experts": 64}, r"mixture of experts \(num_local_experts 64\)"),
        ("lfm2", {"model_type": "lfm2_moe", "num_experts": 32}, "mixture of experts"),
        ("qwen3_5", {"model_type": "qwen3_5_moe", "text_config": {"num_experts": 8}}, "of experts"),
        ("gemma3", {"model_type": "gemma4_text"}, "Gemma 4 is not supported.*share keys"),
        ("gemma3", {"model_type": "gemma4", "vision_config": {}}, "Gemma 4 is not supported"),
        ("granite4h", {"layer_types": ["mamba"] * 3}, "no layer of attention"),
        ("granite4h", {"mamba_n_groups": 3}, "mamba_n_groups must divide"),
        ("granite4h", {"time_step_limit": [0, 1]}, "time_step_limit must be 0 to infinity"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type sigmoid is not"),
        ("lfm2", {"conv_L_cache": 1}, "conv_L_cache must be a whole number from 2 up"),
        ("lfm2", {"layer_types": ["conv", "mamba", "conv"]}, "layer_types 'mamba'"),
    ],
)
def test_config_json_alone_shows_what_is_refused(family, changes, message, tmp_path):
    path = write_toy(tmp_path, family) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(BuildError, match=message):
        read_decoder(tmp_path)


def test_a_build_checks_the_state_and_its_card_forbids_a_rewind(project):
    toy = write_toy(project / "toy", "granite4h")
    project.configure({"m": {**TOY, "weight_sharing": False}})
    project.build("assets/m", cores=1)
    checks = {check["name"]: check for check in project.report("m")["checks"]}
    for name in ("generation", "context_limit", "state", "genie_state", "genie_agreement"):
        assert checks[name]["status"] == "passed", checks[name]
    for moment in ("at the end of a full context", "after a second turn", "after a reset"):
        assert moment in checks["generation"]["detail"]
    card = (project / "assets/m/README.md").read_text()
    assert "Never rewind" in card
    assert "| Context | 56 tokens" in card

    shape = Shape.of(read_decoder(toy), {"precision": "w8a16"}, is_local=True)
    assert shape.running_state_bytes == 2 * 2 * (3 * 224 + 8 * 16 * 24)
    assert shape.cache_bytes(64) == 2 * 2 * 16 * 64
