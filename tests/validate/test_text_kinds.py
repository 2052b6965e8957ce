"""When a repeat's loss is the build's fault, and when it is the float model's own."""

from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from npu_assets.models.reference import compute_float_logits
from npu_assets.validate.clipping import Clipping
from npu_assets.validate.stability import measure_amplification
from npu_assets.validate.text_kinds import check_text_kinds
from support.llm_rig import random_tokens
from support.toys import write_toy

REPEAT, TOKEN = "a repeated word", 7


def judge(wrong, from_noise):
    """`wrong` has, by text, the positions of four at which the twin has KL 1.5."""
    texts = {REPEAT: [0] * 4, "Thai": [1] * 4}
    exact = np.tile(np.float32([2, 0]), (4, 1))
    by_token = [exact.copy() for _ in texts]
    for logits, name in zip(by_token, texts, strict=True):
        logits[wrong.get(name, [])] = 0, 2
    session = SimpleNamespace(score=lambda tokens: by_token[tokens[0]])
    twin = SimpleNamespace(start=lambda: session)
    floats, clipping = dict.fromkeys(texts, exact), dict.fromkeys(texts, Clipping())
    return check_text_kinds(twin, texts, floats, clipping, 0.1, lambda name: np.array(from_noise))


def test_a_repeat_is_excused_at_the_positions_where_noise_alone_misses_its_limit():
    check = judge({REPEAT: [2]}, [0, 0, 0.31, 0])
    assert check.status == "warning" and "unstable at 1 of its 4 positions" in check.detail
    assert check.metrics["kinds"][REPEAT]["stable_kl"] == 0


@pytest.mark.parametrize(
    ("wrong", "from_noise"),
    [
        ({REPEAT: [2]}, [0, 0, 0.29, 0]),
        ({REPEAT: [2]}, [0, 0, np.nan, 0]),
        ({REPEAT: [1, 2]}, [0, 0, 100, 0]),
        ({"Thai": [2]}, [0, 0, 100, 0]),
    ],
)
def test_no_other_position_or_text_is_excused(wrong, from_noise):
    check = judge(wrong, from_noise)
    assert check.status == "failed" and "unstable" not in check.detail


def test_a_token_on_the_edge_of_a_large_neuron_amplifies_noise(tmp_path):
    def measure():
        texts = [[token for token in random_tokens(1, 60)[0] if token != TOKEN], [TOKEN] * 16]
        logits = compute_float_logits(toy, texts, [range(len(text)) for text in texts], 64)
        return measure_amplification(toy, *zip(texts, logits, strict=True), 64, 1).mean()

    toy = write_toy(tmp_path, dtype=np.float32)
    weights = load_file(toy / "model.safetensors")
    for name in weights:
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weights[name] *= 0  # so that the stream is the embedding
    save_file(weights, toy / "model.safetensors")
    assert 0.2 < measure() < 5

    own = weights["model.embed_tokens.weight"][TOKEN]
    across = np.roll(own, 1) - own * (np.roll(own, 1) @ own) / (own @ own)
    weights["model.layers.1.post_attention_layernorm.weight"][:] = 1
    weights["model.layers.1.mlp.gate_proj.weight"][0] = own
    weights["model.layers.1.mlp.up_proj.weight"][0] = 50 * across
    weights["model.layers.1.mlp.down_proj.weight"][:, 0] = np.roll(own, 2)
    others = np.arange(len(weights["model.embed_tokens.weight"])) != TOKEN
    embedding = weights["model.embed_tokens.weight"]
    for direction in (own, across):  # no other token reaches the neuron
        embedding[others] -= np.outer(embedding[others] @ direction, direction) / (
            direction @ direction
        )
    save_file(weights, toy / "model.safetensors")
    assert measure() > 100
